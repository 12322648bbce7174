// A libnvidia-ml.so.1 for the real bindings to load.
#include <sys/time.h>

#include "gpu_facts.h"

enum { NOT_SUPPORTED = 3, TOO_SMALL = 7, TIMEOUT = 10, XID_EVENT = 8, RECOVERY_ACTION = 230 };
typedef struct { char legacy_id[16]; unsigned numbers[5]; char bus_id[32]; } Pci;
typedef struct { unsigned id, scope; Wide time, latency; unsigned type, result; Wide value; } Field;
typedef struct { unsigned pid; Wide memory; unsigned instances[2]; } Process;
typedef struct { Handle gpu; Wide type, data; unsigned instances[2]; } Event;
typedef struct { Wide time, value; } Sample;

static Wide listening;

int nvmlInitWithFlags() { return status(0); }
int nvmlInit_v2() { return status(0); }
int nvmlShutdown() { return 0; }
const char *nvmlErrorString() { return "a simulated error"; }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = fact(0, "count"), 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *out) { return *out = index + 1, status(*out); }
int nvmlDeviceGetUUID(Handle gpu, char *out, unsigned size) { return snprintf(out, size, "GPU-%ld0abcdef", gpu), status(gpu); }
int nvmlDeviceGetPciInfo_v3(Handle gpu, Pci *out) { return sprintf(out->bus_id, "00000000:%02lX:00.0", gpu), status(gpu); }
int nvmlDeviceGetCurrentClocksThrottleReasons(Handle gpu, Wide *out) { return *out = fact(gpu, "throttle"), status(gpu); }

int nvmlDeviceGetClockInfo(Handle gpu, int kind, unsigned *out) { return *out = fact(gpu, "clock") ?: 1980, status(gpu); }

// One sample, for the time since the last. minigpu keeps `busy_us` up to date.
int nvmlDeviceGetSamples(Handle gpu, int kind, Wide since, int *type, unsigned *count, Sample *out) {
  static Wide busy_before[64];
  *type = *count = 1;
  if (!out) return fact(gpu, "consumer") ? NOT_SUPPORTED : status(gpu);
  struct timeval clock;
  gettimeofday(&clock, NULL);
  Wide now = clock.tv_sec * 1000000ull + clock.tv_usec, busy = fact(gpu, "busy_us");
  Wide percent = (100 * (busy - busy_before[gpu]) + (now - since) / 2) / (now - since);
  *out = (Sample){now, percent < 100 ? percent : 100};
  return busy_before[gpu] = busy, 0;
}

int nvmlDeviceGetTotalEccErrors(Handle gpu, int uncorrected, int lifetime, Wide *out) {
  *out = uncorrected && !lifetime ? fact(gpu, "uncorrected") : 99;  // the other counts are harmless
  return fact(gpu, "consumer") ? NOT_SUPPORTED : status(gpu);
}

int nvmlDeviceGetRemappedRows(Handle gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
  *corrected = *uncorrected = 1, *pending = fact(gpu, "remap_pending"), *failed = fact(gpu, "remap_failed");
  return fact(gpu, "consumer") ? NOT_SUPPORTED : status(gpu);
}

int nvmlDeviceGetFieldValues(Handle gpu, int count, Field *fields) {
  for (Field *each = fields; count--; ++each) {
    each->result = each->id == RECOVERY_ACTION && !fact(gpu, "consumer") ? 0 : NOT_SUPPORTED;
    each->value = each->result ? 1 : fact(gpu, "recovery");
  }
  return status(gpu);
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned *count, Process *out) {
  unsigned pid = fact(gpu, "pid"), room = *count;
  if (status(gpu)) return status(gpu);
  *count = pid > 0;
  if (pid && room) *out = (Process){pid, 3ull << 30};
  return pid && !room ? TOO_SMALL : 0;
}

int nvmlEventSetCreate(void **out) { return *out = &listening, 0; }

int nvmlDeviceRegisterEvents(Handle gpu, Wide types) {
  if (types & XID_EVENT) __atomic_or_fetch(&listening, 1ull << gpu, __ATOMIC_SEQ_CST);
  return status(gpu);
}

int nvmlEventSetWait_v2(void *set, Event *out) {
  for (Handle gpu = 1; gpu < 64; ++gpu) {
    Wide xid = listening >> gpu & 1 ? fact(gpu, "xid") : 0;
    if (xid && !unlink(path(gpu, "xid"))) return *out = (Event){gpu, XID_EVENT, xid}, 0;
  }
  return TIMEOUT;
}
