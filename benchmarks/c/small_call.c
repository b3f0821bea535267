/* Prints the microseconds of a softmax's call, and of its kernel alone, which it takes from the launcher's records. */
#include "ops-cpu.c"
#ifdef WITH_STREAMS
#include "ops-streams.h"
#endif

#include "timing.h"

enum { ROUNDS = 200, CALLS = 500, LENGTH = 1024 };

static void bare_calls(Handle *h, Memory *bindings) {
  const Launch *it = h->plans->launches.items;
  const Kernel *kernel = &ops_og_bundle.kernels[it->kernel];
  uint32_t *constants = h->plans->constants.items;
#ifdef WITH_STREAMS
  Gpu *gpu = h->device;
  void *values[2 + MAX_CONSTANTS] = {bindings, bindings + 1};
  for (uint32_t i = 0; i < it->constants.count; i++) values[2 + i] = constants + i;
  for (int i = 0; i < CALLS; i++)
    CHECK(gpu->launch(gpu->functions[it->kernel], it->groups, 1, 1, kernel->threads, 1, 1, kernel->shared_bytes, NULL,
                      values, NULL));
#else
  Entry *entry = ((Cpu *)h->device)->mappings[kernel->image].library->exports.entries[0];
  Dispatch dispatch = {.count_x = 1, .constants = constants, .bindings = bindings};
  for (int i = 0; i < CALLS; i++) entry(&environment, &dispatch, &(Workgroup){0});
#endif
}

int main(int count, char **words) {
  CHECK(ops_open(&m, words[count - 1], NULL));
  Handle *h = (Handle *)m;
#ifdef WITH_STREAMS
  ((Gpu *)h->device)->vendor->enter(h->device, &(int){0}); /* As a program that uses the device itself has. */
#endif
  float *x = array_of((float[LENGTH]){1, 2, 3}, 4 * LENGTH), *y = array_of(NULL, 4 * LENGTH);
  double best[2] = {1e9, 1e9};
  for (int round = 0; round < 2 * ROUNDS; round++) {
    double start = seconds(CLOCK_MONOTONIC);
    for (int i = 0; round % 2 == 0 && i < CALLS; i++) CHECK(ops_softmax(m, NULL, 1, x, y));
    if (round % 2) bare_calls(h, (Memory[]){(Memory)x, (Memory)y});
    double each = (seconds(CLOCK_MONOTONIC) - start) / CALLS * 1e6;
    if (each < best[round % 2]) best[round % 2] = each;
    CHECK(ops_synchronize(m, NULL) || h->plans->launches.count != 1 || h->plans->launches.items->groups != 1);
  }
  printf("%f %f\n", best[0], best[1]);
  return 0;
}
