// A stand-in for the CUDA runtime, driver and cuBLAS, preloaded in front of the real ones.
// It shows one device with an H100's limits. Device memory is host memory. Launches are counted and never run.
#include <cuda.h>
#include <driver_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define DEVICE_NAME "Stand-in (no GPU)"
#define DEVICE_MEMORY (80UL << 30)
#define SHARED_MEMORY_PER_SM 233472
#define SHARED_MEMORY_PER_BLOCK 232448

// Read from Python.
long standin_aten_launches;       // kernels built into torch
long standin_generated_launches;  // kernels compiled at run time: nvFuser's, Triton's, torch's jiterator's
long standin_gemm_launches;

// Many entry points need no argument, or only the first. In C's calling conventions the caller cleans up, so
// one body can serve them all.
#define ALIAS(name, body) extern int name##_alias() __asm__(#name) __attribute__((alias(#body)));
#define ANSWER(pointer, value) return *(pointer) = (value), 0

static int succeed() { return 0; }
static int count_aten() { return __atomic_add_fetch(&standin_aten_launches, 1, __ATOMIC_RELAXED), 0; }
static int count_generated() { return __atomic_add_fetch(&standin_generated_launches, 1, __ATOMIC_RELAXED), 0; }
static int count_gemm() { return __atomic_add_fetch(&standin_gemm_launches, 1, __ATOMIC_RELAXED), 0; }
static int give_handle(void** handle) { ANSWER(handle, calloc(1, 4096)); }
static int give_context(void** context) { ANSWER(context, (void*)1); }
static int give_zero(int* value) { ANSWER(value, 0); }
static int give_one(int* value) { ANSWER(value, 1); }
static int give_version(int* value) { ANSWER(value, CUDA_VERSION); }

// The device. The runtime and the driver number their attributes alike.

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return SHARED_MEMORY_PER_BLOCK;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return SHARED_MEMORY_PER_SM;
    case cudaDevAttrReservedSharedMemoryPerBlock: return SHARED_MEMORY_PER_SM - SHARED_MEMORY_PER_BLOCK;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrClusterLaunch: return 1;
    default: return 0;
  }
}

static int give_attribute(int* value, int which) { ANSWER(value, attribute(which)); }
static int give_name(char* name, int size) { return snprintf(name, size, DEVICE_NAME), 0; }

static int give_properties(struct cudaDeviceProp* p) {
  *p = (struct cudaDeviceProp){
      .name = DEVICE_NAME,
      .totalGlobalMem = DEVICE_MEMORY,
      .major = attribute(cudaDevAttrComputeCapabilityMajor),
      .warpSize = attribute(cudaDevAttrWarpSize),
      .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = SHARED_MEMORY_PER_BLOCK,
      .sharedMemPerMultiprocessor = SHARED_MEMORY_PER_SM,
      .reservedSharedMemPerBlock = attribute(cudaDevAttrReservedSharedMemoryPerBlock),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
      .cooperativeLaunch = 1,
      .clusterLaunch = 1,
  };
  for (int axis = 0; axis < 3; axis++) {
    p->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return 0;
}

static int give_priorities(int* least, int* greatest) { return *least = 0, *greatest = -5, 0; }
static int give_active(int device, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }

ALIAS(cudaGetDeviceProperties, give_properties)
ALIAS(cudaGetDeviceProperties_v2, give_properties)
ALIAS(cudaDeviceGetAttribute, give_attribute)
ALIAS(cudaGetDeviceCount, give_one)
ALIAS(cudaGetDevice, give_zero)
ALIAS(cudaSetDevice, succeed)
ALIAS(cudaDriverGetVersion, give_version)
ALIAS(cudaGetLastError, succeed)
ALIAS(cudaPeekAtLastError, succeed)

// Memory

// Pages that nothing writes take no memory, so models of real size fit. The page before a block holds its size.
#define PAGE 4096

static int allocate(void** pointer, size_t size) {
  char* block = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) return cudaErrorMemoryAllocation;
  *(size_t*)block = PAGE + size;
  ANSWER(pointer, block + PAGE);
}
static int release(char* pointer) { return pointer ? munmap(pointer - PAGE, *(size_t*)(pointer - PAGE)) : 0; }
static int copy(void* to, const void* from, size_t size) { return memmove(to, from, size), 0; }
static int fill(void* to, int byte, size_t size) { return memset(to, byte, size), 0; }
static int give_memory(size_t* available, size_t* total) { return *available = *total = DEVICE_MEMORY, 0; }
static int give_device_pointer(void** out, int which, void* pointer) { ANSWER(out, pointer); }

ALIAS(cudaMalloc, allocate)
ALIAS(cudaHostAlloc, allocate)
ALIAS(cudaFree, release)
ALIAS(cudaFreeHost, release)
ALIAS(cudaMemcpy, copy)
ALIAS(cudaMemcpyAsync, copy)
ALIAS(cudaMemsetAsync, fill)
ALIAS(cudaMemGetInfo, give_memory)

// Streams and events: everything has always finished.

static int give_millisecond(float* elapsed) { ANSWER(elapsed, 1); }

ALIAS(cudaDeviceGetStreamPriorityRange, give_priorities)
ALIAS(cudaStreamCreateWithPriority, give_handle)
ALIAS(cudaStreamWaitEvent, succeed)
ALIAS(cudaThreadExchangeStreamCaptureMode, succeed)
ALIAS(cudaEventCreate, give_handle)
ALIAS(cudaEventCreateWithFlags, give_handle)
ALIAS(cudaEventRecord, succeed)
ALIAS(cudaEventRecordWithFlags, succeed)
ALIAS(cudaEventQuery, succeed)
ALIAS(cudaEventElapsedTime, give_millisecond)
ALIAS(cudaEventElapsedTime_v2, give_millisecond)
ALIAS(cudaEventDestroy, succeed)

// Graphs. A graph is the count of the launches in its capture. As on a GPU, to wait during a capture is an error.

typedef struct { long aten, generated, gemm; } Graph;
static Graph before_capture;
static void* capturing_stream;
static unsigned long long capture_id;

static int wait_for_device() { return capturing_stream ? cudaErrorStreamCaptureUnsupported : 0; }
static int give_capture_status(void* stream, int* status) { ANSWER(status, stream && stream == capturing_stream); }
static int give_capture_info(void* stream, int* status, unsigned long long* id) {
  if (id) *id = capture_id;
  return give_capture_status(stream, status);
}
static int begin_capture(void* stream) {
  before_capture = (Graph){standin_aten_launches, standin_generated_launches, standin_gemm_launches};
  return capturing_stream = stream, capture_id++, 0;
}
static int end_capture(void* stream, Graph** graph) {
  *graph = malloc(sizeof(Graph));
  **graph = (Graph){standin_aten_launches - before_capture.aten, standin_generated_launches - before_capture.generated,
                    standin_gemm_launches - before_capture.gemm};
  return capturing_stream = NULL, 0;
}
static int count_nodes(Graph* graph, void* nodes, size_t* count) { ANSWER(count, graph->aten + graph->generated + graph->gemm); }
static int instantiate(Graph** runnable, Graph* graph) { ANSWER(runnable, graph); }
static int replay(Graph* graph) {
  standin_aten_launches += graph->aten, standin_generated_launches += graph->generated;
  return standin_gemm_launches += graph->gemm, 0;
}

ALIAS(cudaDeviceSynchronize, wait_for_device)
ALIAS(cudaStreamSynchronize, wait_for_device)
ALIAS(cudaEventSynchronize, wait_for_device)
ALIAS(cudaStreamIsCapturing, give_capture_status)
ALIAS(cudaStreamGetCaptureInfo, give_capture_info)
ALIAS(cudaStreamGetCaptureInfo_v2, give_capture_info)
ALIAS(cudaStreamBeginCapture, begin_capture)
ALIAS(cudaStreamEndCapture, end_capture)
ALIAS(cudaGraphGetNodes, count_nodes)
ALIAS(cudaGraphInstantiate, instantiate)
ALIAS(cudaGraphInstantiateWithFlags, instantiate)
ALIAS(cudaGraphLaunch, replay)
ALIAS(cudaGraphDestroy, succeed)
ALIAS(cudaGraphExecDestroy, succeed)

// Kernels. The answers about occupancy are invented: they steer launch shapes, which nothing here runs.

static int give_function_attributes(struct cudaFuncAttributes* attributes) {
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .binaryVersion = 90, .ptxVersion = 90};
  return 0;
}
static int give_function_attribute(int* value, int which) {
  ANSWER(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
static int give_two(int* value) { ANSWER(value, 2); }
static int give_eight(int* value) { ANSWER(value, 8); }
static int give_shared_memory(size_t* size, void* kernel, int blocks) { ANSWER(size, SHARED_MEMORY_PER_SM / blocks - 1024); }

ALIAS(cudaLaunchKernel, count_aten)
ALIAS(cudaLaunchKernelExC, count_aten)
ALIAS(__cudaLaunchKernel, count_aten)
ALIAS(__cudaGetKernel, succeed)
ALIAS(__cudaPushCallConfiguration, succeed)
ALIAS(__cudaPopCallConfiguration, succeed)
ALIAS(cudaFuncGetAttributes, give_function_attributes)
ALIAS(cudaFuncSetAttribute, succeed)
ALIAS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, give_two)

// cuBLAS

static int give_algorithm(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                          int wanted, void* results, int* found) {
  ANSWER(found, 1);
}

ALIAS(cublasCreate_v2, give_handle)
ALIAS(cublasLtCreate, give_handle)
ALIAS(cublasDestroy_v2, succeed)
ALIAS(cublasSetStream_v2, succeed)
ALIAS(cublasSetWorkspace_v2, succeed)
ALIAS(cublasSetMathMode, succeed)
ALIAS(cublasGetMathMode, succeed)
ALIAS(cublasLtMatmulAlgoGetHeuristic, give_algorithm)
ALIAS(cublasLtMatmul, count_gemm)
ALIAS(cublasGemmEx, count_gemm)
ALIAS(cublasGemmStridedBatchedEx, count_gemm)
ALIAS(cublasSgemm_v2, count_gemm)
ALIAS(cublasSgemmStridedBatched, count_gemm)

// The driver. Triton and torch link to these; nvFuser asks for them by name.

#define DRIVER(X)                                                \
  X(cuInit, succeed)                                             \
  X(cuDriverGetVersion, give_version)                            \
  X(cuDeviceGet, give_zero)                                      \
  X(cuDeviceGetAttribute, give_attribute)                        \
  X(cuDeviceGetName, give_name)                                  \
  X(cuDevicePrimaryCtxGetState, give_active)                     \
  X(cuDevicePrimaryCtxRetain, give_context)                      \
  X(cuCtxGetCurrent, give_context)                               \
  X(cuCtxSetCurrent, succeed)                                    \
  X(cuCtxGetDevice, give_zero)                                   \
  X(cuCtxGetLimit, succeed)                                      \
  X(cuCtxSetLimit, succeed)                                      \
  X(cuGetErrorString, succeed)                                   \
  X(cuPointerGetAttribute, give_device_pointer)                  \
  X(cuModuleLoad, give_handle)                                   \
  X(cuModuleLoadData, give_handle)                               \
  X(cuModuleLoadDataEx, give_handle)                             \
  X(cuModuleUnload, succeed)                                     \
  X(cuModuleGetFunction, give_handle)                            \
  X(cuFuncGetAttribute, give_function_attribute)                 \
  X(cuFuncSetAttribute, succeed)                                 \
  X(cuFuncSetCacheConfig, succeed)                               \
  X(cuOccupancyAvailableDynamicSMemPerBlock, give_shared_memory) \
  X(cuOccupancyMaxPotentialClusterSize, give_eight)              \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, give_one)       \
  X(cuOccupancyMaxActiveClusters, give_one)                      \
  X(cuLaunchKernel, count_generated)                             \
  X(cuLaunchKernelEx, count_generated)                           \
  X(cuLaunchCooperativeKernel, count_generated)

DRIVER(ALIAS)

// NVRTC 13 asks for this, and crashes if there is no such function.
int cuGetExportTable_missing() __asm__("cuGetExportTable");
int cuGetExportTable_missing() { return CUDA_ERROR_NOT_FOUND; }

static void* driver_function(const char* name) {
#define FIND(known, body) if (!strcmp(name, #known)) return body;
  DRIVER(FIND)
  return succeed;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version, unsigned long long flags,
                                     int* status) {
  if (status) *status = cudaDriverEntryPointSuccess;
  ANSWER(function, driver_function(name));
}

int cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags, int* status) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, flags, status);
}

#ifdef SKIP_NVRTC
// nvFuser still segments, schedules and writes source, but the second that NVRTC takes for each kernel is saved.
static int give_kernel_name(void* program, const char* name, const char** lowered) { ANSWER(lowered, "not_compiled"); }
static int give_one_byte(void* program, size_t* size) { ANSWER(size, 1); }
static int give_empty_code(void* program, char* code) { ANSWER(code, 0); }

ALIAS(nvrtcCompileProgram, succeed)
ALIAS(nvrtcGetLoweredName, give_kernel_name)
ALIAS(nvrtcGetCUBINSize, give_one_byte)
ALIAS(nvrtcGetPTXSize, give_one_byte)
ALIAS(nvrtcGetCUBIN, give_empty_code)
ALIAS(nvrtcGetPTX, give_empty_code)
#endif
