// A libcuda.so.1 with the functions of CUDA 12.0 and no later one. Its memory
// is the host's and its kernels do nothing, but it refuses what a driver would.
//
//   MOCK_CUDA   the version that it reports, as 12040
//   MOCK_GPUS   their architectures, as "70 90"
//   MOCK_POOLS  0 for a vGPU, which has no memory pools
//   MOCK_START  the result of cuInit
//   MOCK_LOG    a file that gets a line for each load, launch and deadlock
#define _GNU_SOURCE
#include <elf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { kOk = 0, kInvalidValue = 1, kNoBinary = 209, kNotSupported = 801 };

static int Setting(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

static void Log(const char* event, int value) {
  FILE* log = getenv("MOCK_LOG") ? fopen(getenv("MOCK_LOG"), "a") : NULL;
  if (log == NULL) return;
  fprintf(log, "%s %d\n", event, value);
  fclose(log);
}

struct Graph {
  int collectives[2];
};

static _Thread_local int capturing;
static _Thread_local struct Graph captured;
static _Atomic int queued[2];
static _Atomic int deadlocked;

// For the mock of NCCL, with two ranks.
void QueueCollective(int rank) {
  if (capturing) {
    ++captured.collectives[rank];
  } else {
    ++queued[rank];
  }
}

// A collective ends when both ranks have queued it. The second rank, which is
// not on the main thread, is the slower.
static void WaitForTheGpu(void) {
  if (queued[1] > 0 && gettid() != getpid()) usleep(2000);
  for (int waited = 0; queued[0] != queued[1] && !deadlocked; ++waited) {
    usleep(1000);
    if (waited < 5000) continue;
    deadlocked = 1;
    Log("deadlock", 0);
  }
}

// 0 past the last GPU.
static int Architecture(int gpu) {
  char* rest = getenv("MOCK_GPUS") ? getenv("MOCK_GPUS") : "90";
  while (gpu-- > 0) strtol(rest, &rest, 10);
  return atoi(rest);
}

static int SharedBytes(int sm) {
  switch (sm) {
    case 75:
      return 64 << 10;
    case 70:
      return 96 << 10;
    case 80:
      return 164 << 10;
    case 90:
    case 100:
      return 228 << 10;
    default:
      return 100 << 10;
  }
}

static int BlockSharedBytes(int sm) {
  return SharedBytes(sm) - (sm < 80 ? 0 : 1024);
}

int cuInit(void) { return Setting("MOCK_START", kOk); }

int cuDriverGetVersion(int* version) {
  *version = Setting("MOCK_CUDA", 13000);
  return kOk;
}

int cuGetErrorName(int error, const char** name) {
  static _Thread_local char text[32];
  snprintf(text, sizeof text, "CUDA_ERROR_%d", error);
  *name = text;
  return kOk;
}

int cuDeviceGetCount(int* count) {
  for (*count = 0; Architecture(*count) > 0;) ++*count;
  return kOk;
}

int cuDeviceGet(int* gpu, int ordinal) {
  *gpu = ordinal;
  return kOk;
}

int cuDeviceGetName(char* name, int size, int gpu) {
  snprintf(name, size, "Mock GPU %d", gpu);
  return kOk;
}

int cuDeviceGetUuid_v2(char* id, int gpu) {
  memset(id, gpu + 1, 16);
  return kOk;
}

int cuDeviceTotalMem_v2(size_t* bytes) {
  *bytes = (size_t)16 << 30;
  return kOk;
}

int cuDeviceGetAttribute(int* value, int attribute, int gpu) {
  const int sm = Architecture(gpu);
  // By the numbers of CUdevice_attribute.
  const int known[][2] = {{16, 80},
                          {36, 1500000},
                          {37, 4096},
                          {38, 32 << 20},
                          {75, sm / 10},
                          {76, sm % 10},
                          {81, SharedBytes(sm)},
                          {97, BlockSharedBytes(sm)},
                          {115, Setting("MOCK_POOLS", 1)}};
  for (size_t i = 0; i < sizeof known / sizeof *known; ++i) {
    if (known[i][0] != attribute) continue;
    *value = known[i][1];
    return kOk;
  }
  Log("unknown-attribute", attribute);
  return kInvalidValue;
}

// A context is its GPU's number plus one.
static _Thread_local int contexts[64];
static _Thread_local int depth;

int cuDevicePrimaryCtxRetain(size_t* context, int gpu) {
  *context = gpu + 1;
  return kOk;
}

int cuCtxPushCurrent_v2(size_t context) {
  contexts[++depth] = context - 1;
  return kOk;
}

int cuCtxPopCurrent_v2(void) {
  --depth;
  return kOk;
}

int cuCtxGetCurrent(size_t* context) {
  *context = depth > 0 ? contexts[depth] + 1 : 0;
  return kOk;
}

int cuCtxGetDevice(int* gpu) { return cuDeviceGet(gpu, contexts[depth]); }

int cuMemAlloc_v2(void** memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) == 0 ? kOk : 2;
}

int cuMemFree_v2(void* memory) {
  WaitForTheGpu();
  free(memory);
  return kOk;
}

int cuMemGetInfo_v2(size_t* left, size_t* all) {
  *left = *all = (size_t)16 << 30;
  return kOk;
}

int cuMemPoolCreate(size_t* pool) {
  *pool = 1;
  return Setting("MOCK_POOLS", 1) ? kOk : kNotSupported;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes) {
  memcpy(to, from, bytes);
  return kOk;
}

int cuMemsetD32Async(unsigned* to, unsigned word, size_t count) {
  for (size_t i = 0; i < count; ++i) to[i] = word;
  return 0;
}

int cuMemsetD8Async(void* to, unsigned char byte, size_t bytes) {
  memset(to, byte, bytes);
  return kOk;
}

// Machine code runs on its own architecture, and PTX on that or a later one.
int cuModuleLoadData(size_t* module, const char* image) {
  const int sm = Architecture(contexts[depth]);
  WaitForTheGpu();
  *module = 1;
  if (strncmp(image, ELFMAG, SELFMAG) != 0) {
    const int target = atoi(strstr(image, ".target sm_") + 11);
    Log("ptx", target);
    return target <= sm ? kOk : kNoBinary;
  }
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)image;
  const int shift = header->e_ident[EI_ABIVERSION] < 8 ? 0 : 8;
  const int target = header->e_flags >> shift & 255;
  Log("cubin", target);
  return target == sm ? kOk : kNoBinary;
}

// Graft sets the size of dynamic shared memory, and its share in percent.
int cuFuncSetAttribute(void* function, int attribute, int bytes) {
  const int sm = Architecture(contexts[depth]);
  if (attribute == 9) return bytes <= 100 ? kOk : kInvalidValue;
  return attribute == 8 && bytes <= BlockSharedBytes(sm) ? kOk : kInvalidValue;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) {
  *blocks = 2;
  return kOk;
}

int cuStreamBeginCapture_v2(void) {
  capturing = 1;
  captured = (struct Graph){0};
  return kOk;
}

int cuStreamEndCapture(void* stream, size_t* graph) {
  capturing = 0;
  *graph = 1;
  return kOk;
}

int cuGraphInstantiateWithFlags(struct Graph** graph) {
  *graph = malloc(sizeof captured);
  **graph = captured;
  return kOk;
}

int cuGraphLaunch(const struct Graph* graph) {
  for (int rank = 0; rank < 2; ++rank) queued[rank] += graph->collectives[rank];
  return kOk;
}

int cuGraphExecDestroy(struct Graph* graph) {
  free(graph);
  return kOk;
}

int cuStreamIsCapturing(void* stream, int* status) {
  *status = capturing;
  return kOk;
}

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

// The one attribute that Graft gives asks for a programmatic dependent launch.
int cuLaunchKernelEx(const struct LaunchConfig* config) {
  const int overlaps = config->attribute_count > 0;
  // Any launch may be the first of a library's kernel, which is loaded then.
  if (!capturing) WaitForTheGpu();
  Log("launch", overlaps);
  if (overlaps && (Architecture(contexts[depth]) < 90 ||
                   (capturing && Setting("MOCK_CUDA", 13000) < 12030)))
    return kNotSupported;
  return config->block[0] <= 1024 ? kOk : kInvalidValue;
}

int cuEventElapsedTime(float* milliseconds) {
  *milliseconds = 1;
  return kOk;
}

// Later releases of NVRTC ask any driver that they find for its private cache.
int cuGetExportTable(const void** table) {
  *table = NULL;
  return kNotSupported;
}

int Nothing(void) { return kOk; }

int NewHandle(size_t* handle) {
  *handle = 1;
  return kOk;
}

#define AS(function, name) \
  __typeof__(function) name __attribute__((alias(#function)))
AS(cuMemAlloc_v2, cuMemAllocFromPoolAsync);
AS(cuMemAlloc_v2, cuMemHostAlloc);
AS(cuMemFree_v2, cuMemFreeAsync);
AS(cuMemFree_v2, cuMemFreeHost);
AS(cuMemcpyHtoDAsync_v2, cuMemcpyDtoHAsync_v2);
AS(cuMemcpyHtoDAsync_v2, cuMemcpyAsync);
AS(NewHandle, cuEventCreate);
AS(NewHandle, cuModuleGetFunction);
AS(NewHandle, cuStreamCreate);
AS(Nothing, cuEventDestroy_v2);
AS(Nothing, cuEventRecord);
AS(Nothing, cuEventSynchronize);
AS(Nothing, cuGraphDestroy);
AS(Nothing, cuMemPoolSetAttribute);
AS(Nothing, cuStreamDestroy_v2);
AS(Nothing, cuStreamSynchronize);
AS(Nothing, cuStreamWaitEvent);
AS(Nothing, cuTensorMapEncodeTiled);
AS(Nothing, cuThreadExchangeStreamCaptureMode);
