/* Prints each token, and its seconds by the clock and on all cores. */
#include "timing.h"

int main(int count, char **words) {
  CHECK(ops_open(&m, words[count - 1], "out/ops.safetensors"));
  int64_t token = 504, *given = array_of(NULL, 8), *place = array_of(NULL, 8), *next = array_of(NULL, 8);
  for (int64_t position = 0; position < TOKENS; position++) {
    double start = seconds(CLOCK_MONOTONIC), busy = seconds(CLOCK_PROCESS_CPUTIME_ID);
    CHECK(ops_array_upload(m, NULL, given, &token, 8) || ops_array_upload(m, NULL, place, &position, 8));
    CHECK(ops_step(m, NULL, 1, given, place, next) || ops_array_download(m, NULL, &token, next, 8));
    printf("%lld %g %g\n", (long long)token, seconds(CLOCK_MONOTONIC) - start,
           seconds(CLOCK_PROCESS_CPUTIME_ID) - busy);
  }
  return 0;
}
