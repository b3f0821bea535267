/* Continues a text with the likeliest tokens. Usage: generate DEVICE TOKENS TEXT. export.py says how to build it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { CONTEXT = 1024, MOST_TOKENS = 1 << 18, MOST_BYTES = 1 << 22 };

static model_t *model;
/* Each token is a byte with its length, and then its text. */
static const unsigned char *vocabulary[MOST_TOKENS];

static void fail(const char *message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void check(int status) {
  if (status) fail(model_error(model));
}

static void read_vocabulary(void) {
  static unsigned char text[MOST_BYTES];
  FILE *file = fopen("vocabulary.bin", "rb");
  if (!file) fail("vocabulary.bin is missing; run export.py first");
  size_t bytes = fread(text, 1, sizeof text - 256, file);
  for (size_t at = 0, token = 0; at < bytes && token + 1 < MOST_TOKENS; at += 1 + text[at])
    vocabulary[token++] = text + at;
  fclose(file);
}

/* The longest that the text starts with. This is simpler than the model's own tokenizer, and may cut a word otherwise.
 */
static int64_t first_token(const char *text) {
  int64_t best = -1;
  for (int64_t token = 0; vocabulary[token]; token++) {
    size_t length = vocabulary[token][0];
    if (length > (best < 0 ? 0u : vocabulary[best][0]) && length <= strlen(text) &&
        !memcmp(vocabulary[token] + 1, text, length))
      best = token;
  }
  if (best < 0) fail("the text has a byte that no token starts with");
  return best;
}

int main(int argc, char **argv) {
  if (argc != 4) fail("usage: generate DEVICE TOKENS TEXT");
  read_vocabulary();
  int64_t tokens[CONTEXT], positions[CONTEXT], count = 0, wanted = atoi(argv[2]);
  for (const char *rest = argv[3]; *rest && count < CONTEXT; rest += vocabulary[tokens[count++]][0]) {
    tokens[count] = first_token(rest);
    positions[count] = count;
  }
  if (count + wanted > CONTEXT) fail("the text and the new tokens do not fit in the model's cache");

  void *given, *places, *next;
  check(model_open(&model, argv[1], "out/model.safetensors"));
  check(model_array_allocate(model, sizeof tokens, &given));
  check(model_array_allocate(model, sizeof positions, &places));
  check(model_array_allocate(model, sizeof *tokens, &next));
  fputs(argv[3], stdout);
  /* The first call takes the whole text, and each later one the token before it. The cache remembers the rest. */
  for (; wanted > 0; wanted--) {
    check(model_array_upload(model, NULL, given, tokens, (size_t)count * sizeof *tokens));
    check(model_array_upload(model, NULL, places, positions, (size_t)count * sizeof *positions));
    check(model_step(model, NULL, count, given, places, next));
    check(model_array_download(model, NULL, tokens, next, sizeof *tokens));
    fwrite(vocabulary[tokens[0]] + 1, 1, vocabulary[tokens[0]][0], stdout);
    fflush(stdout);
    positions[0] = positions[count - 1] + 1;
    count = 1;
  }
  putchar('\n');
  model_array_free(model, given);
  model_array_free(model, places);
  model_array_free(model, next);
  model_close(model);
  return 0;
}
