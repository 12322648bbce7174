// NCCL, with files for a network. A peer that is late, dead or in another call is waited for.
#include <sys/stat.h>

#include <fstream>
#include <random>
#include <sstream>

#include "device.h"

namespace {

struct UniqueId { char text[128]; };
struct Comm {
  string folder;
  int rank, size, device;
  long calls = 0, splits = 0;
  std::map<int, long> sent, received;
  std::atomic<bool> aborted{false};
  std::atomic<int> in_flight{0}, graphs{0};
};

std::atomic<int> async_error, all_in_flight;
thread_local int group_depth;
thread_local std::map<void*, std::vector<Step>> grouped;

void put(const string& path, const string& bytes) {
  std::ofstream(path + "~", std::ios::binary) << bytes;
  rename((path + "~").c_str(), path.c_str());
}
bool exists(const string& path) { return access(path.c_str(), F_OK) == 0; }
string get(const string& path) {
  std::stringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

// Spins on the calling thread, with no timeout, as NCCL's bootstrap does.
std::vector<string> meet(Comm& comm, const string& topic, const string& word) {
  auto path = [&](int rank) { return comm.folder + "/" + topic + "." + to_string(rank); };
  put(path(comm.rank), word);
  std::vector<string> words;
  for (int rank = 0; rank < comm.size; words.push_back(get(path(rank++))))
    while (!exists(path(rank)) && !comm.aborted) pause_spinning();
  return words;
}

// Spins while an operation is pending, and has a name only on request, as NCCL's does.
void run_proxy() {
  if (atoi(setting("NCCL_SET_THREAD_NAME", "0"))) pthread_setname_np(pthread_self(), "NCCL Progress 0");
  for (;;) all_in_flight ? pause_spinning() : usleep(50000);
}

int open_comm(Comm** out, const string& folder, int size, int rank) {
  static std::once_flag started;
  std::call_once(started, [] { std::thread(run_proxy).detach(); });
  touch();
  mkdir(folder.c_str(), 0700);
  meet(*(*out = new Comm{folder, rank, size, device}), "init", "");
  return 0;
}

int submit(Comm* comm, void* stream, Step step) {
  bool counted = !captures;
  ++(captures ? comm->graphs : comm->in_flight);
  all_in_flight += counted;
  if (captures) capture.load()->holds.push_back(&comm->graphs);
  Step tracked = [=]() mutable { return (comm->aborted || step()) && (comm->in_flight -= counted, all_in_flight -= counted, true); };
  if (group_depth) grouped[stream].push_back(tracked);
  return group_depth ? 0 : enqueue(stream, tracked);
}

size_t width(int type) { return type < 12 ? "\1\1\4\4\10\10\2\4\10\2\1\1"[type] : 1; }

template <class T> void fold(char* into, const char* from, size_t count, int op) {
  for (T *a = (T*)into, *b = (T*)from; count--; ++a, ++b)
    *a = op == 1 ? *a * *b : op == 2 ? std::max(*a, *b) : op == 3 ? std::min(*a, *b) : *a + *b;
}

void reduce(void* out, const std::vector<string>& parts, size_t offset, size_t count, int type, int op) {
  memcpy(out, parts[0].data() + offset, count * width(type));
  auto with = type == 7 ? fold<float> : type == 8 ? fold<double> : type == 4 ? fold<long>
            : type == 2 ? fold<int> : type < 2 ? fold<char> : nullptr;
  for (size_t rank = 1; with && rank < parts.size(); ++rank)
    with((char*)out, parts[rank].data() + offset, count, op);
}

using Combine = std::function<void(const std::vector<string>&)>;
int collective(Comm* comm, void* stream, const string& name, const void* in, size_t bytes, Combine combine) {
  string kind = name + to_string(bytes);
  // Calls are matched in the order of their issue, on whatever stream; a graph runs its own again.
  return submit(comm, stream, [=, call = comm->calls++, runs = std::make_shared<long>(), run = -1L]() mutable {
    auto path = [&](long call, long run, int rank) {
      return comm->folder + "/" + to_string(call) + "." + to_string(run) + "." + to_string(rank);
    };
    if (run < 0) put(path(call, run = (*runs)++, comm->rank), kind + "\n" + (in ? string((char*)in, bytes) : string(bytes, 0)));
    std::vector<string> parts;
    for (int rank = 0; rank < comm->size; ++rank) {
      string part = exists(path(call, run, rank)) ? get(path(call, run, rank)) : "";
      if (part.rfind(kind + "\n", 0) != 0) return false;
      parts.push_back(part.substr(kind.size() + 1));
    }
    combine(parts);
    unlink((run ? path(call, run - 2, comm->rank) : path(call - 4096, 0, comm->rank)).c_str());
    return true;
  });
}

string letter(Comm* comm, int from, int to, long number) {
  return comm->folder + "/p" + to_string(from) + "-" + to_string(to) + "." + to_string(number);
}

}  // namespace

API void minigpu_fail_nccl(int code) { async_error = code; }  // 2: a system error; 6: a remote one; 8: a timeout

IGNORED(ncclCommRegister) IGNORED(ncclCommDeregister)
API int ncclGetUniqueId(UniqueId* id) {
  snprintf(id->text, sizeof id->text, "%s/minigpu-%x%x", setting("MINIGPU_DIR", "/tmp"), getpid(), std::random_device()());
  return 0;
}
API int ncclCommInitRank(Comm** out, int size, UniqueId id, int rank) { return open_comm(out, id.text, size, rank); }
API int ncclCommInitRankConfig(Comm** out, int size, UniqueId id, int rank) { return open_comm(out, id.text, size, rank); }
API int ncclCommInitRankScalable(Comm** out, int size, int rank, int, UniqueId* ids) { return open_comm(out, ids->text, size, rank); }
API int ncclCommSplit(Comm* parent, int color, int key, Comm** out) {
  string topic = "split" + to_string(parent->splits++);
  std::vector<std::pair<int, int>> members;
  int rank = 0;
  for (const string& word : meet(*parent, topic, to_string(color) + " " + to_string(key))) {
    if (atoi(word.c_str()) == color) members.push_back({atoi(strchr(word.c_str(), ' ')), rank});
    ++rank;
  }
  if (color < 0) return *out = nullptr, 0;
  std::sort(members.begin(), members.end());
  rank = std::find(members.begin(), members.end(), std::pair{key, parent->rank}) - members.begin();
  return open_comm(out, parent->folder + "/" + topic + "-" + to_string(color), members.size(), rank);
}
API int ncclCommCount(Comm* comm, int* out) { return *out = comm->size, 0; }
API int ncclCommUserRank(Comm* comm, int* out) { return *out = comm->rank, 0; }
API int ncclCommGetAsyncError(Comm*, int* out) { return *out = async_error, 0; }
// An abort ends what is in flight. Live graphs hold it up as they hold a destroy: see NCCL's commDestroySync.
API int ncclCommFinalize(Comm* comm) {
  while (comm->graphs || (comm->in_flight && !comm->aborted)) usleep(1000);
  return 0;
}
API int ncclCommAbort(Comm* comm) { return comm ? comm->aborted = true, ncclCommFinalize(comm) : 0; }
API int ncclCommRevoke(Comm* comm) { return comm->aborted = true, 0; }
API int ncclCommDestroy(Comm* comm) { return comm ? ncclCommFinalize(comm) : 0; }

API int ncclGroupStart() { return ++group_depth, 0; }
API int ncclGroupEnd() {
  if (--group_depth) return 0;
  for (auto& [stream, steps] : grouped)
    enqueue(stream, [left = steps]() mutable { return std::erase_if(left, [](Step& step) { return step(); }), left.empty(); });
  return grouped.clear(), 0;
}

API int ncclAllReduce(const void* in, void* out, size_t count, int type, int op, Comm* comm, void* stream) {
  return collective(comm, stream, "allreduce", in, count * width(type), [=](auto& parts) { reduce(out, parts, 0, count, type, op); });
}
API int ncclReduce(const void* in, void* out, size_t count, int type, int op, int root, Comm* comm, void* stream) {
  return collective(comm, stream, "reduce", in, count * width(type), [=](auto& parts) { if (comm->rank == root) reduce(out, parts, 0, count, type, op); });
}
API int ncclReduceScatter(const void* in, void* out, size_t count, int type, int op, Comm* comm, void* stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "reducescatter", in, bytes * comm->size, [=](auto& parts) { reduce(out, parts, bytes * comm->rank, count, type, op); });
}
API int ncclAllGather(const void* in, void* out, size_t count, int type, Comm* comm, void* stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "allgather", in, bytes, [=](auto& parts) {
    for (int rank = 0; rank < comm->size; ++rank) memcpy((char*)out + bytes * rank, parts[rank].data(), bytes);
  });
}
API int ncclGather(const void* in, void* out, size_t count, int type, int root, Comm* comm, void* stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "gather", in, bytes, [=](auto& parts) {
    for (int rank = 0; comm->rank == root && rank < comm->size; ++rank) memcpy((char*)out + bytes * rank, parts[rank].data(), bytes);
  });
}
API int ncclAlltoAll(const void* in, void* out, size_t count, int type, Comm* comm, void* stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "alltoall", in, bytes * comm->size, [=](auto& parts) {
    for (int rank = 0; rank < comm->size; ++rank) memcpy((char*)out + bytes * rank, parts[rank].data() + bytes * comm->rank, bytes);
  });
}
API int ncclBroadcast(const void* in, void* out, size_t count, int type, int root, Comm* comm, void* stream) {
  size_t bytes = count * width(type);
  return collective(comm, stream, "broadcast", comm->rank == root ? in : nullptr, bytes, [=](auto& parts) { memcpy(out, parts[root].data(), bytes); });
}
API int ncclBcast(void* data, size_t count, int type, int root, Comm* comm, void* stream) { return ncclBroadcast(data, data, count, type, root, comm, stream); }

// These take one more argument, which only tunes the call.
#define CONFIGURED(name) API void name##Config() __attribute__((alias(#name)));
CONFIGURED(ncclAllReduce) CONFIGURED(ncclReduce) CONFIGURED(ncclReduceScatter) CONFIGURED(ncclAllGather)
CONFIGURED(ncclGather) CONFIGURED(ncclAlltoAll) CONFIGURED(ncclBroadcast)

API int ncclSend(const void* in, size_t count, int type, int peer, Comm* comm, void* stream) {
  return submit(comm, stream, [=, path = string()]() mutable {
    if (path.empty()) put(path = letter(comm, comm->rank, peer, comm->sent[peer]++), string((char*)in, count * width(type)));
    return !exists(path);
  });
}
API int ncclRecv(void* out, size_t count, int type, int peer, Comm* comm, void* stream) {
  return submit(comm, stream, [=, path = string()]() mutable {
    if (path.empty()) path = letter(comm, peer, comm->rank, comm->received[peer]++);
    if (!exists(path)) return false;
    string bytes = get(path);
    return bytes.size() == count * width(type) && (memcpy(out, bytes.data(), bytes.size()), !unlink(path.c_str()));
  });
}
