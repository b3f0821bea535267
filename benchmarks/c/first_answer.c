/* Encodes one sentence and ends. The time that counts is the whole process's. */
#include "timing.h"

enum { TOKENS = 16, WIDTH = 384 };

int main(int count, char **words) {
  int64_t ids[TOKENS], mask[TOKENS];
  float pooled[WIDTH];
  for (int i = 0; i < TOKENS; i++) ids[i] = 1000 + 37 * i, mask[i] = 1;
  CHECK(ops_open(&m, words[count - 1], "out/ops.safetensors"));
  float *hidden = array_of(NULL, TOKENS * sizeof pooled), *result = array_of(NULL, sizeof pooled);
  CHECK(ops_encode(m, NULL, 1, TOKENS, array_of(ids, sizeof ids), array_of(mask, sizeof mask), hidden, result));
  CHECK(ops_array_download(m, NULL, pooled, result, sizeof pooled));
  for (int i = 0; i < WIDTH; i++) printf("%a ", pooled[i]);
  return 0;
}
