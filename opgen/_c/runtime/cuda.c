/* NVIDIA's driver. Kernels run in the device's primary context, which CUDA's runtime uses too. */
#include "streams.h"

#include <stdlib.h>
#include <string.h>

#define CUDA_FUNCTIONS(F)                                                                           \
  F(cuInit, (unsigned))                                                                             \
  F(cuDriverGetVersion, (int *))                                                                    \
  F(cuDeviceGet, (int *, int))                                                                      \
  F(cuDeviceGetAttribute, (int *, int, int))                                                        \
  F(cuDevicePrimaryCtxRetain, (void **, int))                                                       \
  F(cuDevicePrimaryCtxRelease_v2, (int))                                                            \
  F(cuCtxGetCurrent, (void **))                                                                     \
  F(cuCtxPushCurrent_v2, (void *))                                                                  \
  F(cuCtxPopCurrent_v2, (void **))                                                                  \
  F(cuLibraryLoadData, (void **, const void *, int *, void **, unsigned, int *, void **, unsigned)) \
  F(cuLibraryGetModule, (void **, void *))                                                          \
  F(cuLibraryUnload, (void *))                                                                      \
  F(cuFuncSetAttribute, (void *, int, int))                                                         \
  F(cuLaunchKernelEx, (const LaunchConfig *, void *, void **, void **))                             \
  F(cuOccupancyMaxActiveClusters, (int *, void *, const LaunchConfig *))                            \
  F(cuGetErrorName, (int, const char **))                                                           \
  F(cuGetErrorString, (int, const char **))

enum { MAX_DYNAMIC_SHARED_BYTES = 8, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, MOST_SHARED_BYTES_OF_A_BLOCK = 97 };
/* No later chip runs Hopper's `wgmma`. Kernels for chips after the oldest may hold PTX that CUDA reads from 12.1 on. */
enum { OLDEST = 80, HOPPER = 90, NEWER_PTX_VERSION = 12010 };
enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6, PROGRAMMATIC_GRAPHS_VERSION = 12030 };

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream, *attributes;
  unsigned count;
} LaunchConfig;
typedef struct {
  Gpu gpu;
#define DECLARE(name, parameters) int(*name) parameters;
  CUDA_FUNCTIONS(DECLARE)
  int device;
  void *context;
} Cuda;

static int enter(Gpu *gpu, int *earlier) {
  Cuda *cuda = (Cuda *)gpu;
  void *current = NULL;
  if (!DRIVER(cuda, cuCtxGetCurrent, (&current)) && current == cuda->context) return 0;
  TRY(DRIVER(cuda, cuCtxPushCurrent_v2, (cuda->context)));
  *earlier = 0;
  return 0;
}

static void leave(Gpu *gpu, int earlier) {
  (void)earlier;
  (void)DRIVER((Cuda *)gpu, cuCtxPopCurrent_v2, (&(void *){NULL}));
}

/* Libraries, which came with CUDA 12, are translated side by side, and modules one at a time. */
static int load(Gpu *gpu, const char *image, Module *made) {
  Cuda *cuda = (Cuda *)gpu;
  if (!cuda->cuLibraryLoadData) return DRIVER(gpu, load_module, (&made->module, image));
  TRY(cuda->cuLibraryLoadData(&made->library, image, NULL, NULL, 0, NULL, NULL, 0));
  return DRIVER(cuda, cuLibraryGetModule, (&made->module, made->library));
}

static void unload(Gpu *gpu, Module *it) {
  if (it->library) (void)DRIVER((Cuda *)gpu, cuLibraryUnload, (it->library));
  else if (it->module) (void)DRIVER(gpu, unload_module, (it->module));
}

static int prepare(Gpu *gpu, void *function, const Kernel *kernel) {
  return DRIVER((Cuda *)gpu, cuFuncSetAttribute, (function, MAX_DYNAMIC_SHARED_BYTES, (int)kernel->shared_bytes));
}

static int launch_early(Gpu *gpu, void *function, const Kernel *kernel, unsigned groups, void *stream, void **values) {
  _Alignas(8) int attribute[18] = {PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1}; /* Its value starts at the ninth byte. */
  LaunchConfig launch = {{groups, 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes, stream, attribute, 1};
  return ((Cuda *)gpu)->cuLaunchKernelEx(&launch, function, values, NULL);
}

static void describe(Gpu *gpu, int status, const char **name, const char **text) {
  (void)DRIVER((Cuda *)gpu, cuGetErrorName, (status, name));
  (void)DRIVER((Cuda *)gpu, cuGetErrorString, (status, text));
}

/* Whether the largest cluster runs even if each workgroup needs a whole multiprocessor. On a part of a GPU it may not.
 */
static bool fits_clusters(Cuda *cuda) {
  static const char probe[] =
      ".version 7.8\n.target sm_90\n.address_size 64\n.entry probe() .reqnctapercluster 8 {ret;}\n";
  Gpu *gpu = &cuda->gpu;
  Module module = {NULL, NULL, NULL};
  Visit visit;
  void *function;
  int bytes, count = 0;
  if (!og_begin_visit(gpu, &visit) && !cuda->cuDeviceGetAttribute(&bytes, MOST_SHARED_BYTES_OF_A_BLOCK, cuda->device) &&
      !load(gpu, probe, &module) && !DRIVER(gpu, find_function, (&function, module.module, "probe")) &&
      !prepare(gpu, function, &(Kernel){.shared_bytes = (uint32_t)bytes})) {
    LaunchConfig launch = {.grid = {8, 1, 1}, .block = {1024, 1, 1}, .shared_bytes = (unsigned)bytes};
    if (DRIVER(cuda, cuOccupancyMaxActiveClusters, (&count, function, &launch))) count = 0;
  }
  unload(gpu, &module);
  og_end_visit(gpu, &visit);
  return count > 0;
}

static int capability_of(const Target *target) { return atoi(target->chip + strlen("sm_")); }

/* The driver translates PTX that was made for an older chip. */
static void choose_target(Handle *h, int capability, int version) {
  for (const Target *it = og_bundle.targets; it < og_bundle.targets + og_bundle.count.targets; it++) {
    if (strcmp(it->kind, "cuda") || capability_of(it) > capability) continue;
    if (!h->target || capability_of(it) > capability_of(h->target)) h->target = it;
    if (version < NEWER_PTX_VERSION && capability_of(it) == OLDEST) {
      h->target = it;
      return;
    }
  }
}

static int open_driver(Handle *h, Gpu *gpu, unsigned *devices) {
  Cuda *cuda = (Cuda *)gpu;
  void *library = og_open_library((const char *[]){"libcuda.so.1", NULL});
  if (!library)
    return og_fail(h, OPGEN_DEVICE_ERROR, "the driver libcuda.so.1 is not installed, or not on the library path");
#define FIND_SHARED(name, symbol, hip, parameters) og_find_symbol(library, #symbol, &gpu->name);
#define FIND_OWN(name, parameters) og_find_symbol(library, #name, &cuda->name);
  DRIVER_FUNCTIONS(FIND_SHARED)
  CUDA_FUNCTIONS(FIND_OWN)

  int count = 0, major = 0, minor = 0, version = 0;
  int status = cuda->cuInit ? cuda->cuInit(0) : 0;
  if (!status) status = DRIVER(gpu, device_count, (&count));
  TRY(og_check_driver(h, status, "starting the driver"));
  *devices = (unsigned)count;
  if (gpu->number >= count) return og_no_device(h, *devices);
  status = DRIVER(cuda, cuDeviceGet, (&cuda->device, gpu->number));
  if (!status) status = DRIVER(cuda, cuDeviceGetAttribute, (&major, CAPABILITY_MAJOR, cuda->device));
  if (!status) status = DRIVER(cuda, cuDeviceGetAttribute, (&minor, CAPABILITY_MINOR, cuda->device));
  if (!status) status = DRIVER(cuda, cuDriverGetVersion, (&version));
  TRY(og_check_driver(h, status, "asking about the device"));
  choose_target(h, 10 * major + minor, version);
  if (!h->target) {
    og_fail(h, 0, "the device is an sm_%d%d", major, minor);
    return og_no_target(h, h->message);
  }
  TRY(og_check_driver(h, DRIVER(cuda, cuDevicePrimaryCtxRetain, (&cuda->context, cuda->device)), "opening the device"));
  gpu->is_open = true;
  if (version >= PROGRAMMATIC_GRAPHS_VERSION && cuda->cuLaunchKernelEx) gpu->launch_early = launch_early;
  if (capability_of(h->target) == HOPPER && 10 * major + minor != HOPPER) h->lacks |= USES_MATRICES;
  if (capability_of(h->target) < HOPPER || !fits_clusters(cuda)) h->lacks |= USES_CLUSTERS;
  return 0;
}

static void close_driver(Gpu *gpu) { (void)DRIVER((Cuda *)gpu, cuDevicePrimaryCtxRelease_v2, (((Cuda *)gpu)->device)); }

static int cuda_open(Handle *h, unsigned number, unsigned *devices) {
  static const Vendor vendor = {sizeof(Cuda), open_driver, close_driver, enter, leave, load, unload, prepare, describe};
  return og_stream_open(h, &vendor, number, devices);
}

const Launcher og_cuda = STREAM_LAUNCHER("cuda", cuda_open);
