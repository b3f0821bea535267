/* A stand-in for libcuda.so.1 or, with -DHIP, for libamdhip64.so.7, written from the vendors' API references.
 *
 * It has two devices whose memory is the host's, and records calls. Kernels are recorded and not run.
 * Each function is declared once, with CUDA's name and then HIP's.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef HIP
#define API(cuda, hip) int hip
#else
#define API(cuda, hip) int cuda
#endif
#define TRIVIAL(cuda, hip) API(cuda, hip)() { return 0; }
#define MAKES_HANDLE(cuda, hip) API(cuda, hip)(void **made) { *made = malloc(1); return 0; }

enum { OUT_OF_MEMORY = 2, INVALID_HANDLE = 400, CAPTURE_UNSUPPORTED = 900, INVALID_CLUSTER_SIZE = 912, RELAXED = 2 };

/* Set by the tests. */
int mock_launch_status, mock_graph_status, mock_event_status, mock_last_error, mock_pointers, mock_words, mock_free_microseconds;
int mock_capability = 80, mock_active_clusters, mock_programmatic_edges;
int mock_fault; /* The number of a fault that each kernel records in its last binding. */
size_t mock_capacity = SIZE_MAX, mock_used;
void *mock_capturing;
char mock_log[1 << 20];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* A context is its device's number plus one. HIP starts on device 0, and CUDA without a context. */
#ifdef HIP
static __thread intptr_t contexts[64] = {1};
#else
static __thread intptr_t contexts[64];
#endif
static __thread int depth, capture_mode;

int mock_current(void) { return contexts[depth] - 1; }
int mock_depth(void) { return depth + capture_mode; }
void mock_set_current(int device) { contexts[depth] = device + 1; }

static void record(const char *format, ...) {
  va_list values;
  va_start(values, format);
  pthread_mutex_lock(&lock);
  size_t used = strlen(mock_log);
  vsnprintf(mock_log + used, sizeof mock_log - used, format, values);
  pthread_mutex_unlock(&lock);
  va_end(values);
}

static int fail(int status) { return mock_last_error = status; }
static int is_unsafe(void) { return mock_capturing && capture_mode != RELAXED; }

API(cuDeviceGetCount, hipGetDeviceCount)(int *count) { *count = 2; return 0; }
API(cuDeviceGet, hipDeviceGet)(int *device, int number) { *device = number; return 0; }
API(cuDeviceGetName, hipDeviceGetName)(char *name) { strcpy(name, "Mock"); return 0; }
API(cuDeviceGetUuid, hipDeviceGetUuid)(char *uuid, int device) { memset(uuid, device, 16); return 0; }
API(cuDeviceGetAttribute, hipDeviceGetAttribute)(int *value, int attribute) {
#ifdef HIP
  *value = 65536;
#else
  *value = attribute == 75 ? mock_capability / 10 : attribute == 76 ? mock_capability % 10 : 65536;
#endif
  return 0;
}
API(cuDevicePrimaryCtxRetain, hipDevicePrimaryCtxRetain)(intptr_t *context, int device) { *context = device + 1; return 0; }
API(cuCtxGetCurrent, hipCtxGetCurrent)(intptr_t *context) { *context = contexts[depth]; return 0; }
API(cuCtxSetCurrent, hipCtxSetCurrent)(intptr_t context) { contexts[depth] = context; return 0; }
API(cuCtxPushCurrent_v2, hipCtxPushCurrent)(intptr_t context) { contexts[++depth] = context; return 0; }
API(cuCtxPopCurrent_v2, hipCtxPopCurrent)() { depth--; return 0; }

API(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode)(int *mode) {
  int before = capture_mode;
  capture_mode = *mode, *mode = before;
  return 0;
}
API(cuStreamIsCapturing, hipStreamIsCapturing)(void *stream, int *status) { *status = stream == mock_capturing; return 0; }
API(cuStreamSynchronize, hipStreamSynchronize)(void *stream) {
  record("wait %lu\n", stream);
  return is_unsafe() || (stream && stream == mock_capturing) ? fail(CAPTURE_UNSUPPORTED) : 0;
}
API(cuCtxSynchronize, hipDeviceSynchronize)() {
  record("wait all\n");
  return mock_capturing ? fail(CAPTURE_UNSUPPORTED) : 0;
}
API(cuEventQuery, hipEventQuery)() { return mock_event_status; }
API(cuLaunchHostFunc, hipLaunchHostFunc)(void *stream, void (*function)(void *), void *data) { function(data); return 0; }

API(cuMemAlloc_v2, hipMalloc)(char **memory, size_t bytes) {
  if (is_unsafe()) return fail(CAPTURE_UNSUPPORTED);
  if (mock_used + bytes > mock_capacity) return fail(OUT_OF_MEMORY);
  __sync_fetch_and_add(&mock_used, bytes);
  size_t *block = aligned_alloc(256, (bytes + 511) / 256 * 256);
  *block = bytes, *memory = (char *)block + 256;
  record("allocate %zu\n", bytes);
  return 0;
}
API(cuMemGetInfo_v2, hipMemGetInfo)(size_t *available, size_t *total) {
  *available = mock_capacity - mock_used, *total = mock_capacity;
  return 0;
}
API(cuMemFree_v2, hipFree)(char *memory) {
  usleep(mock_free_microseconds);
  __sync_fetch_and_sub(&mock_used, *(size_t *)(memory - 256));
  free(memory - 256);
  return 0;
}
API(cuMemHostAlloc, hipHostMalloc)(void **memory, size_t bytes) { *memory = aligned_alloc(256, bytes + 256); return 0; }
API(cuMemHostGetDevicePointer, hipHostGetDevicePointer)(void **device, void *host) { *device = host; return 0; }

static int copy(const char *kind, void *target, void *source, size_t bytes, void *stream) {
  record("%s %zu %lu\n", kind, bytes, stream);
  memmove(target, source, bytes);
  return 0;
}
API(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync)(void *to, void *from, size_t bytes, void *stream) {
  return copy("upload", to, from, bytes, stream);
}
API(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync)(void *to, void *from, size_t bytes, void *stream) {
  return copy("download", to, from, bytes, stream);
}
API(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync)(void *to, void *from, size_t bytes, void *stream) {
  return copy("copy", to, from, bytes, stream);
}

typedef struct { int device; char name[200]; } Function;

API(cuModuleLoadData, hipModuleLoadData)(intptr_t *module, const char *image) {
#ifdef HIP
  int is_valid = !memcmp(image, "\177ELF", 4);
#else
  int is_valid = strstr(image, ".version") != NULL;
#endif
  *module = contexts[depth];
  return is_unsafe() ? fail(CAPTURE_UNSUPPORTED) : is_valid ? 0 : fail(INVALID_HANDLE);
}
API(cuModuleUnload, hipModuleUnload)() { record("unload\n"); return 0; }
API(cuModuleGetFunction, hipModuleGetFunction)(Function **function, intptr_t module, const char *name) {
  *function = malloc(sizeof(Function));
  (*function)->device = module - 1;
  snprintf((*function)->name, sizeof (*function)->name, "%s", name);
  return 0;
}

/* All that the log says of a launch but its stream. */
typedef struct { char text[2048]; } Launch;
typedef struct { unsigned x, y, z; } Extents;

static int describe(Launch *launch, Function *function, Extents grid, Extents block, unsigned shared, void **values) {
  if (function->device != mock_current()) return fail(INVALID_HANDLE);
  char *end = launch->text;
  end += sprintf(end, "%s %u,%u,%u %u,%u,%u %u ", function->name, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared);
  for (int n = 0; n < mock_pointers; n++) end += sprintf(end, "%lu,", *(uint64_t *)values[n]);
  end += sprintf(end, " ");
  for (int n = 0; n < mock_words; n++) end += sprintf(end, "%d,", *(int32_t *)values[mock_pointers + n]);
  return 0;
}
API(cuLaunchKernel, hipModuleLaunchKernel)(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                           unsigned by, unsigned bz, unsigned shared, void *stream, void **values) {
  if (mock_launch_status) return fail(mock_launch_status);
  Launch launch;
  int status = describe(&launch, function, (Extents){gx, gy, gz}, (Extents){bx, by, bz}, shared, values);
  if (!status) record("launch %lu %s\n", stream, launch.text);
  if (!status && mock_fault) (*(uint32_t **)values[mock_pointers - 1])[mock_fault] = 1;
  return status;
}

/* A graph must be one chain. A node is its place in that, counted from 1. */
typedef struct { size_t count, edges; Launch nodes[256]; } Graph;
#ifdef HIP
typedef struct { Extents block; void **extra; Function *function; Extents grid; void **values; unsigned shared; } Node;
#else
typedef struct { Function *function; Extents grid, block; unsigned shared; void **values, **extra; } Node;
#endif

API(cuGraphCreate, hipGraphCreate)(Graph **graph) { *graph = calloc(1, sizeof(Graph)); return 0; }
API(cuGraphAddKernelNode, hipGraphAddKernelNode)(size_t *node, Graph *graph, size_t *after, size_t count, Node *it) {
  if (it->extra || count > (graph->count > 0) || (count && *after != graph->count)) return fail(INVALID_HANDLE);
  graph->edges += count;
  *node = ++graph->count;
  return describe(&graph->nodes[*node - 1], it->function, it->grid, it->block, it->shared, it->values);
}
#ifndef HIP
int cuGraphAddDependencies_v2(Graph *graph, size_t *from, size_t *to, const char *edge, size_t count) {
  if (count != 1 || *to != graph->count || *from + 1 != *to || memcmp(edge, "\1\0\1\0\0\0\0", 8)) return fail(INVALID_HANDLE);
  graph->edges++;
  mock_programmatic_edges++;
  return 0;
}
#endif
API(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags)(Graph **executable, Graph *graph) {
  if (is_unsafe()) return fail(CAPTURE_UNSUPPORTED);
  if (graph->edges + 1 != graph->count) return fail(INVALID_HANDLE);
  if (mock_graph_status) return fail(mock_graph_status);
  *executable = memcpy(malloc(sizeof(Graph)), graph, sizeof(Graph));
  record("build\n");
  return 0;
}
API(cuGraphExecKernelNodeSetParams, hipGraphExecKernelNodeSetParams)(Graph *executable, size_t node, Node *it) {
  record("update\n");
  return describe(&executable->nodes[node - 1], it->function, it->grid, it->block, it->shared, it->values);
}
API(cuGraphLaunch, hipGraphLaunch)(Graph *executable, void *stream) {
  if (stream && stream == mock_capturing) return fail(CAPTURE_UNSUPPORTED);
  record("graph\n");
  for (size_t n = 0; n < executable->count; n++) record("launch %lu %s\n", stream, executable->nodes[n].text);
  return 0;
}
API(cuGraphExecDestroy, hipGraphExecDestroy)(Graph *executable) { record("destroy\n"); free(executable); return 0; }
API(cuGraphDestroy, hipGraphDestroy)(Graph *graph) { free(graph); return 0; }

MAKES_HANDLE(cuStreamCreate, hipStreamCreateWithFlags)
MAKES_HANDLE(cuEventCreate, hipEventCreateWithFlags)
MAKES_HANDLE(cuMemPoolCreate, hipMemPoolCreate)
TRIVIAL(cuEventDestroy_v2, hipEventDestroy)
TRIVIAL(cuEventRecord, hipEventRecord)
TRIVIAL(cuStreamDestroy_v2, hipStreamDestroy)
TRIVIAL(cuFuncSetAttribute, hipFuncSetAttribute)

#ifdef HIP
int hipGetDevice(int *device) { *device = mock_current(); return 0; }
int hipSetDevice(int device) { mock_set_current(device); return 0; }
int hipGetLastError(void) { int last = mock_last_error; mock_last_error = 0; return last; }
const char *hipGetErrorName(int status) { return status == OUT_OF_MEMORY ? "hipErrorOutOfMemory" : "hipErrorMock"; }
const char *hipGetErrorString(int status) { return "the mock's reason"; }
int hipGetDeviceProperties(char *properties) { strcpy((char *)memset(properties, 0, 652) + 396, "gfx942:xnack-"); return 0; }
int hipModuleLoadDataEx(intptr_t *module, const char *image) { return hipModuleLoadData(module, image); }
int hipMemcpyAsync(void *to, void *from, size_t bytes, int kind, void *stream) { return copy("copy", to, from, bytes, stream); }
int hipFuncGetAttribute(int *value) { *value = 0; return 0; }
/* IREE looks these up, and either never calls them or needs nothing of them. */
#define UNUSED(name) int hip##name() { return 0; }
UNUSED(DeviceCanAccessPeer) UNUSED(DeviceEnablePeerAccess) UNUSED(DevicePrimaryCtxRelease) UNUSED(EventCreate)
UNUSED(EventElapsedTime) UNUSED(EventSynchronize)
UNUSED(FreeAsync) UNUSED(GraphAddEmptyNode) UNUSED(GraphAddEventRecordNode)
UNUSED(GraphAddMemsetNode) UNUSED(GraphInstantiate)
UNUSED(HostFree) UNUSED(HostRegister) UNUSED(HostUnregister) UNUSED(Init) UNUSED(LaunchKernel)
UNUSED(MallocFromPoolAsync) UNUSED(MallocManaged) UNUSED(MallocAsync) UNUSED(Memcpy) UNUSED(MemPoolDestroy)
UNUSED(MemPoolGetAttribute) UNUSED(MemPoolSetAttribute) UNUSED(MemPoolTrimTo) UNUSED(MemPrefetchAsync) UNUSED(Memset)
UNUSED(MemsetAsync) UNUSED(MemsetD8Async) UNUSED(MemsetD16Async) UNUSED(MemsetD32Async) UNUSED(ModuleGetGlobal)
UNUSED(StreamWaitEvent)
#else
int cuGetErrorName(int status, const char **name) { *name = status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_MOCK"; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "the mock's reason"; return 0; }
int cuOccupancyMaxActiveClusters(int *count) { *count = mock_active_clusters; return *count < 0 ? INVALID_CLUSTER_SIZE : 0; }
int cuDriverGetVersion(int *version) { *version = 12000; return 0; }
int cuModuleLoadDataEx(intptr_t *module, const char *image) { return cuModuleLoadData(module, image); }
int cuLibraryLoadData(const char **library, const char *image) { *library = image; return 0; }
int cuLibraryGetModule(intptr_t *module, const char *library) { return cuModuleLoadData(module, library); }
int cuMemcpyAsync(void *to, void *from, size_t bytes, void *stream) { return copy("copy", to, from, bytes, stream); }
static int unused() { return 0; }
int cuGetProcAddress(const char *name, void **function) {
  char versioned[100];
  void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  snprintf(versioned, sizeof versioned, "%s_v2", name);
  *function = dlsym(self, versioned) ?: dlsym(self, name) ?: (void *)unused;
  return 0;
}
#endif
