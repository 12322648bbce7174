// Just enough of the CUDA runtime for torch's real CUDA build to run on a CPU.
#include "device.h"

// ---- Faults, for a script to plant through ctypes.CDLL(None)

API void minigpu_busy(double seconds) {  // a kernel on the default stream runs for that long
  enqueue(nullptr, [seconds, began = std::make_shared<double>()] {
    if (!*began) *began = now();
    return now() - *began >= seconds;
  });
}
API void minigpu_fail(int code) { sticky_error = code; }  // 710: an assert; 214: uncorrectable ECC
API void minigpu_slow_queries(double seconds) { query_delay = seconds; }  // a busy driver lock

// ---- cuBLAS, which computes nothing either

IGNORED(cublasDestroy_v2) IGNORED(cublasSetStream_v2) IGNORED(cublasSetWorkspace_v2)
IGNORED(cublasSetMathMode) IGNORED(cublasSetPointerMode_v2) IGNORED(cublasSgemm_v2) IGNORED(cublasGemmEx)
IGNORED(cublasSgemmStridedBatched) IGNORED(cublasGemmStridedBatchedEx) IGNORED(cublasLtMatmul)
API int cublasCreate_v2(void** out) { return *out = new char, 0; }
API int cublasLtCreate(void** out) { return *out = new char, 0; }
API int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) { return *found = 1, 0; }

// ---- CUDA runtime

IGNORED(__cudaRegisterFatBinaryEnd) IGNORED(__cudaRegisterFunction) IGNORED(__cudaRegisterVar)
IGNORED(__cudaUnregisterFatBinary) IGNORED(__cudaPushCallConfiguration) IGNORED(__cudaPopCallConfiguration)
IGNORED(__cudaGetKernel) IGNORED(cudaGetLastError) IGNORED(cudaPeekAtLastError) IGNORED(cudaFree)
IGNORED(cudaFreeHost) IGNORED(cudaHostRegister) IGNORED(cudaHostUnregister) IGNORED(cudaStreamDestroy)
IGNORED(cudaFuncSetAttribute) IGNORED(cudaGraphDestroy) IGNORED(cudaUserObjectRelease)
API void** __cudaRegisterFatBinary() { static void* handle; return &handle; }
// Kernels compute nothing. Copies, fills and collectives do move data.
API int __cudaLaunchKernel() { return touch(), 0; }
API int cudaLaunchKernel() { return touch(), 0; }
API int cudaLaunchKernelExC() { return touch(), 0; }

static std::atomic<bool> driver_is_up;
API int cuInit() { return driver_is_up = true, 0; }
API int cudaGetDeviceCount(int* count) {
  cuInit();
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = visible ? bool(*visible) + std::count(visible, strchr(visible, 0), ',') : atoi(setting("MINIGPU_COUNT", "8"));
  return *count ? 0 : cudaErrorNoDevice;
}
API int cuDeviceGetCount(int* count) { return driver_is_up ? cudaGetDeviceCount(count) : cudaErrorInitializationError; }
API int cudaGetDevice(int* out) { return *out = device, 0; }
API int cudaSetDevice(int index) { return device = index, touch(), 0; }
API int cudaDriverGetVersion(int* out) { return *out = 13000, 0; }
API int cudaRuntimeGetVersion(int* out) { return *out = 13000, 0; }
API int cuDevicePrimaryCtxGetState(int index, unsigned* flags, int* active) { return *flags = 0, *active = contexts >> index & 1, 0; }
API int cuCtxGetCurrent(void** out) { return *out = &contexts, 0; }
API int cudaDeviceCanAccessPeer(int* out) { return *out = 0, 0; }
API int cudaDeviceGetAttribute(int* out) { return *out = 0, 0; }
API int cudaDeviceGetPCIBusId(char* out, int size, int index) { return snprintf(out, size, "0000:%02x:00.0", slot(index) + 1), 0; }
API int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -3, 0; }
API int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* out) { return *out = 2, 0; }
API int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = 80ul << 30, 0; }
API int cudaGetDeviceProperties(cudaDeviceProp* p, int index) {
  *p = {};
  strcpy(p->name, "minigpu");
  p->uuid.bytes[15] = p->pciBusID = slot(index) + 1;
  p->major = 9, p->totalGlobalMem = 80ul << 30, p->warpSize = 32, p->multiProcessorCount = 132;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048, p->sharedMemPerBlock = 48 << 10;
  for (int axis = 0; axis < 3; ++axis) p->maxThreadsDim[axis] = 1024, p->maxGridSize[axis] = 65535;
  return 0;
}

API int cudaMalloc(void** out, size_t size) {
  touch();
  if (size > 80ul << 30) return cudaErrorMemoryAllocation;
  return *out = memset(aligned_alloc(512, size), 0, size), 0;
}
// Each pinned block's end, with its start. DDP checks its own under find_unused_parameters.
static std::map<const char*, const char*> pinned;
static std::mutex pinned_lock;
API int cudaHostAlloc(void** out, size_t size) {
  if (int error = cudaMalloc(out, size)) return error;
  std::lock_guard held(pinned_lock);
  return pinned[(char*)*out + size] = (char*)*out, 0;
}
API int cudaPointerGetAttributes(cudaPointerAttributes* out, const char* address) {
  std::lock_guard held(pinned_lock);
  auto block = pinned.upper_bound(address);
  *out = {};
  if (block != pinned.end() && block->second <= address) out->type = cudaMemoryTypeHost;
  return 0;
}
API int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, void* stream) {
  if (kind != cudaMemcpyHostToDevice) return enqueue(stream, [=] { return memmove(to, from, size), true; });
  return enqueue(stream, [=, staged = string((char*)from, size)] { return memcpy(to, staged.data(), size), true; });
}
API int cudaMemsetAsync(void* to, int byte, size_t size, void* stream) { return enqueue(stream, [=] { return memset(to, byte, size), true; }); }
API int cudaMemcpy(void* to, const void* from, size_t size, int kind) { return cudaMemcpyAsync(to, from, size, kind, nullptr), spin_until(mark(nullptr)); }

API int cudaStreamCreateWithPriority(void** out) { return touch(), *out = new char, 0; }
API int cudaStreamCreateWithFlags(void** out) { return cudaStreamCreateWithPriority(out); }
API int cudaStreamGetPriority(void*, int* out) { return *out = 0, 0; }
API int cudaStreamSynchronize(void* stream) { return spin_until(mark(stream)); }
API int cudaStreamQuery(void* stream) { return *mark(stream) ? 0 : cudaErrorNotReady; }
API int cudaStreamWaitEvent(void* stream, Event* event) {
  return captures ? 0 : enqueue(stream, [done = event->done] { return !done || *done; });
}
API int cudaDeviceSynchronize() {
  touch();
  std::vector<void*> all;
  { std::lock_guard guard(lock); for (auto& [stream, _] : streams) all.push_back(stream); }
  for (void* stream : all) cudaStreamSynchronize(stream);
  return sticky_error;
}

API int cudaEventCreateWithFlags(Event** out) { return touch(), *out = new Event, 0; }
API int cudaEventCreate(Event** out) { return cudaEventCreateWithFlags(out); }
API int cudaEventDestroy(Event* event) { return delete event, 0; }
API int cudaEventRecord(Event* event, void* stream) { return std::atomic_store(&event->done, mark(stream)), 0; }
API int cudaEventRecordWithFlags(Event* event, void* stream) { return cudaEventRecord(event, stream); }
API int cudaEventSynchronize(Event* event) { return spin_until(std::atomic_load(&event->done)); }
API int cudaEventElapsedTime(float* out, Event* start, Event* end) {
  Flag first = std::atomic_load(&start->done), last = std::atomic_load(&end->done);
  if (!first || !last) return cudaErrorInvalidResourceHandle;
  return *first && *last ? *out = 1000 * (*last - *first), 0 : cudaErrorNotReady;
}
API int cudaEventQuery(Event* event) {
  touch();  // of the calling thread's device, which is GPU 0 unless it has chosen one
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  if (query_delay) usleep(query_delay * 1e6);
  if (sticky_error) return sticky_error;
  Flag done = std::atomic_load(&event->done);
  return !done || *done ? 0 : cudaErrorNotReady;
}

API int cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
API int cudaStreamIsCapturing(void*, int* status) { return *status = captures, 0; }
API int cudaStreamGetCaptureInfo(void*, int* status, unsigned long long* id, Graph** graph) {
  if (id) *id = (unsigned long long)capture.load();
  if (graph) *graph = capture;
  return *status = captures, 0;
}
API int cudaStreamBeginCapture(void*, int mode) { return mode_of_capture = mode, capture = new Graph, captures = true, 0; }
API int cudaStreamEndCapture(void*, Graph** out) {
  *out = capture.exchange(nullptr), captures = false;
  return capture_broken.exchange(false) ? cudaErrorStreamCaptureInvalidated : 0;
}
API int cudaGraphGetNodes(Graph*, void*, size_t* count) { return *count = 1, 0; }
API int cudaGraphInstantiateWithFlags(Graph** out, Graph* graph) { return *out = graph, 0; }
API int cudaGraphInstantiate(Graph** out, Graph* graph) { return *out = graph, 0; }
API int cudaGraphExecDestroy(Graph* graph) {
  for (auto* held : graph->holds) --*held;
  for (auto& clean_up : graph->clean_ups) clean_up();
  return 0;
}
API int cudaUserObjectCreate(std::function<void()>** out, void* data, void (*destroy)(void*)) {
  return *out = new std::function<void()>([=] { destroy(data); }), 0;
}
API int cudaGraphRetainUserObject(Graph* graph, std::function<void()>* clean_up) { return graph->clean_ups.push_back(*clean_up), 0; }
API int cudaGraphLaunch(Graph* graph, void* stream) {
  for (const Step& step : graph->steps) enqueue(stream, step);
  return 0;
}

// ---- CUDA 12's names

API void cudaGetDeviceProperties_v2() __attribute__((alias("cudaGetDeviceProperties")));
API void cudaStreamGetCaptureInfo_v2() __attribute__((alias("cudaStreamGetCaptureInfo")));
