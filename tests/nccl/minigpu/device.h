// The simulated device: streams are queues of steps, and one thread polls the head of each.
#pragma once
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "driver_types.h"

#define API extern "C" __attribute__((visibility("default")))
#define IGNORED(name) API int name() { return 0; }
using std::string, std::to_string;

using Step = std::function<bool()>;  // true once it is complete
using Flag = std::shared_ptr<std::atomic<double>>;  // the time at which it was reached, or 0
struct Event { Flag done; };
struct Graph { std::vector<Step> steps; std::vector<std::atomic<int>*> holds; std::vector<std::function<void()>> clean_ups; };

inline std::mutex& lock = *new std::mutex;
inline auto& streams = *new std::map<void*, std::deque<Step>>;
inline std::atomic<Graph*> capture;
inline std::atomic<bool> capture_broken;
inline std::atomic<unsigned> contexts;
inline std::atomic<int> sticky_error;
inline std::atomic<double> query_delay;
inline thread_local int device;
inline thread_local bool captures;
inline thread_local int capture_mode = cudaStreamCaptureModeGlobal;
inline std::atomic<int> mode_of_capture;

inline const char* setting(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

inline void touch() {
  if (!(contexts.fetch_or(1u << device) >> device & 1) && getenv("MINIGPU_TRACE"))
    fprintf(stderr, "minigpu: pid %d, thread %d: context on GPU %d\n", getpid(), gettid(), device);
}

inline double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// For a job whose speed matters: the device keeps time to a millisecond, waits leave the CPU to
// others, and the simulated NVML in that folder learns for how long each GPU has been busy.
inline const char* const load_folder = getenv("MINIGPU_LOAD");
inline int pause_spinning() { return load_folder ? usleep(1000) : sched_yield(); }

inline int slot(int index) {  // where the visible GPU of that number sits in the node
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return index;
  while (index--) visible = strchr(visible, ',') + 1;
  return atoi(visible);
}

inline void run_device(int index) {
  pthread_setname_np(pthread_self(), "minigpu");
  int load = load_folder ? open((load_folder + ("/" + to_string(slot(index))) + ".busy_us").c_str(), O_WRONLY | O_CREAT, 0644) : -1;
  double busy = 0, then = now();
  for (int idle = 0;;) {
    bool moved = false, is_busy = false;
    {
      std::lock_guard guard(lock);
      for (auto& [_, queue] : streams) {
        is_busy |= !queue.empty();
        for (; !queue.empty() && queue.front()(); moved = true) queue.pop_front();
      }
    }
    double before = std::exchange(then, now());
    if (is_busy) busy += then - before;
    char text[32];
    if (load >= 0 && is_busy) pwrite(load, text, sprintf(text, "%020.0f", busy * 1e6), 0);
    idle = moved ? 0 : std::min(idle + 1, load_folder ? 9 : 200);
    usleep(100 + 100 * idle);
  }
}

inline int enqueue(void* stream, Step step) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(run_device, device).detach(); });
  touch();
  std::lock_guard guard(lock);
  if (captures) capture.load()->steps.push_back(step);
  else if (auto& queue = streams[stream]; !queue.empty() || !step()) queue.push_back(step);
  return 0;
}

inline Flag mark(void* stream) {
  auto done = std::make_shared<std::atomic<double>>(captures);
  if (!captures) enqueue(stream, [done] { return *done = now(), true; });
  return done;
}

inline int spin_until(const Flag& done) {  // as CUDA does by default, it burns a core
  while (done && !*done && !sticky_error) pause_spinning();
  return sticky_error;
}

// A query from any thread spoils a capture in global mode, unless that thread has opted out.
inline bool spoils_capture() {
  bool forbidden = capture && capture_mode != cudaStreamCaptureModeRelaxed &&
                   (captures || (mode_of_capture == cudaStreamCaptureModeGlobal &&
                                 capture_mode == cudaStreamCaptureModeGlobal));
  return forbidden && (capture_broken = true);
}
