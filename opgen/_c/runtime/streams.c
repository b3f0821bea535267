/* A CUDA or ROCm device: its kernels and its memory. */
#include "streams.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { STREAM_NON_BLOCKING = 1, HOST_PORTABLE_AND_MAPPED = 3, MOST_LOADERS = 16 };

/* One that the process has loaded comes first, since streams and memory belong to that copy. None is ever closed. */
void *og_open_library(const char *const *names) {
  void *library = NULL;
  for (const char *const *it = names; *it && !library; it++) library = dlopen(*it, RTLD_NOW | RTLD_NOLOAD);
  for (const char *const *it = names; *it && !library; it++) library = dlopen(*it, RTLD_NOW);
  return library;
}

void og_find_symbol(void *library, const char *name, void *function) {
  void *address = dlsym(library, name);
  memcpy(function, &address, sizeof address);
}

int og_check_driver(Handle *h, int status, const char *action) {
  if (!status) return 0;
  Gpu *gpu = h->device;
  const char *name = NULL, *text = NULL;
  gpu->vendor->describe(gpu, status, &name, &text);
  int error = status == DRIVER_OUT_OF_MEMORY ? OPGEN_OUT_OF_MEMORY : OPGEN_DEVICE_ERROR;
  if (!name || !text) return og_fail(h, error, "%s failed with error %d", action, status);
  return og_fail(h, error, "%s failed: %s (%s)", action, text, name);
}

int og_begin_visit(Gpu *gpu, Visit *visit) {
  *visit = (Visit){-1, CAPTURE_MODE_RELAXED, false};
  TRY(gpu->vendor->enter(gpu, &visit->earlier));
  TRY(DRIVER(gpu, exchange_capture_mode, (&visit->mode)));
  visit->is_relaxed = true;
  return 0;
}

void og_end_visit(Gpu *gpu, Visit *visit) {
  if (visit->is_relaxed) gpu->exchange_capture_mode(&visit->mode);
  if (visit->earlier >= 0) gpu->vendor->leave(gpu, visit->earlier);
}

/* Sets `status` to the driver's, from an expression that is worked out during a visit. */
#define VISITING(gpu, expression)           \
  Visit visit;                              \
  int status = og_begin_visit(gpu, &visit); \
  if (!status) status = (expression);       \
  og_end_visit(gpu, &visit)

typedef struct {
  Handle *h;
  uint32_t *images, count;
  atomic_uint next;
  atomic_int status;
} Loading;

static int load_some(Gpu *gpu, Loading *loading) {
  for (unsigned i; !atomic_load(&loading->status) && (i = atomic_fetch_add(&loading->next, 1)) < loading->count;) {
    Module *module = &gpu->modules[loading->images[i]];
    module->image = og_unpack(&og_images[loading->images[i]]);
    TRY(module->image ? gpu->vendor->load(gpu, module->image, module) : DRIVER_OUT_OF_MEMORY);
  }
  return 0;
}

static void *loader(void *argument) {
  Loading *loading = argument;
  Gpu *gpu = loading->h->device;
  VISITING(gpu, load_some(gpu, loading));
  if (status) atomic_store(&loading->status, status);
  return NULL;
}

static const Kernel *usable_kernel(Handle *h, uint32_t i) {
  const Kernel *kernel = &og_bundle.kernels[og_bundle.lists[h->target->kernels.first + i]];
  return kernel->flags & h->lacks ? NULL : kernel;
}

/* Side by side, since CUDA's driver takes up to 400 ms to translate a module that is not in its cache. */
static int load_images(Handle *h) {
  Loading loading = {h, calloc(h->target->kernels.count + 1, sizeof(uint32_t)), 0, 0, 0};
  if (!loading.images) return DRIVER_OUT_OF_MEMORY;
  for (uint32_t i = 0; i < h->target->kernels.count; i++) {
    const Kernel *kernel = usable_kernel(h, i);
    uint32_t at = 0;
    while (kernel && at < loading.count && loading.images[at] != kernel->image) at++;
    if (kernel && at == loading.count) loading.images[loading.count++] = kernel->image;
  }
  pthread_t threads[MOST_LOADERS];
  uint64_t started = 0, wanted = smaller(smaller(og_usable_cores(), MOST_LOADERS), loading.count);
  while (started + 1 < wanted && !pthread_create(&threads[started], NULL, loader, &loading)) started++;
  loader(&loading);
  while (started) pthread_join(threads[--started], NULL);
  free(loading.images);
  return atomic_load(&loading.status);
}

/* All of them now, so that no call stalls. */
static int load_kernels(Handle *h, Gpu *gpu) {
  TRY(load_images(h));
  for (uint32_t i = 0; i < h->target->kernels.count; i++) {
    const Kernel *kernel = usable_kernel(h, i);
    if (!kernel) continue;
    void **function = &gpu->functions[kernel - og_bundle.kernels];
    TRY(DRIVER(gpu, find_function, (function, gpu->modules[kernel->image].module, kernel->name)));
    if (gpu->vendor->prepare) TRY(gpu->vendor->prepare(gpu, *function, kernel));
  }
  return 0;
}

/* The status lies in the host's memory, so that a call can look at it without waiting. */
static int start(Handle *h, Gpu *gpu) {
  TRY(DRIVER(gpu, create_stream, (&gpu->own_stream, STREAM_NON_BLOCKING)));
  TRY(DRIVER(gpu, allocate_host, (&gpu->status, STATUS_BYTES, HOST_PORTABLE_AND_MAPPED)));
  h->status = memset(gpu->status, 0, STATUS_BYTES);
  h->memories[STATUS] = (Memory)gpu->status; /* Where addresses are unified, it is the same on both sides. */
  if (gpu->map_host) TRY(gpu->map_host(&h->memories[STATUS], gpu->status, 0));
  return load_kernels(h, gpu);
}

int og_stream_open(Handle *h, const Vendor *vendor, unsigned number, unsigned *devices) {
  Gpu *gpu = h->device = calloc(1, vendor->bytes);
  if (!gpu) return og_no_memory(h);
  gpu->vendor = vendor;
  gpu->number = (int)number;
  gpu->modules = calloc(og_bundle.count.images + 1, sizeof *gpu->modules);
  gpu->functions = calloc(og_bundle.count.kernels + 1, sizeof *gpu->functions);
  if (!gpu->modules || !gpu->functions) return og_no_memory(h);
  TRY(vendor->open(h, gpu, devices));
  VISITING(gpu, start(h, gpu));
  return og_check_driver(h, status, "loading the kernels");
}

static int stop(Gpu *gpu) {
  og_free_lanes(gpu);
  for (uint32_t i = 0; i < og_bundle.count.images; i++) {
    gpu->vendor->unload(gpu, &gpu->modules[i]);
    free(gpu->modules[i].image);
  }
  if (gpu->status && gpu->release_host) gpu->release_host(gpu->status);
  return gpu->own_stream ? DRIVER(gpu, destroy_stream, (gpu->own_stream)) : 0;
}

void og_stream_close(Handle *h) {
  Gpu *gpu = h->device;
  if (gpu->is_open) {
    Visit visit;
    og_begin_visit(gpu, &visit); /* Even a device that has failed leaves something to free on the host. */
    stop(gpu);
    og_end_visit(gpu, &visit);
    if (gpu->vendor->close) gpu->vendor->close(gpu);
  }
  free(gpu->modules);
  free(gpu->functions);
  free(gpu);
}

int og_stream_allocate(Handle *h, uint64_t bytes, Memory *memory) {
  Gpu *gpu = h->device;
  VISITING(gpu, bytes > SIZE_MAX / 2 ? DRIVER_OUT_OF_MEMORY : DRIVER(gpu, allocate, (memory, aligned(bytes + !bytes))));
  if (!status) return 0;
  *memory = 0;
  return og_blame(h, og_check_driver(h, status, "allocating"), "%.0f bytes of the device's memory", (double)bytes);
}

void og_stream_release(Handle *h, Memory memory) {
  Gpu *gpu = h->device;
  VISITING(gpu, DRIVER(gpu, release, (memory)));
}

static int upload(Gpu *gpu, void *stream, Memory target, const void *data, uint64_t bytes) {
  if (bytes)
    TRY(data ? DRIVER(gpu, upload, (target, data, bytes, stream)) : DRIVER(gpu, fill, (target, 0, bytes, stream)));
  return DRIVER(gpu, wait, (stream));
}

static int download(Gpu *gpu, void *stream, Memory source, void *data, uint64_t bytes) {
  if (bytes) TRY(DRIVER(gpu, download, (data, source, bytes, stream)));
  return DRIVER(gpu, wait, (stream));
}

static int check_not_captured(Handle *h, void *stream) {
  if (!og_stream_is_capturing(h, stream)) return 0;
  return og_fail(h, OPGEN_INVALID_ARGUMENT,
                 "this has to wait for the stream, which the capture of a graph does not allow");
}

int og_stream_upload(Handle *h, void *stream, Memory memory, uint64_t offset, const void *data, uint64_t bytes) {
  Gpu *gpu = h->device;
  if (stream == OWN_STREAM) stream = gpu->own_stream;
  TRY(check_not_captured(h, stream));
  VISITING(gpu, upload(gpu, stream, memory + offset, data, bytes));
  return og_check_driver(h, status, "copying to the device");
}

int og_stream_download(Handle *h, void *stream, Memory memory, void *data, uint64_t bytes) {
  Gpu *gpu = h->device;
  TRY(check_not_captured(h, stream));
  VISITING(gpu, download(gpu, stream, memory, data, bytes));
  return og_check_driver(h, status, "copying from the device");
}

int og_stream_wait(Handle *h, void *stream) {
  Gpu *gpu = h->device;
  TRY(check_not_captured(h, stream));
  VISITING(gpu, DRIVER(gpu, wait, (stream)));
  return og_check_driver(h, status, "waiting for the stream");
}

int og_stream_wait_for_all(Handle *h) {
  Gpu *gpu = h->device;
  VISITING(gpu, DRIVER(gpu, wait_for_all, ()));
  return og_check_driver(h, status, "waiting for the device");
}

/* The default stream cannot be captured, and asking about it fails while another one is. */
bool og_stream_is_capturing(Handle *h, void *stream) {
  Gpu *gpu = h->device;
  int is_capturing = 0;
  if (!stream) return false;
  VISITING(gpu, DRIVER(gpu, is_capturing, (stream, &is_capturing)));
  return is_capturing;
}
