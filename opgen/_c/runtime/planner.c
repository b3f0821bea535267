/* From a program and its extents to a list of launches. A handle keeps the latest plans of each program. */
#include "runtime.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_BYTES ((Whole)1 << 56)
/* Of one launch, in HIP; and whole clusters of any size. */
#define MAX_GRID_THREADS 0xffff0000u
/* Waking a CPU's threads takes as long as this many elements of light work. */
#define POOL_ELEMENTS (1 << 18)

typedef struct {
  Handle *h;
  Plan *plan;
  uint64_t workspace_bytes;
  double shareable_elements;
} Planner;

static void *with_room(void *items, size_t *capacity, size_t count, size_t size) {
  if (count < *capacity) return items;
  void *grown = realloc(items, (2 * count + 16) * size);
  if (grown) *capacity = 2 * count + 16;
  return grown;
}

/* Returns from its caller if there is no room. */
#define APPEND(h, list, ...)                                                                    \
  do {                                                                                          \
    void *room = with_room((list).items, &(list).capacity, (list).count, sizeof *(list).items); \
    if (!room) return og_no_memory(h);                                                          \
    (list).items = room;                                                                        \
    (list).items[(list).count] = (__VA_ARGS__);                                                 \
    (list).count++;                                                                             \
  } while (0)

static uint32_t item(Span list, uint32_t i) { return og_bundle.lists[list.first + i]; }

static uint64_t bytes_of(Handle *h, Number number) {
  Whole bytes = og_whole(h, number);
  if (bytes >= 0 && bytes <= MAX_BYTES) return (uint64_t)bytes;
  h->overflowed = true;
  return 0;
}

static int too_large(Handle *h) { return og_fail(h, OPGEN_INVALID_ARGUMENT, "no memory can hold arrays so large"); }

/* 0 if it is not right at the extents, and else the higher the better. */
static int merit(Handle *h, const Condition *it, bool is_forced) {
  if (!og_whole(h, it->guard)) return 0;
  return is_forced && !it->error ? 3 : og_whole(h, it->preferred) ? 2 : 1;
}

static int accept(Handle *h, const Condition *chosen) {
  if (h->overflowed) return too_large(h);
  if (!chosen) return og_fail(h, OPGEN_UNIMPLEMENTED, "nothing in the program serves these extents");
  return chosen->error ? og_fail(h, chosen->error, "%s", chosen->message) : 0;
}

static int check_range(Handle *h, const Extent *it, int64_t value) {
  if (value >= it->least && value <= it->most) return 0;
  const char *text = "%s must be from %" PRId64 " to %" PRId64;
  return og_fail(h, OPGEN_INVALID_ARGUMENT, text, it->name, it->least, it->most);
}

int og_choose_variant(Handle *h, const Program *program, const int64_t *extents, const Variant **chosen) {
  for (uint32_t i = 0; i < program->extents.count; i++)
    TRY(check_range(h, &og_bundle.extents[program->extents.first + i], extents[i]));
  og_set_extents(h, extents);
  uint32_t at = 2 * (uint32_t)(program - og_bundle.programs), count = item(h->target->variants, at + 1);
  const Variant *it = &og_bundle.variants[item(h->target->variants, at)];
  *chosen = NULL;
  for (int best = 0; count-- && best < (h->forced ? 3 : 2); it++) {
    int own = merit(h, &it->when, it == h->forced);
    if (own > best) best = own, *chosen = it;
  }
  TRY(accept(h, *chosen ? &(*chosen)->when : NULL));
  for (uint32_t i = 0; i < (*chosen)->passages.count; i++)
    bytes_of(h, og_bundle.passages[(*chosen)->passages.first + i].bytes);
  return h->overflowed ? too_large(h) : 0;
}

static int choose_alternative(Handle *h, const Operation *operation, const Alternative **chosen) {
  const Alternative *it = &og_bundle.alternatives[operation->alternatives.first];
  uint32_t count = operation->alternatives.count;
  *chosen = NULL;
  for (int best = 0; count-- && best < (h->forced ? 3 : 2); it++) {
    int own = it->flags & h->lacks ? 0 : merit(h, &it->when, h->forced && !it->when.error && !h->tried[it->kernel]);
    if (own > best) best = own, *chosen = it;
    if (own && it->when.error && *chosen == it) break;
  }
  return accept(h, *chosen ? &(*chosen)->when : NULL);
}

/* A model repeats its layers, so steps that differ only in their bindings share a kernel and its words. */
static int share(Planner *p, const Operation *operation, Shared *shared) {
  Handle *h = p->h;
  Plan *plan = p->plan;
  TRY(choose_alternative(h, operation, &shared->chosen));
  const Alternative *it = shared->chosen;
  shared->stamp = h->stamp;
  shared->table = 4 * plan->tables.count;
  shared->constants.first = (uint32_t)plan->constants.count;
  APPEND(h, plan->constants, 0);
  for (uint32_t i = 0; i < it->words.count + operation->words.count; i++) {
    Number word = i < it->words.count ? item(it->words, i) : item(operation->words, i - it->words.count);
    if (it->flags & USES_TABLE) APPEND(h, plan->tables, (uint32_t)og_whole(h, word));
    else APPEND(h, plan->constants, (uint32_t)og_whole(h, word));
  }
  while (4 * plan->tables.count % ALIGNMENT) APPEND(h, plan->tables, 0);
  shared->constants.count = (uint32_t)plan->constants.count - shared->constants.first;
  for (uint32_t i = 0; i < it->counts.count; i++) {
    Whole count = og_whole(h, item(it->counts, i));
    if (h->overflowed) return too_large(h);
    if (count < 1 || count > INT32_MAX)
      return og_fail(h, OPGEN_UNIMPLEMENTED, "a step cannot launch %.0f workgroups", (double)count);
  }
  return 0;
}

static int add_launches(Planner *p, const Operation *operation, Span places) {
  Handle *h = p->h;
  Plan *plan = p->plan;
  Shared *shared = &h->shared[operation - og_bundle.operations];
  if (shared->stamp != h->stamp) TRY(share(p, operation, shared));
  const Alternative *it = shared->chosen;
  if (it->workspace != NONE) { /* All steps have the same one, after the temporaries. */
    uint64_t bytes = bytes_of(h, it->workspace);
    if (bytes > p->workspace_bytes) p->workspace_bytes = bytes;
    APPEND(h, plan->places, (Place){ARENA, plan->arena_bytes, bytes});
  }
  if (it->flags & USES_TABLE) APPEND(h, plan->places, (Place){TABLES, shared->table, 0});
  places.count = (uint32_t)plan->places.count - places.first;

  uint32_t dispatches = it->counts.count - 1, limit = (uint32_t)og_whole(h, item(it->counts, dispatches));
  for (uint32_t i = 0; i < dispatches; i++) {
    uint32_t groups = (uint32_t)og_whole(h, item(it->counts, i));
    uint32_t piece = (uint32_t)smaller(limit, MAX_GRID_THREADS / og_bundle.kernels[it->kernel + i].threads);
    if (!i && groups > 1) p->shareable_elements += (double)og_whole(h, operation->elements) / (1 + operation->is_light);
    for (uint32_t first = 0; first < groups; first += piece) {
      Span constants = shared->constants;
      if (first) constants.first = (uint32_t)plan->constants.count;
      for (uint32_t k = 0; first && k < constants.count; k++)
        APPEND(h, plan->constants, k ? plan->constants.items[shared->constants.first + k] : first);
      APPEND(h, plan->launches, (Launch){it->kernel + i, (uint32_t)smaller(piece, groups - first), places, constants});
    }
  }
  return 0;
}

static int add_copy(Planner *p, Place source, Place target, uint64_t bytes) {
  if (!bytes) return 0;
  source.bytes = target.bytes = bytes;
  APPEND(p->h, p->plan->launches, (Launch){NONE, 0, {(uint32_t)p->plan->places.count, 2}, {0, 0}});
  APPEND(p->h, p->plan->places, source);
  APPEND(p->h, p->plan->places, target);
  return 0;
}

static int add_steps(Planner *p, Steps steps, const Place *arrays) {
  Handle *h = p->h;
  const uint32_t *binding = &og_bundle.lists[steps.bindings.first];
  for (uint32_t step = 0; step < steps.operations.count; step++) {
    const Operation *it = &og_bundle.operations[item(steps.operations, step)];
    if (it->alternatives.count) {
      Span places = {(uint32_t)p->plan->places.count, 0};
      for (uint32_t i = 0; i < it->bindings; i++) {
        p->plan->checks |= binding[i] == NONE;
        APPEND(h, p->plan->places, binding[i] == NONE ? (Place){STATUS, 0, STATUS_BYTES} : arrays[binding[i]]);
      }
      TRY(add_launches(p, it, places));
    } else {
      Place source = arrays[binding[0]], target = arrays[binding[1]];
      source.offset += bytes_of(h, item(it->words, 0));
      target.offset += bytes_of(h, item(it->words, 1));
      TRY(add_copy(p, source, target, bytes_of(h, item(it->words, 2))));
    }
    binding += it->bindings;
  }
  return 0;
}

static Place temporary(Planner *p, Number size) {
  Place place = {ARENA, p->plan->arena_bytes, bytes_of(p->h, size)};
  p->plan->arena_bytes = aligned(place.offset + place.bytes);
  p->h->overflowed |= p->plan->arena_bytes > MAX_BYTES;
  return place;
}

/* Between one of the caller's arrays and the temporary that stands for it, if there is one. */
static int add_conversion(Planner *p, uint32_t array) {
  const Passage *it = &og_bundle.passages[p->plan->variant->passages.first + array];
  Place own = p->h->arrays[array], given = {FIRST_ARGUMENT + array, 0, p->plan->bytes.items[array]};
  if (own.memory != ARENA) return 0;
  if (!og_whole(p->h, it->differs)) return add_copy(p, own, given, given.bytes);
  if (!it->copies.operations.count) return og_fail(p->h, OPGEN_UNIMPLEMENTED, "a blocked result changes its layout");
  return add_steps(p, it->copies, array < p->plan->program->inputs ? (Place[]){given, own} : (Place[]){own, given});
}

static int make_plan(Handle *h, Plan *plan, const int64_t *extents) {
  const Program *program = plan->program;
  Planner p = {h, plan, 0, 0};
  plan->extents.count = plan->bytes.count = plan->launches.count = plan->places.count = 0;
  plan->constants.count = plan->tables.count = plan->arena_bytes = 0;
  plan->checks = false;
  for (uint32_t i = 0; i < program->extents.count; i++) APPEND(h, plan->extents, extents[i]);

  const Variant *variant = plan->variant;
  Place *next = h->arrays;
  for (uint32_t i = 0; i < variant->passages.count; i++) {
    const Passage *it = &og_bundle.passages[variant->passages.first + i];
    uint64_t bytes = bytes_of(h, it->bytes);
    bool is_copied = bytes && (og_whole(h, it->differs) || (plan->is_staged && i >= program->inputs));
    APPEND(h, plan->bytes, bytes);
    *next++ = is_copied ? temporary(&p, it->own_bytes) : (Place){FIRST_ARGUMENT + i, 0, bytes};
  }
  for (uint32_t i = 0; i < variant->residents.count; i++) {
    const Resident *it = &og_bundle.residents[item(variant->residents, i)];
    *next++ = (Place){FIRST_BLOCK + it->block, it->offset, it->bytes};
  }
  for (uint32_t i = 0; i < variant->buffers.count; i++) *next++ = temporary(&p, item(variant->buffers, i));

  for (uint32_t i = 0; i < program->inputs; i++) TRY(add_conversion(&p, i));
  TRY(add_steps(&p, variant->steps, h->arrays));
  for (uint32_t i = program->inputs; i < variant->passages.count; i++) TRY(add_conversion(&p, i));
  plan->arena_bytes += aligned(p.workspace_bytes);
  plan->is_parallel = p.shareable_elements >= POOL_ELEMENTS;
  return h->overflowed ? too_large(h) : 0;
}

/* A staged plan writes the outputs only after all steps, so that they may overlap the inputs. */
int og_plan(Handle *h, const Program *program, const int64_t *extents, bool is_staged, Plan **found) {
  Plan *plans = h->plans + (program - og_bundle.programs) * KEPT_PLANS, *oldest = plans;
  size_t bytes = program->extents.count * sizeof *extents;
  for (Plan *it = plans; it < plans + KEPT_PLANS; it++) {
    if (it->serial && it->is_staged == is_staged && (!bytes || !memcmp(it->extents.items, extents, bytes))) {
      it->last_use = ++h->clock;
      *found = it;
      return 0;
    }
    if (it->last_use < oldest->last_use) oldest = it;
  }
  const Variant *variant;
  TRY(og_choose_variant(h, program, extents, &variant));
  oldest->serial = oldest->last_use = 0;
  oldest->program = program;
  oldest->variant = variant;
  oldest->is_staged = is_staged;
  TRY(make_plan(h, oldest, extents));
  oldest->serial = oldest->last_use = ++h->clock;
  *found = oldest;
  return 0;
}

void og_forget_plans(Handle *h) {
  for (uint32_t i = 0; i < og_bundle.count.programs * KEPT_PLANS; i++) h->plans[i].serial = h->plans[i].last_use = 0;
}

void og_free_plans(Handle *h) {
  for (Plan *it = h->plans; it && it < h->plans + og_bundle.count.programs * KEPT_PLANS; it++) {
    if (it->recording) h->launcher->forget(h, it->recording);
    void *lists[] = {it->extents.items, it->bytes.items,     it->launches.items,
                     it->places.items,  it->constants.items, it->tables.items};
    for (size_t i = 0; i < LENGTH(lists); i++) free(lists[i]);
  }
  free(h->plans);
}
