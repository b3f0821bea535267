/* Playing the stored cases: as calls would be played, and then with the variants and kernels that those left out. */
#include "runtime.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* As a float of any type this is NaN, so an element that is not written shows. */
enum { FILLER = 0xff };

typedef struct {
  Handle *h;
  const Program *program;
  char *data;
  /* For each argument, its bytes on the host, and what the call gets. */
  char **host;
  void **given;
  bool *has_played; /* For each variant of the program. */
  const Variant *variants;
} Verifier;

static uint64_t number_at(const char *data, uint64_t index, uint64_t bytes) {
  uint64_t bits = 0;
  memcpy(&bits, data + index * bytes, bytes);
  return bits;
}

/* A long double holds every integer of 64 bits. */
static long double element(const Samples *it, const char *data, uint64_t index) {
  uint64_t bits = number_at(data, index, it->itemsize), sign = UINT64_C(1) << (8 * it->itemsize - 1);
  if (it->format == SIGNED) return (long double)(int64_t)((bits ^ sign) - sign);
  return it->format == UNSIGNED ? (long double)bits : og_decode(it->format, bits);
}

static uint64_t offset_of(const CaseArray *array, uint64_t position) {
  uint64_t offset = 0;
  for (uint32_t i = 0; i < array->digits.count; i++) {
    const Digit *it = &og_bundle.digits[array->digits.first + i];
    offset += position / it->divisor % it->extent / it->inner % it->count * it->stride;
  }
  return array->digits.count ? offset : position * array->itemsize;
}

static void fill_input(const Verifier *v, const CaseArray *it, char *memory) {
  for (uint64_t i = 0, run; i < it->size; i += run) {
    run = it->digits.count ? 1 : smaller(it->tile_length, it->size - i);
    memcpy(memory + offset_of(it, i), v->data + it->tile + i % it->tile_length * it->itemsize, run * it->itemsize);
  }
  for (uint64_t i = 0; it->size && i < it->count; i++) {
    uint64_t position = number_at(v->data + it->positions, i, 8) % it->size;
    memcpy(memory + offset_of(it, position), v->data + it->values + i * it->itemsize, it->itemsize);
  }
}

static int judge(const Verifier *v, const Samples *it, const CaseArray *array) {
  uint64_t misses = 0;
  for (uint64_t i = 0; i < it->count; i++) {
    uint64_t position = number_at(v->data + it->positions, i, 8);
    long double got = element(it, v->host[it->array] + offset_of(array, position) + it->field, 0);
    long double low = element(it, v->data + it->low, i), high = element(it, v->data + it->high, i);
    if ((isnan(low) ? isnan(got) : low <= got && got <= high) || ++misses <= it->misses) continue;
    const char *name = og_bundle.arguments[v->program->arguments.first + it->array].name;
    const char *text = "element %" PRIu64 " of %s is %.9Lg, but should be from %.9Lg to %.9Lg";
    return og_fail(v->h, OPGEN_WRONG_RESULT, text, position, name, got, low, high);
  }
  return 0;
}

static int check_shapes(const Verifier *v, const Case *it) {
  const Variant *variant;
  TRY(og_choose_variant(v->h, v->program, &og_bundle.integers[it->extents.first], &variant));
  for (uint32_t i = v->program->inputs; i < it->arrays.count; i++) {
    Span own = og_bundle.passages[variant->passages.first + i].shape;
    Span wanted = og_bundle.case_arrays[it->arrays.first + i].shape;
    bool is_equal = own.count == wanted.count;
    for (uint32_t axis = 0; is_equal && axis < own.count; axis++)
      is_equal = og_whole(v->h, og_bundle.lists[own.first + axis]) == og_bundle.integers[wanted.first + axis];
    if (!is_equal) return og_fail(v->h, OPGEN_WRONG_RESULT, "a result has another shape than the source gave it");
  }
  return 0;
}

static int play_case(Verifier *v, const Case *it) {
  Handle *h = v->h;
  const Launcher *launcher = h->launcher;
  const CaseArray *arrays = &og_bundle.case_arrays[it->arrays.first];
  TRY(check_shapes(v, it));
  for (uint32_t i = 0; i < it->arrays.count; i++) {
    if (!(v->host[i] = calloc(arrays[i].bytes + 1, 1))) return og_no_memory(h);
    if (i < v->program->inputs) fill_input(v, &arrays[i], v->host[i]);
    else memset(v->host[i], FILLER, arrays[i].bytes);
    Memory memory = (Memory)v->host[i];
    if (launcher->is_queued) TRY(launcher->allocate(h, arrays[i].bytes, &memory));
    v->given[i] = (void *)memory;
    if (launcher->is_queued) TRY(launcher->upload(h, NULL, memory, 0, v->host[i], arrays[i].bytes));
  }
  TRY(og_play(h, v->program, NULL, &og_bundle.integers[it->extents.first], (const void *const *)v->given));
  for (uint32_t i = v->program->inputs; launcher->is_queued && i < it->arrays.count; i++)
    TRY(launcher->download(h, NULL, (Memory)v->given[i], v->host[i], arrays[i].bytes));
  TRY(og_take_fault(h));
  const Samples *samples = &og_bundle.samples[it->samples.first];
  for (uint32_t i = 0; i < it->samples.count; i++) TRY(judge(v, &samples[i], &arrays[samples[i].array]));
  return 0;
}

static void free_arrays(Verifier *v) {
  for (uint32_t i = 0; i < v->program->arguments.count; i++) {
    if (v->given[i] && v->h->launcher->is_queued) v->h->launcher->release(v->h, (Memory)v->given[i]);
    free(v->host[i]);
    v->given[i] = v->host[i] = NULL;
  }
}

/* Whether the case's plan has a variant or a kernel that has not been tried. With `mark`, they now have. */
static bool is_new(Verifier *v, const Case *it, bool mark) {
  Plan *plan;
  if (!it->is_telling || og_plan(v->h, v->program, &og_bundle.integers[it->extents.first], false, &plan)) return false;
  bool *has_played = &v->has_played[plan->variant - v->variants], found = !*has_played;
  *has_played |= mark;
  for (size_t i = 0; i < plan->launches.count; i++) {
    uint32_t kernel = plan->launches.items[i].kernel;
    if (kernel == NONE) continue;
    found |= !v->h->tried[kernel];
    v->h->tried[kernel] |= mark;
  }
  return found;
}

/* Cases from `first` to before `end` follow one another on the same state. */
static int play_sequence(Verifier *v, const Case *first, const Case *end) {
  TRY(og_restore_state(v->h));
  for (const Case *it = first; it < end; it++) {
    int error = play_case(v, it);
    free_arrays(v);
    if (error) return og_blame_call(v->h, error, v->program, &og_bundle.integers[it->extents.first]);
    is_new(v, it, true);
  }
  return 0;
}

static int play_cases(Verifier *v) {
  const Case *first = &og_bundle.cases[v->program->cases.first], *last = first + v->program->cases.count;
  for (const Case *end; first < last; first = end) {
    for (end = first + 1; end < last && end->continues;) end++;
    if (!v->h->forced) TRY(play_sequence(v, first, end));
    for (bool is_worth_it = v->h->forced; is_worth_it;) {
      og_forget_plans(v->h);
      is_worth_it = false;
      for (const Case *it = first; it < end; it++) is_worth_it |= is_new(v, it, false);
      if (is_worth_it) TRY(play_sequence(v, first, end));
    }
  }
  return 0;
}

static int verify_program(Verifier *v, uint32_t number) {
  const uint32_t *variants = &og_bundle.lists[v->h->target->variants.first + 2 * number];
  v->program = &og_bundle.programs[number];
  v->variants = &og_bundle.variants[variants[0]];
  if (!(v->has_played = calloc(variants[1], sizeof *v->has_played))) return og_no_memory(v->h);
  memset(v->h->tried, 0, og_bundle.count.kernels * sizeof *v->h->tried);
  int error = play_cases(v);
  for (uint32_t i = 0; !error && i < variants[1]; i++) {
    v->h->forced = &v->variants[i];
    error = play_cases(v);
  }
  v->h->forced = NULL;
  free(v->has_played);
  return error;
}

static int verify_programs(Verifier *v) {
  TRY(og_make_blocks(v->h, true));
  for (uint32_t i = 0; i < og_bundle.count.programs; i++) TRY(verify_program(v, i));
  for (const Program *it = og_bundle.programs; it < og_bundle.programs + og_bundle.count.programs; it++) {
    bool is_checked = false;
    for (uint32_t i = 0; i < it->cases.count; i++) is_checked |= og_bundle.cases[it->cases.first + i].is_telling;
    if (!is_checked)
      return og_fail(v->h, OPGEN_UNCHECKED, "%s has no stored case that a wrong result would fail", it->name);
  }
  return 0;
}

/* The cases get blocks of state of their own, and no plan outlives the exchange. */
static int beside_own_state(Verifier *v, Memory *kept) {
  Handle *h = v->h;
  Memory *blocks = h->memories + FIRST_BLOCK;
  for (uint32_t i = 0; i < og_bundle.count.blocks; i++) {
    kept[i] = blocks[i];
    if (og_bundle.blocks[i].is_state) blocks[i] = 0;
  }
  og_forget_plans(h);
  int error = verify_programs(v);
  og_forget_plans(h);
  og_release_blocks(h, true);
  memcpy(blocks, kept, og_bundle.count.blocks * sizeof *kept);
  return error;
}

static int verify(Handle *h) {
  if (h->launcher->is_queued) TRY(h->launcher->wait_for_all(h));
  int error = og_take_fault(h);
  if (error) return og_blame(h, error, "not verified, since an earlier call failed");
  for (const Weight *it = og_bundle.weights; it < og_bundle.weights + og_bundle.count.weights; it++)
    if (og_crc(h->file + it->start, it->bytes) != it->crc)
      return og_fail(h, OPGEN_BAD_WEIGHTS, "the weights are damaged: %s does not match its checksum", it->name);

  Verifier v = {.h = h, .data = og_unpack(&og_case_data)};
  v.host = calloc(og_bundle.most_arguments, sizeof *v.host);
  v.given = calloc(og_bundle.most_arguments, sizeof *v.given);
  h->tried = calloc(og_bundle.count.kernels + 1, sizeof *h->tried);
  Memory *kept = calloc(og_bundle.count.blocks + 1, sizeof *kept);
  error = v.data && v.host && v.given && h->tried && kept ? beside_own_state(&v, kept) : og_no_memory(h);
  void *owned[] = {v.data, v.host, v.given, h->tried, kept};
  for (size_t i = 0; i < LENGTH(owned); i++) free(owned[i]);
  h->tried = NULL;
  return error;
}

int og_verify(Handle *h) {
  if (!h) return og_no_handle();
  pthread_mutex_lock(&h->lock);
  int error = verify(h);
  pthread_mutex_unlock(&h->lock);
  return error;
}
