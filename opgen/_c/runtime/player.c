/* A call: find its plan, check its arrays, and have the launcher play it. */
#include "runtime.h"

/* A GPU's kernels load and store this many bytes at once. */
enum { DEVICE_ALIGNMENT = 16 };

static const char *name_of(const Plan *plan, uint32_t array) {
  return og_bundle.arguments[plan->program->arguments.first + array].name;
}

static bool overlap(const Plan *plan, const Memory *arrays, uint32_t a, uint32_t b) {
  const uint64_t *bytes = plan->bytes.items;
  return arrays[a] < arrays[b] + bytes[b] && arrays[b] < arrays[a] + bytes[a] && bytes[a] && bytes[b];
}

static int refuse_overlap(Handle *h, const Plan *plan, uint32_t a, uint32_t b) {
  return og_fail(h, OPGEN_INVALID_ARGUMENT, "%s and %s must not share memory", name_of(plan, a), name_of(plan, b));
}

/* Tells whether an output overlaps an input. */
static int bind_arrays(Handle *h, const Plan *plan, const void *const *given, bool *is_in_place) {
  const Program *program = plan->program;
  Memory *arrays = h->memories + FIRST_ARGUMENT;
  for (uint32_t i = 0; i < program->arguments.count; i++) {
    arrays[i] = (Memory)given[i];
    if (!plan->bytes.items[i]) continue;
    unsigned alignment = og_bundle.arguments[program->arguments.first + i].alignment;
    if (h->launcher->is_queued) alignment = DEVICE_ALIGNMENT;
    if (!arrays[i]) return og_fail(h, OPGEN_INVALID_ARGUMENT, "%s is a null pointer", name_of(plan, i));
    if (arrays[i] & (alignment - 1)) {
      const char *text = "%s is misaligned: its address %p is no multiple of %u";
      return og_fail(h, OPGEN_INVALID_ARGUMENT, text, name_of(plan, i), given[i], alignment);
    }
    for (uint32_t other = 0; i >= program->inputs && other < i; other++) {
      if (!overlap(plan, arrays, other, i)) continue;
      if (other >= program->inputs) return refuse_overlap(h, plan, other, i);
      *is_in_place = true;
    }
  }
  const uint32_t *pairs = &og_bundle.lists[program->apart.first];
  for (uint32_t i = 0; i < program->apart.count; i += 2)
    if (overlap(plan, arrays, pairs[i], pairs[i + 1])) return refuse_overlap(h, plan, pairs[i], pairs[i + 1]);
  return 0;
}

static const Fault *first_fault(Handle *h) {
  for (uint32_t i = 0; i < og_bundle.count.faults; i++)
    if (h->status[og_bundle.faults[i].word]) return &og_bundle.faults[i];
  return NULL;
}

/* Reports what kernels have found, once. They must have ended. */
int og_take_fault(Handle *h) {
  const Fault *fault = first_fault(h);
  if (!fault) return 0;
  for (uint32_t i = 0; i < og_bundle.count.faults; i++) h->status[og_bundle.faults[i].word] = 0;
  return og_fail(h, fault->error, "%s", fault->message);
}

int og_play(Handle *h, const Program *program, void *stream, const int64_t *extents, const void *const *arrays) {
  Plan *plan;
  bool is_in_place = false;
  TRY(og_plan(h, program, extents, false, &plan));
  TRY(bind_arrays(h, plan, arrays, &is_in_place));
  if (is_in_place) TRY(og_plan(h, program, extents, true, &plan));
  if (plan->launches.count) TRY(h->launcher->play(h, plan, stream));
  return plan->checks && !h->launcher->is_queued ? og_take_fault(h) : 0;
}

/* The rest of the call that found the fault may still be running, and would report it again. */
static int earlier_fault(Handle *h, void *stream) {
  if (!first_fault(h) || h->launcher->is_capturing(h, stream)) return 0;
  TRY(h->launcher->wait(h, stream));
  return og_blame(h, og_take_fault(h), "not run, since an earlier call failed");
}

int og_call(Handle *h, uint32_t number, void *stream, const int64_t *extents, const void *const *arrays) {
  if (!h) return og_no_handle();
  const Program *program = &og_bundle.programs[number];
  pthread_mutex_lock(&h->lock);
  int error = h->launcher->is_queued ? earlier_fault(h, stream) : 0;
  if (!error) error = og_play(h, program, stream, extents, arrays);
  if (error) og_blame_call(h, error, program, extents);
  pthread_mutex_unlock(&h->lock);
  return error;
}

int og_shapes(Handle *h, uint32_t number, const int64_t *extents, int64_t *const *shapes) {
  if (!h) return og_no_handle();
  const Program *program = &og_bundle.programs[number];
  const Variant *variant;
  pthread_mutex_lock(&h->lock);
  int error = og_choose_variant(h, program, extents, &variant);
  for (uint32_t i = 0; !error && i < program->arguments.count - program->inputs; i++) {
    Span shape = og_bundle.passages[variant->passages.first + program->inputs + i].shape;
    for (uint32_t axis = 0; shapes[i] && axis < shape.count; axis++)
      shapes[i][axis] = (int64_t)og_whole(h, og_bundle.lists[shape.first + axis]);
  }
  if (error) og_blame_call(h, error, program, extents);
  pthread_mutex_unlock(&h->lock);
  return error;
}
