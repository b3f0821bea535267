/* A stand-in for both CUDA's driver and HIP's runtime that does the work, with a CPU's kernels in place of a GPU's.
 *
 * It is as late as a device may be: nothing runs until the host waits, and then the streams take turns, step by step.
 * Whatever the vendors' references forbid, such as allocating during a capture, aborts.
 */
#define _GNU_SOURCE
#include "driver.h"

#include <assert.h>
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OUT_OF_MEMORY = 2, RELAXED = 2, STREAMS = 128, FUNCTIONS = 4, HEADER = 256 };
#define HUGE_BYTES ((size_t)1 << 28)

Mock mock = {.capability = 80, .version = 12040, .chip = "gfx942:sramecc+:xnack-", .capacity = SIZE_MAX};

typedef struct {
  uint64_t flags;
  uint16_t pages;
  uint8_t constants, bindings;
  char rest[52];
} Attributes;
typedef int Entry(const void *environment, const void *dispatch, const void *workgroup);
typedef struct {
  void *header, *imports[2];
  uint32_t count;
  Entry **entries;
  Attributes *attributes;
} Exports;
typedef struct {
  int device;
  Entry *entry;
  unsigned constants, bindings;
  const void *module;
} Function;
typedef struct {
  void *library;
  const Exports *exports;
  Function functions[FUNCTIONS];
  int found;
} Module;

typedef struct Work {
  struct Work *next;
  Function function;
  unsigned groups;
  void *pointers[64], *target, *source, *owned;
  uint32_t constants[64];
  size_t bytes;
} Work;
typedef struct {
  Work *first, *last;
} Queue;
typedef struct {
  Queue queued, *capture;
  uint64_t capture_id;
  int is_open, is_global;
} Stream;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Stream streams[STREAMS];
static size_t used;
static _Atomic int global_captures;
static _Thread_local intptr_t contexts[8];
static _Thread_local int depth, hip_device, mode, is_hip;

void *__real_dlopen(const char *name, int flags);
void *__wrap_dlopen(const char *name, int flags) {
  Dl_info self;
  if (strcmp(name, "libcuda.so.1") && !strstr(name, "libamdhip64")) return __real_dlopen(name, flags);
  if (mock.is_missing || !dladdr(&mock, &self)) return NULL;
  void *library = strstr(self.dli_fname, ".so") ? __real_dlopen(self.dli_fname, RTLD_NOW) : NULL;
  return library ? library : __real_dlopen(NULL, RTLD_NOW);
}

int mock_thread_state(void) { return 1000 * depth + 100 * (int)contexts[depth] + 10 * hip_device + mode; }
static int device(void) {
  assert(is_hip || contexts[depth]);
  return is_hip ? hip_device : (int)contexts[depth] - 1;
}
static void is_unsafe(void) { assert(!global_captures || mode == RELAXED); }
#define MAY_FAIL \
  if (mock.failing_call > 0 && !--mock.failing_call) return OUT_OF_MEMORY

static Stream *stream_of(void *handle) { return handle ? handle : streams; }

static void append(Queue *queue, Work work) {
  Work *it = memcpy(malloc(sizeof work), &work, sizeof work);
  it->next = NULL;
  *(queue->first ? &queue->last->next : &queue->first) = it;
  queue->last = it;
}

static int enqueue(void *handle, Work work) {
  Stream *stream = stream_of(handle);
  pthread_mutex_lock(&lock);
  append(stream->capture ? stream->capture : &stream->queued, work);
  pthread_mutex_unlock(&lock);
  return 0;
}

static int run_next(Stream *stream) {
  Work *it = stream->queued.first;
  if (!it) return 0;
  stream->queued.first = it->next;
  struct {
    uint32_t size[3], count[3];
    const void *constants, *pointers, *lengths;
  } dispatch = {{0}, {it->groups}, it->constants, it->pointers, NULL};
  for (uint32_t group[8] = {0}; *group < it->groups; ++*group) it->function.entry(NULL, &dispatch, group);
  if (it->bytes && it->source) memcpy(it->target, it->source, it->bytes);
  else if (it->bytes) memset(it->target, 0, it->bytes);
  free(it->owned);
  free(it);
  return 1;
}

/* Other streams run beside the one that is waited for. */
static int run(Stream *awaited) {
  mock.waits++;
  pthread_mutex_lock(&lock);
  for (int ran = 1; awaited ? awaited->queued.first != NULL : ran;) {
    ran = 0;
    for (int i = 0; i < STREAMS; i++) ran |= run_next(&streams[i]);
  }
  pthread_mutex_unlock(&lock);
  return 0;
}

int mock_queued(void) {
  int count = 0;
  for (int i = 0; i < STREAMS; i++)
    for (Work *it = streams[i].queued.first; it; it = it->next) count++;
  return count;
}

/* Each of these is defined once, with CUDA's name and then HIP's. */
#define BOTH(cuda, hip, parameters, arguments) \
  static int cuda##_body parameters;           \
  int cuda parameters {                        \
    is_hip = 0;                                \
    return cuda##_body arguments;              \
  }                                            \
  int hip parameters {                         \
    is_hip = 1;                                \
    return cuda##_body arguments;              \
  }                                            \
  static int cuda##_body parameters

BOTH(cuDeviceGetCount, hipGetDeviceCount, (int *count), (count)) {
  *count = 2;
  return 0;
}
BOTH(cuCtxSynchronize, hipDeviceSynchronize, (void), ()) {
  assert(device() >= 0 && !global_captures);
  return run(NULL);
}
BOTH(cuStreamSynchronize, hipStreamSynchronize, (void *stream), (stream)) {
  assert(!stream_of(stream)->capture);
  is_unsafe();
  return run(stream_of(stream));
}
BOTH(cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, (int *other), (other)) {
  int earlier = mode;
  mode = *other;
  *other = earlier;
  return 0;
}

BOTH(cuMemAlloc_v2, hipMalloc, (char **memory, size_t bytes), (memory, bytes)) {
  is_unsafe(), assert(device() >= 0 && bytes);
  MAY_FAIL;
  pthread_mutex_lock(&lock);
  int fits = bytes <= mock.capacity - used;
  used += fits ? bytes : 0;
  pthread_mutex_unlock(&lock);
  if (!fits) return OUT_OF_MEMORY;
  size_t real = bytes < HUGE_BYTES ? (bytes + HEADER - 1) / HEADER * HEADER : 0,
         *block = aligned_alloc(HEADER, HEADER + real);
  memset(block, 0xee, HEADER + real);
  *block = bytes, *memory = (char *)block + HEADER;
  mock.live++;
  mock.allocations++;
  return 0;
}
BOTH(cuMemFree_v2, hipFree, (char *memory), (memory)) {
  is_unsafe(), run(NULL);
  pthread_mutex_lock(&lock);
  used -= *(size_t *)(void *)(memory - HEADER);
  pthread_mutex_unlock(&lock);
  free(memory - HEADER);
  mock.live--;
  return 0;
}
BOTH(cuMemHostAlloc, hipHostMalloc, (void **memory, size_t bytes, unsigned flags), (memory, bytes, flags)) {
  is_unsafe(), assert(flags & 2);
  MAY_FAIL;
  *memory = memset(malloc(bytes), 0xee, bytes);
  mock.live++;
  return 0;
}
BOTH(cuMemFreeHost, hipHostFree, (void *memory), (memory)) {
  run(NULL);
  free(memory);
  mock.live--;
  return 0;
}
BOTH(cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer, (void **own, void *host, unsigned flags),
     (own, host, flags)) {
  *own = host;
  return (int)flags;
}

BOTH(cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (void *to, void *from, size_t bytes, void *stream),
     (to, from, bytes, stream)) {
  assert(!stream_of(stream)->capture);
  void *staged = memcpy(malloc(bytes), from, bytes);
  return enqueue(stream, (Work){.target = to, .source = staged, .owned = staged, .bytes = bytes});
}
BOTH(cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (void *to, void *from, size_t bytes, void *stream),
     (to, from, bytes, stream)) {
  return enqueue(stream, (Work){.target = to, .source = from, .bytes = bytes});
}
BOTH(cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (void *to, void *from, size_t bytes, void *stream),
     (to, from, bytes, stream)) {
  return mock.log ? 0 : enqueue(stream, (Work){.target = to, .source = from, .bytes = bytes});
}
BOTH(cuMemsetD8Async, hipMemsetD8Async, (void *to, unsigned char value, size_t bytes, void *stream),
     (to, value, bytes, stream)) {
  assert(!value);
  return enqueue(stream, (Work){.target = to, .bytes = bytes});
}

BOTH(cuModuleLoadData, hipModuleLoadData, (Module * *module, const char *image), (module, image)) {
  is_unsafe();
  MAY_FAIL;
  const Elf64_Ehdr *header = (const void *)image;
  int is_elf = !memcmp(image, ELFMAG, SELFMAG), is_for_gpu = !is_elf || header->e_machine == EM_AMDGPU;
  assert(!is_for_gpu || (is_hip ? is_elf : !is_elf && strstr(image, ".entry")));
  *module = calloc(1, sizeof **module);
  mock.live++;
  if (is_for_gpu) return 0;
  char path[] = "kernel-XXXXXX", local[32];
  int file = mkstemp(path);
  ssize_t bytes = (ssize_t)header->e_shoff + header->e_shnum * header->e_shentsize,
          written = write(file, image, (size_t)bytes);
  assert(written == bytes);
  snprintf(local, sizeof local, "./%s", path);
  (*module)->library = __real_dlopen(local, RTLD_NOW);
  close(file), unlink(path);
  void *query = dlsym((*module)->library, "iree_hal_executable_library_query");
  (*module)->exports = ((const Exports *(*)(int, void *))(uintptr_t)query)(6, NULL);
  return 0;
}
BOTH(cuModuleUnload, hipModuleUnload, (Module * module), (module)) {
  pthread_mutex_lock(&lock);
  for (int i = 0; i < STREAMS; i++)
    for (Work *it = streams[i].queued.first; it; it = it->next) assert(it->function.module != module);
  pthread_mutex_unlock(&lock);
  if (module->library) dlclose(module->library);
  free(module);
  mock.live--;
  return 0;
}
BOTH(cuModuleGetFunction, hipModuleGetFunction, (Function * *it, Module *module, const char *name),
     (it, module, name)) {
  const Exports *exports = module->exports;
  int n = exports ? atoi(name) : module->found++ % FUNCTIONS;
  *it = &module->functions[n];
  **it = (Function){.device = device()};
  if (exports)
    **it = (Function){device(), exports->entries[n], exports->attributes[n].constants, exports->attributes[n].bindings,
                      module};
  return 0;
}

BOTH(cuLaunchKernel, hipModuleLaunchKernel,
     (Function * it, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned down, unsigned deep,
      unsigned shared, void *stream, void **values, void **extra),
     (it, x, y, z, threads, down, deep, shared, stream, values, extra)) {
  assert(it->device == device() && x && y * z * down * deep == 1 && !extra);
  if (mock.launch_status) return mock.launch_status;
  mock.launches += !stream_of(stream)->capture;
  Work work = {.function = *it, .groups = x};
  unsigned bindings = it->entry ? it->bindings : *mock.signatures++,
           constants = it->entry ? it->constants : *mock.signatures++;
  for (unsigned i = 0; i < bindings; i++) work.pointers[i] = *(void **)values[i];
  for (unsigned i = 0; i < constants; i++) work.constants[i] = *(uint32_t *)values[bindings + i];
  if (it->entry) return enqueue(stream, work);
  *mock.log++ = x, *mock.log++ = threads, *mock.log++ = shared;
  for (unsigned i = 0; i < bindings; i++) *mock.log++ = (uintptr_t)work.pointers[i];
  for (unsigned i = 0; i < constants; i++) *mock.log++ = work.constants[i];
  return 0;
}

BOTH(cuStreamCreate, hipStreamCreateWithFlags, (void **made, unsigned flags), (made, flags)) {
  assert(flags == 1);
  MAY_FAIL;
  pthread_mutex_lock(&lock);
  Stream *it = streams + 1;
  while (it->is_open) it++;
  it->is_open = 1;
  pthread_mutex_unlock(&lock);
  *made = it;
  mock.live++;
  return 0;
}
BOTH(cuStreamDestroy_v2, hipStreamDestroy, (void *stream), (stream)) {
  pthread_mutex_lock(&lock);
  stream_of(stream)->is_open = 0;
  pthread_mutex_unlock(&lock);
  mock.live--;
  return 0;
}
BOTH(cuStreamIsCapturing, hipStreamIsCapturing, (void *stream, int *status), (stream, status)) {
  assert(stream);
  *status = stream_of(stream)->capture != NULL;
  return 0;
}
BOTH(cuStreamGetCaptureInfo, hipStreamGetCaptureInfo, (void *stream, int *status, uint64_t *id), (stream, status, id)) {
  *status = stream_of(stream)->capture != NULL;
  *id = stream_of(stream)->capture_id;
  return 0;
}
BOTH(cuStreamBeginCapture_v2, hipStreamBeginCapture, (void *handle, int kind), (handle, kind)) {
  static _Atomic uint64_t captures;
  Stream *stream = handle;
  MAY_FAIL;
  stream->capture = calloc(1, sizeof(Queue));
  stream->capture_id = ++captures;
  global_captures += stream->is_global = kind != RELAXED;
  mock.live++;
  return 0;
}
BOTH(cuStreamEndCapture, hipStreamEndCapture, (void *handle, void **graph), (handle, graph)) {
  Stream *stream = handle;
  *graph = stream->capture;
  stream->capture = NULL;
  global_captures -= stream->is_global;
  return 0;
}
BOTH(cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (Queue * *made, Queue *graph, unsigned long long flags),
     (made, graph, flags)) {
  is_unsafe(), assert(!flags);
  MAY_FAIL;
  *made = calloc(1, sizeof **made);
  for (Work *it = graph->first; it; it = it->next) append(*made, *it);
  mock.live++;
  mock.graphs_built++;
  return 0;
}
BOTH(cuGraphLaunch, hipGraphLaunch, (void *graph, void *stream), (graph, stream)) {
  assert(!stream_of(stream)->capture);
  for (Work *it = ((Queue *)graph)->first; it; it = it->next) enqueue(stream, *it);
  mock.graph_launches++;
  return 0;
}
BOTH(cuGraphDestroy, hipGraphDestroy, (void *graph), (graph)) {
  for (Work *it = ((Queue *)graph)->first, *next; it; it = next) next = it->next, free(it);
  free(graph);
  mock.live--;
  return 0;
}
BOTH(cuGraphExecDestroy, hipGraphExecDestroy, (void *graph), (graph)) { return cuGraphDestroy_body(graph); }

int cuInit(unsigned flags) { return (int)flags; }
int cuDriverGetVersion(int *version) {
  *version = mock.version;
  return 0;
}
int cuDeviceGet(int *own, int number) {
  *own = number;
  return 0;
}
int cuDeviceGetAttribute(int *value, int attribute, int own) {
  assert(own < 2);
  *value = attribute == 75 ? mock.capability / 10 : attribute == 76 ? mock.capability % 10 : 65536;
  return 0;
}
int cuDevicePrimaryCtxRetain(intptr_t *context, int own) {
  MAY_FAIL;
  *context = own + 1;
  mock.live++;
  return 0;
}
int cuDevicePrimaryCtxRelease_v2(int own) {
  mock.live--;
  return own >= 2;
}
int cuCtxGetCurrent(intptr_t *context) {
  *context = contexts[depth];
  return 0;
}
int cuCtxPushCurrent_v2(intptr_t context) {
  contexts[++depth] = context;
  return 0;
}
int cuCtxPopCurrent_v2(intptr_t *context) {
  *context = contexts[depth--];
  return 0;
}
int cuLibraryLoadData(Module **library, const char *image, int *a, void **b, unsigned count, int *c, void **d,
                      unsigned more) {
  assert(!a && !b && !count && !c && !d && !more);
  return cuModuleLoadData(library, image);
}
int cuLibraryGetModule(Module **module, Module *library) {
  *module = library;
  return 0;
}
int cuLibraryUnload(Module *library) { return cuModuleUnload(library); }
int cuFuncSetAttribute(Function *function, int attribute, int value) {
  return !function || attribute != 8 || value < 0;
}
int cuOccupancyMaxActiveClusters(int *count, Function *function, const void *launch) {
  *count = mock.active_clusters;
  return !function || !launch;
}
int cuGetErrorName(int status, const char **name) {
  *name = status == OUT_OF_MEMORY ? "OUT_OF_MEMORY" : "MOCK";
  return 0;
}
int cuGetErrorString(int status, const char **text) {
  *text = "the mock's reason";
  return !status;
}

int hipGetDevice(int *own) {
  *own = hip_device;
  return 0;
}
int hipSetDevice(int own) {
  hip_device = own;
  return 0;
}
int hipGetDeviceProperties(char *properties, int own) {
  strcpy((char *)memset(properties, 1, 792) + 396, mock.chip);
  return own >= 2;
}
int hipGetLastError(void) { return 0; }
const char *hipGetErrorName(int status) { return status == OUT_OF_MEMORY ? "OUT_OF_MEMORY" : "MOCK"; }
const char *hipGetErrorString(int status) { return status ? "the mock's reason" : ""; }
