/* What the timed programs share. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "ops.h"

#define CHECK(call) ((call) ? (fprintf(stderr, "%s\n", ops_error(m)), exit(1)) : (void)0)

static ops_t *m;

static inline double seconds(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static inline void *array_of(const void *data, size_t bytes) {
  void *array;
  CHECK(ops_array_allocate(m, bytes, &array));
  if (data) CHECK(ops_array_upload(m, NULL, array, data, bytes));
  return array;
}
