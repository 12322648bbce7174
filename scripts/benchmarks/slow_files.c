// For LD_PRELOAD: each open and stat of a path takes 0.5 ms longer, as on a shared file system.
// Paths that are local on any cluster are spared.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static void delay(const char *path) {
  const char *local[] = {"/proc", "/sys", "/dev", "/etc", getenv("TMPDIR")};
  for (int i = 0; i < 5; i++)
    if (!path || !*path || (local[i] && !strncmp(path, local[i], strlen(local[i])))) return;
  nanosleep(&(struct timespec){0, 500000}, 0);
}

// Surplus arguments are passed on unread, so one form serves all.
#define SLOW(name, path)                                        \
  long name(char *a, char *b, long c, long d) {                 \
    static long (*real)(char *, char *, long, long);            \
    if (!real) real = dlsym(RTLD_NEXT, #name);                  \
    delay(path);                                                \
    return real(a, b, c, d);                                    \
  }

SLOW(open, a) SLOW(open64, a) SLOW(openat, b) SLOW(openat64, b) SLOW(opendir, a)
SLOW(fopen, a) SLOW(fopen64, a)
SLOW(stat, a) SLOW(stat64, a) SLOW(lstat, a) SLOW(lstat64, a) SLOW(fstatat, b) SLOW(fstatat64, b)
