/* AMD's runtime. A code object is for one chip, and declares its own workgroup memory. */
#include "streams.h"

#include <string.h>

#define HIP_FUNCTIONS(F)                              \
  F(int, hipGetDevice, (int *))                       \
  F(int, hipSetDevice, (int))                         \
  F(int, hipGetDeviceProperties, (Properties *, int)) \
  F(int, hipGetLastError, (void))                     \
  F(const char *, hipGetErrorName, (int))             \
  F(const char *, hipGetErrorString, (int))

/* hipDeviceProp_t as it was before ROCm 6. Later versions keep that form under the function's plain name. */
typedef struct {
  _Alignas(8) char before[396];
  char chip[256], after[1024];
} Properties;
typedef struct {
  Gpu gpu;
#define DECLARE(result, name, parameters) result(*name) parameters;
  HIP_FUNCTIONS(DECLARE)
} Hip;

static int enter(Gpu *gpu, int *earlier) {
  Hip *hip = (Hip *)gpu;
  int current = 0;
  TRY(DRIVER(hip, hipGetDevice, (&current)));
  if (current == gpu->number) return 0;
  TRY(DRIVER(hip, hipSetDevice, (gpu->number)));
  *earlier = current;
  return 0;
}

static void leave(Gpu *gpu, int earlier) { ((Hip *)gpu)->hipSetDevice(earlier); }

static int load(Gpu *gpu, const char *image, Module *made) { return DRIVER(gpu, load_module, (&made->module, image)); }

static void unload(Gpu *gpu, Module *it) {
  if (it->module) (void)DRIVER(gpu, unload_module, (it->module));
}

/* It also clears the error, or the next library to look would take it for its own. */
static void describe(Gpu *gpu, int status, const char **name, const char **text) {
  Hip *hip = (Hip *)gpu;
  (void)DRIVER(hip, hipGetLastError, ());
  if (hip->hipGetErrorName) *name = hip->hipGetErrorName(status);
  if (hip->hipGetErrorString) *text = hip->hipGetErrorString(status);
}

static int open_driver(Handle *h, Gpu *gpu, unsigned *devices) {
  Hip *hip = (Hip *)gpu;
  void *library = og_open_library((const char *[]){"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", NULL});
  if (!library)
    return og_fail(h, OPGEN_DEVICE_ERROR, "the driver libamdhip64.so is not installed, or not on the library path");
#define FIND_SHARED(name, cuda, symbol, parameters) og_find_symbol(library, #symbol, &gpu->name);
#define FIND_OWN(result, name, parameters) og_find_symbol(library, #name, &hip->name);
  DRIVER_FUNCTIONS(FIND_SHARED)
  HIP_FUNCTIONS(FIND_OWN)

  int count = 0;
  TRY(og_check_driver(h, DRIVER(gpu, device_count, (&count)), "starting the driver"));
  *devices = (unsigned)count;
  if (gpu->number >= count) return og_no_device(h, *devices);
  Properties properties = {.chip = ""};
  TRY(og_check_driver(h, DRIVER(hip, hipGetDeviceProperties, (&properties, gpu->number)), "asking about the device"));
  properties.chip[sizeof properties.chip - 1] = 0;
  properties.chip[strcspn(properties.chip, ":")] = 0; /* Its features follow. */
  for (const Target *it = og_bundle.targets; it < og_bundle.targets + og_bundle.count.targets; it++)
    if (!strcmp(it->kind, "rocm") && !strcmp(it->chip, properties.chip)) h->target = it;
  if (!h->target) {
    og_fail(h, 0, "the device is a %s", properties.chip);
    return og_no_target(h, h->message);
  }
  gpu->is_open = true;
  return 0;
}

static int rocm_open(Handle *h, unsigned number, unsigned *devices) {
  static const Vendor vendor = {sizeof(Hip), open_driver, NULL, enter, leave, load, unload, NULL, describe};
  return og_stream_open(h, &vendor, number, devices);
}

const Launcher og_rocm = STREAM_LAUNCHER("rocm", rocm_open);
