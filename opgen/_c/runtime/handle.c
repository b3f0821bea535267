/* Opening a bundle on a device, and all else that is not a call. */
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void close_device(Handle *h) {
  if (!h->device) return;
  og_release_blocks(h, true);
  og_release_blocks(h, false);
  h->launcher->close(h);
  h->device = NULL;
}

static int open_device(Handle *h, const Launcher *launcher, unsigned number, unsigned *devices) {
  h->launcher = launcher;
  h->target = NULL;
  h->lacks = 0;
  h->is_software = false;
  snprintf(h->name, sizeof h->name, launcher->shares_memory && !number ? "%s" : "%s:%u", launcher->kind, number);
  int error = launcher->open(h, number, devices);
  if (!error) error = og_make_blocks(h, false);
  if (!error) error = og_make_blocks(h, true);
  if (!error) return 0;
  close_device(h);
  return og_blame(h, error, "%s is not available", h->name);
}

/* A GPU in software is slower than the processor that runs it, so it comes last. */
static int open_best(Handle *h, bool may_be_cpu) {
  char reasons[MESSAGE_BYTES] = "";
  const Launcher *software = NULL;
  unsigned software_number = 0;
  int error = OPGEN_DEVICE_ERROR;
  for (const Launcher *const *it = og_bundle.launchers; *it; it++) {
    for (unsigned number = 0, devices = 1; number < devices && (may_be_cpu || !(*it)->shares_memory); number++) {
      int own = open_device(h, *it, number, &devices);
      if (!own && (!h->is_software || (!it[1] && number + 1 == devices))) return 0;
      if (own) og_fail(h, 0, "%s; %s", reasons, h->message), strcpy(reasons, h->message);
      else software = *it, software_number = number;
      if (own == OPGEN_OUT_OF_MEMORY) error = own;
      close_device(h);
    }
  }
  if (software) return open_device(h, software, software_number, &(unsigned){0});
  return *reasons ? og_fail(h, error, "no device works%s", reasons) : og_no_target(h, "a GPU was asked for");
}

static int open_named(Handle *h, const char *name) {
  if (!name || !strcmp(name, "auto") || !strcmp(name, "gpu")) return open_best(h, !name || strcmp(name, "gpu"));
  static const char *const kinds[] = {"cpu", "cuda", "rocm", "vulkan"};
  size_t length = strcspn(name, ":");
  const char *number = name[length] ? name + length + 1 : "0";
  bool is_number = *number && strlen(number) <= 4 && !number[strspn(number, "0123456789")];
  for (size_t i = 0; is_number && i < LENGTH(kinds); i++) {
    if (strlen(kinds[i]) != length || strncmp(name, kinds[i], length)) continue;
    for (const Launcher *const *it = og_bundle.launchers; *it; it++)
      if (!strcmp((*it)->kind, kinds[i])) return open_device(h, *it, (unsigned)atoi(number), &(unsigned){0});
    og_fail(h, 0, "%s was asked for", name);
    return og_no_target(h, h->message);
  }
  const char *text =
      "unknown device \"%.64s\"; write auto, gpu, cpu, or cuda, rocm or vulkan and maybe a number, as in cuda:1";
  return og_fail(h, OPGEN_INVALID_ARGUMENT, text, name);
}

static int start(Handle *h, const char *device, const char *weights) {
  h->memories = calloc(FIRST_ARGUMENT + og_bundle.most_arguments, sizeof *h->memories);
  h->plans = calloc(og_bundle.count.programs * KEPT_PLANS, sizeof *h->plans);
  h->known = calloc(og_bundle.count.expressions, sizeof *h->known);
  h->shared = calloc(og_bundle.count.operations + 1, sizeof *h->shared);
  h->arrays = calloc(og_bundle.most_arrays, sizeof *h->arrays);
  if (!h->memories || !h->plans || !h->known || !h->shared || !h->arrays) return og_no_memory(h);
  TRY(og_map_weights(h, weights));
  return open_named(h, device);
}

int og_open(Handle **opened, const char *device, const char *weights) {
  if (!opened) return og_fail(NULL, OPGEN_INVALID_ARGUMENT, "the place for the handle is a null pointer");
  Handle *h = *opened = calloc(1, sizeof *h);
  if (!h) return og_no_memory(NULL);
  pthread_mutex_init(&h->lock, NULL);
  int error = start(h, device, weights);
  og_fail(NULL, error, "%s", error ? h->message : "");
  *h->message = 0;
  if (error) og_close(h), *opened = NULL;
  return error;
}

void og_close(Handle *h) {
  if (!h) return;
  if (h->device && h->launcher->is_queued) h->launcher->wait_for_all(h);
  og_free_plans(h);
  close_device(h);
  if (h->file) munmap((void *)(uintptr_t)h->file, og_bundle.file_bytes);
  pthread_mutex_destroy(&h->lock);
  void *owned[] = {h->memories, h->known, h->shared, h->arrays, h};
  for (size_t i = 0; i < LENGTH(owned); i++) free(owned[i]);
}

/* Returns the value of the expression, which has the handle to itself. */
#define RETURN_LOCKED(h, expression) \
  if (!(h)) return og_no_handle();   \
  pthread_mutex_lock(&(h)->lock);    \
  int error = (expression);          \
  pthread_mutex_unlock(&(h)->lock);  \
  return error

static int earlier_fault(Handle *h) {
  int error = og_take_fault(h);
  return error ? og_blame(h, error, "an earlier call failed") : 0;
}

static int reset(Handle *h) {
  if (h->launcher->is_queued) TRY(h->launcher->wait_for_all(h));
  TRY(og_restore_state(h));
  return earlier_fault(h);
}

int og_reset(Handle *h) { RETURN_LOCKED(h, reset(h)); }

static int set_threads(Handle *h, int threads) {
  if (threads < 1 || threads > MAX_THREADS)
    return og_fail(h, OPGEN_INVALID_ARGUMENT, "the threads must be from 1 to %d, not %d", MAX_THREADS, threads);
  h->threads = (unsigned)threads;
  return 0;
}

int og_set_threads(Handle *h, int threads) { RETURN_LOCKED(h, set_threads(h, threads)); }

static int synchronize(Handle *h, void *stream) {
  if (h->launcher->is_queued) TRY(h->launcher->wait(h, stream));
  return earlier_fault(h);
}

int og_synchronize(Handle *h, void *stream) { RETURN_LOCKED(h, synchronize(h, stream)); }

static int array_allocate(Handle *h, size_t bytes, void **array) {
  if (!array) return og_fail(h, OPGEN_INVALID_ARGUMENT, "the place for the array is a null pointer");
  Memory memory = 0;
  int error = 0;
  if (h->launcher->is_queued) error = h->launcher->allocate(h, bytes, &memory);
  else if (bytes < SIZE_MAX / 2) memory = (Memory)aligned_alloc(ALIGNMENT, aligned(bytes + !bytes));
  *array = (void *)memory;
  return error || memory ? error : og_no_memory(h);
}

int og_array_allocate(Handle *h, size_t bytes, void **array) { RETURN_LOCKED(h, array_allocate(h, bytes, array)); }

void og_array_free(Handle *h, void *array) {
  if (h && array && h->launcher->is_queued) h->launcher->release(h, (Memory)array);
  else if (h) free(array);
}

static int array_copy(Handle *h, void *stream, void *target, const void *source, size_t bytes, bool is_upload) {
  if (bytes && (!target || !source)) return og_fail(h, OPGEN_INVALID_ARGUMENT, "a copy is given a null pointer");
  if (bytes && !h->launcher->is_queued) memmove(target, source, bytes);
  else if (bytes && is_upload) TRY(h->launcher->upload(h, stream, (Memory)target, 0, source, bytes));
  else if (bytes) TRY(h->launcher->download(h, stream, (Memory)source, target, bytes));
  return is_upload ? 0 : bytes ? earlier_fault(h) : synchronize(h, stream);
}

int og_array_upload(Handle *h, void *stream, void *array, const void *data, size_t bytes) {
  RETURN_LOCKED(h, array_copy(h, stream, array, data, bytes, true));
}

int og_array_download(Handle *h, void *stream, void *data, const void *array, size_t bytes) {
  RETURN_LOCKED(h, array_copy(h, stream, data, array, bytes, false));
}
