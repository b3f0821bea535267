/* What CUDA and ROCm share. Their drivers are opened at run time, so neither vendor's headers are needed. */
#ifndef OPGEN_STREAMS_H
#define OPGEN_STREAMS_H

#include "runtime.h"

#pragma GCC visibility push(hidden)

/* Our name for each function, CUDA's, HIP's, and the parameters, which are the same in both. */
#define DRIVER_FUNCTIONS(F)                                                                                        \
  F(device_count, cuDeviceGetCount, hipGetDeviceCount, (int *))                                                    \
  F(wait_for_all, cuCtxSynchronize, hipDeviceSynchronize, (void))                                                  \
  F(allocate, cuMemAlloc_v2, hipMalloc, (Memory *, size_t))                                                        \
  F(release, cuMemFree_v2, hipFree, (Memory))                                                                      \
  F(allocate_host, cuMemHostAlloc, hipHostMalloc, (void **, size_t, unsigned))                                     \
  F(release_host, cuMemFreeHost, hipHostFree, (void *))                                                            \
  F(map_host, cuMemHostGetDevicePointer_v2, hipHostGetDevicePointer, (Memory *, void *, unsigned))                 \
  F(upload, cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, (Memory, const void *, size_t, void *))                      \
  F(download, cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, (void *, Memory, size_t, void *))                          \
  F(copy, cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, (Memory, Memory, size_t, void *))                              \
  F(fill, cuMemsetD8Async, hipMemsetD8Async, (Memory, unsigned char, size_t, void *))                              \
  F(load_module, cuModuleLoadData, hipModuleLoadData, (void **, const void *))                                     \
  F(unload_module, cuModuleUnload, hipModuleUnload, (void *))                                                      \
  F(find_function, cuModuleGetFunction, hipModuleGetFunction, (void **, void *, const char *))                     \
  F(launch, cuLaunchKernel, hipModuleLaunchKernel,                                                                 \
    (void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **))      \
  F(create_stream, cuStreamCreate, hipStreamCreateWithFlags, (void **, unsigned))                                  \
  F(destroy_stream, cuStreamDestroy_v2, hipStreamDestroy, (void *))                                                \
  F(wait, cuStreamSynchronize, hipStreamSynchronize, (void *))                                                     \
  F(is_capturing, cuStreamIsCapturing, hipStreamIsCapturing, (void *, int *))                                      \
  F(identify_capture, cuStreamGetCaptureInfo, hipStreamGetCaptureInfo, (void *, int *, uint64_t *))                \
  F(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, hipThreadExchangeStreamCaptureMode, (int *))         \
  F(begin_capture, cuStreamBeginCapture_v2, hipStreamBeginCapture, (void *, int))                                  \
  F(end_capture, cuStreamEndCapture, hipStreamEndCapture, (void *, void **))                                       \
  F(instantiate, cuGraphInstantiateWithFlags, hipGraphInstantiateWithFlags, (void **, void *, unsigned long long)) \
  F(launch_graph, cuGraphLaunch, hipGraphLaunch, (void *, void *))                                                 \
  F(destroy_graph, cuGraphDestroy, hipGraphDestroy, (void *))                                                      \
  F(destroy_executable, cuGraphExecDestroy, hipGraphExecDestroy, (void *))

enum { DRIVER_OUT_OF_MEMORY = 2, DRIVER_NOT_FOUND = 500, CAPTURE_MODE_RELAXED = 2 };

/* A function that the driver lacks fails when it is called. */
#define DRIVER(owner, name, arguments) ((owner)->name ? (owner)->name arguments : DRIVER_NOT_FOUND)

typedef struct Gpu Gpu;
typedef struct Lane Lane;
typedef struct Held Held;
/* HIP may read the image for as long as the module is loaded. */
typedef struct {
  char *image;
  void *module, *library;
} Module;

/* All but `open` return the driver's own status. */
typedef struct {
  size_t bytes; /* Of its record, which starts with a Gpu. */
  /* Finds the driver's functions, and then the device's target. */
  int (*open)(Handle *, Gpu *, unsigned *devices);
  void (*close)(Gpu *); /* May be null. */
  /* Makes the device the thread's, unless it is. `leave` follows if `earlier` has been set. */
  int (*enter)(Gpu *, int *earlier);
  void (*leave)(Gpu *, int earlier);
  int (*load)(Gpu *, const char *image, Module *);
  void (*unload)(Gpu *, Module *);
  int (*prepare)(Gpu *, void *function, const Kernel *); /* May be null. */
  void (*describe)(Gpu *, int status, const char **name, const char **text);
} Vendor;

struct Gpu {
#define DECLARE(name, cuda, hip, parameters) int(*name) parameters;
  DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
  /* Lets a kernel start before the last one is complete. Null if the driver's graphs cannot hold such a launch. */
  int (*launch_early)(Gpu *, void *function, const Kernel *, unsigned groups, void *stream, void **values);
  const Vendor *vendor;
  int number;
  bool is_open;     /* Whether `enter` may be called. */
  Module *modules;  /* For each image. */
  void **functions; /* For each kernel. */
  void *own_stream, *status;
  Lane *lanes;
  Held *held;
};

void *og_open_library(const char *const *names);
void og_find_symbol(void *library, const char *name, void *function);
int og_check_driver(Handle *, int status, const char *action);

int og_stream_open(Handle *, const Vendor *, unsigned number, unsigned *devices);
void og_stream_close(Handle *);
int og_stream_allocate(Handle *, uint64_t bytes, Memory *);
void og_stream_release(Handle *, Memory);
int og_stream_upload(Handle *, void *stream, Memory, uint64_t offset, const void *data, uint64_t bytes);
int og_stream_download(Handle *, void *stream, Memory, void *data, uint64_t bytes);
int og_stream_wait(Handle *, void *stream);
int og_stream_wait_for_all(Handle *);
bool og_stream_is_capturing(Handle *, void *stream);
int og_stream_play(Handle *, Plan *, void *stream);
void og_stream_forget(Handle *, void *recording);
void og_free_lanes(Gpu *);

/* While it lasts the device is the thread's, and nothing that the thread does spoils the capture of a graph. */
typedef struct {
  int earlier, mode;
  bool is_relaxed;
} Visit;
int og_begin_visit(Gpu *, Visit *);
void og_end_visit(Gpu *, Visit *);

#define STREAM_LAUNCHER(name, opener)      \
  {.kind = name,                           \
   .is_queued = true,                      \
   .open = opener,                         \
   .close = og_stream_close,               \
   .allocate = og_stream_allocate,         \
   .release = og_stream_release,           \
   .upload = og_stream_upload,             \
   .download = og_stream_download,         \
   .play = og_stream_play,                 \
   .forget = og_stream_forget,             \
   .wait = og_stream_wait,                 \
   .wait_for_all = og_stream_wait_for_all, \
   .is_capturing = og_stream_is_capturing}

#pragma GCC visibility pop
#endif
