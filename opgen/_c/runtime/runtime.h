/* What the player and the launchers share. `opgen emit-c` puts the bundle's prefix before each name with og_. */
#ifndef OPGEN_RUNTIME_H
#define OPGEN_RUNTIME_H

#if !defined(__linux__) || !defined(__SIZEOF_INT128__)
#error "opgen's launchers need 64-bit Linux, and gcc or clang"
#endif
#ifdef __FAST_MATH__
#error "compile opgen's launchers without -ffast-math, which would let NaN pass for a result"
#endif
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "status.h"
#include "tables.h"

#pragma GCC visibility push(hidden)

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define TRY(call)                          \
  do {                                     \
    int tried_status = (call);             \
    if (tried_status) return tried_status; \
  } while (0)

enum { ALIGNMENT = 256, MAX_BINDINGS = 64, MAX_CONSTANTS = 64, MAX_THREADS = 1024, STATUS_BYTES = 64 };

static inline uint64_t aligned(uint64_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
static inline uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* ---- A call at given extents, as plain numbers. ---- */

/* An address; on Vulkan, that of the launcher's own record. A handle numbers its memories: these three, the blocks,
 * and the caller's arrays. */
typedef uintptr_t Memory;
enum { ARENA, TABLES, STATUS, FIRST_BLOCK };
#define FIRST_ARGUMENT (FIRST_BLOCK + og_bundle.count.blocks)

typedef struct {
  uint32_t memory;
  uint64_t offset, bytes;
} Place;
/* Its first constant is the number of its first workgroup. Without a kernel it copies its first place to its second. */
typedef struct {
  uint32_t kernel, groups;
  Span places, constants;
} Launch;

#define LIST(type)          \
  struct {                  \
    type *items;            \
    size_t count, capacity; \
  }
typedef struct {
  uint64_t serial, last_use; /* No two plans of a handle have the same serial, and an empty slot has 0. */
  const Program *program;
  const Variant *variant;
  bool is_staged, is_parallel, checks;
  uint64_t arena_bytes;
  LIST(int64_t) extents;
  LIST(uint64_t) bytes; /* Of each of the caller's arrays. */
  LIST(Launch) launches;
  LIST(Place) places;
  LIST(uint32_t) constants, tables;
  void *recording; /* The launcher's. It stays with the slot, for the next plan to reuse. */
} Plan;

/* ---- A bundle that is open on a device. ---- */

__extension__ typedef __int128 Whole;
typedef struct {
  Whole whole;
  double real;
  bool is_real;
} Value;
typedef struct {
  Value value;
  uint64_t stamp;
} Known;
/* What steps with one operation share. */
typedef struct {
  uint64_t stamp;
  const Alternative *chosen;
  Span constants;
  uint64_t table;
} Shared;

enum { KEPT_PLANS = 16, MESSAGE_BYTES = 1024 };
typedef struct {
  pthread_mutex_t lock;
  const Launcher *launcher;
  void *device;
  const Target *target;
  uint32_t lacks;   /* The flags of kernels that the device cannot run. */
  bool is_software; /* It is a GPU that the processor plays. */
  unsigned threads;
  volatile uint32_t *status; /* A kernel that finds fault n sets word n. */
  const char *file;
  Memory *memories;
  Plan *plans;
  uint64_t clock;

  /* The planner's. What has another stamp is out of date. */
  uint64_t stamp;
  const int64_t *extents;
  bool overflowed;
  Known *known;
  Shared *shared;
  Place *arrays;
  /* The verifier has it take this variant, and kernels that have not been tried, wherever they are right. */
  const Variant *forced;
  bool *tried;

  char name[24], message[MESSAGE_BYTES];
} Handle;

/* For a copy that need not wait for any of the caller's streams. */
#define OWN_STREAM ((void *)UINTPTR_MAX)

struct Launcher {
  const char *kind;
  bool is_queued;     /* Calls take device pointers and a stream, and return at once. */
  bool shares_memory; /* Its memory is the host's. */
  /* Sets `device`, `target`, `lacks` and `status`. Gives `devices` the number of this kind, if it learns that. */
  int (*open)(Handle *, unsigned number, unsigned *devices);
  void (*close)(Handle *); /* Also after a failed `open`, if that set `device`. */
  int (*allocate)(Handle *, uint64_t bytes, Memory *);
  void (*release)(Handle *, Memory);
  /* Without `data`, it writes zeros. Both copies have ended when they return. */
  int (*upload)(Handle *, void *stream, Memory, uint64_t offset, const void *data, uint64_t bytes);
  int (*download)(Handle *, void *stream, Memory, void *data, uint64_t bytes);
  int (*play)(Handle *, Plan *, void *stream);
  void (*forget)(Handle *, void *recording);
  /* Only if it is queued. */
  int (*wait)(Handle *, void *stream);
  int (*wait_for_all)(Handle *);
  bool (*is_capturing)(Handle *, void *stream);
};
extern const Launcher og_cpu, og_cuda, og_rocm, og_vulkan;

/* messages.c */
int og_fail(Handle *, int error, const char *format, ...) __attribute__((format(printf, 3, 4)));
int og_blame(Handle *, int error, const char *format, ...) __attribute__((format(printf, 3, 4)));
int og_blame_call(Handle *, int error, const Program *, const int64_t *extents);
int og_no_memory(Handle *);
int og_no_target(Handle *, const char *device);
int og_no_device(Handle *, unsigned devices);
int og_no_handle(void);
const char *og_error(const Handle *);

/* numbers.c */
void og_set_extents(Handle *, const int64_t *extents);
Whole og_whole(Handle *, Number);
double og_decode(Format, uint64_t bits);

/* planner.c */
int og_choose_variant(Handle *, const Program *, const int64_t *extents, const Variant **);
int og_plan(Handle *, const Program *, const int64_t *extents, bool is_staged, Plan **);
void og_forget_plans(Handle *);
void og_free_plans(Handle *);

/* player.c */
int og_play(Handle *, const Program *, void *stream, const int64_t *extents, const void *const *arrays);
int og_take_fault(Handle *);
int og_call(Handle *, uint32_t program, void *stream, const int64_t *extents, const void *const *arrays);
int og_shapes(Handle *, uint32_t program, const int64_t *extents, int64_t *const *shapes);

/* weights.c */
uint32_t og_crc(const char *data, uint64_t bytes);
int og_map_weights(Handle *, const char *path);
int og_make_blocks(Handle *, bool is_state);
void og_release_blocks(Handle *, bool is_state);
int og_restore_state(Handle *);

/* images.c */
char *og_unpack(const Image *);

/* handle.c */
int og_open(Handle **, const char *device, const char *weights);
void og_close(Handle *);
int og_reset(Handle *);
int og_set_threads(Handle *, int threads);
int og_synchronize(Handle *, void *stream);
int og_array_allocate(Handle *, size_t bytes, void **array);
void og_array_free(Handle *, void *array);
int og_array_upload(Handle *, void *stream, void *array, const void *data, size_t bytes);
int og_array_download(Handle *, void *stream, void *data, const void *array, size_t bytes);

/* verifier.c */
int og_verify(Handle *);

/* threads.c */
typedef struct Pool Pool;
typedef void Work(void *job, uint32_t first, uint32_t end);
double og_seconds(void);
unsigned og_usable_cores(void);
Pool *og_pool_with(Pool *, unsigned threads);
void og_pool_run(Pool *, Work *, void *job, uint32_t count);
void og_pool_close(Pool *);

#pragma GCC visibility pop
#endif
