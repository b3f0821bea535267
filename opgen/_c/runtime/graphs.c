/* Playing a plan on a stream of CUDA or HIP: launch by launch at first, and as a graph once it is repeated. */
#include "streams.h"

#include <stdlib.h>
#include <string.h>

/* Fewer launches cost hardly more than a graph's. Building one takes about as long as PLAIN_PLAYS plays without. */
enum { FEWEST_LAUNCHES = 8, PLAIN_PLAYS = 3, KEPT_GRAPHS = 4, MOST_LANES = 64, PER_THREAD_STREAM = 2 };

/* Memory that is outgrown is idle once the queued work has ended. Freeing it at once would wait for that. */
struct Held {
  Held *next;
  Memory address;
  uint64_t bytes;
  bool is_outgrown;
};

/* The temporaries of calls that cannot overlap: those on one stream, or in one captured graph. */
struct Lane {
  Lane *next;
  void *stream;
  pthread_t thread;
  bool is_captured;
  uint64_t capture, tables_of;
  Held *arena, *tables;
};

typedef struct {
  uint64_t plan, last_use;
  unsigned plays;
  Memory *memories;
  void *executable;
} Graph;
typedef struct {
  Graph graphs[KEPT_GRAPHS];
  Memory memories[];
} Recording;

static void free_held(Gpu *gpu, bool only_outgrown) {
  for (Held **link = &gpu->held, *it; (it = *link);) {
    if (only_outgrown && !it->is_outgrown) {
      link = &it->next;
      continue;
    }
    *link = it->next;
    (void)DRIVER(gpu, release, (it->address));
    free(it);
  }
}

void og_free_lanes(Gpu *gpu) {
  free_held(gpu, false);
  for (Lane *it; (it = gpu->lanes); free(it)) gpu->lanes = it->next;
}

static int allocate(Gpu *gpu, Held *held, uint64_t bytes) {
  return DRIVER(gpu, allocate, (&held->address, held->bytes = bytes));
}

/* What a captured graph uses is kept until the handle is closed. */
static int replace(Handle *h, const Lane *lane, Held **held, uint64_t bytes) {
  Gpu *gpu = h->device;
  Held *made = calloc(1, sizeof *made);
  if (!made) return og_no_memory(h);
  uint64_t doubled = *held && !lane->is_captured ? 2 * (*held)->bytes : 0;
  if (*held) (*held)->is_outgrown = !lane->is_captured;
  *held = NULL;
  Visit visit;
  int status = og_begin_visit(gpu, &visit);
  if (!status) status = allocate(gpu, made, doubled > bytes ? doubled : bytes);
  if (status == DRIVER_OUT_OF_MEMORY && !lane->is_captured && !DRIVER(gpu, wait_for_all, ())) {
    og_check_driver(h, status, "allocating");
    free_held(gpu, true);
    status = allocate(gpu, made, bytes);
  }
  og_end_visit(gpu, &visit);
  if (status) {
    free(made);
    return og_blame(h, og_check_driver(h, status, "allocating"), "%.0f bytes for temporaries", (double)bytes);
  }
  made->next = gpu->held;
  *held = gpu->held = made;
  return 0;
}

/* Lanes stand in the order of their last use. Beyond so many, the stalest changes hands once the device is idle. */
static int find_lane(Handle *h, Lane wanted, Lane **found) {
  Gpu *gpu = h->device;
  Lane **link = &gpu->lanes, **stalest = NULL;
  unsigned count = 0;
  for (Lane *it; (it = *link); link = &it->next) {
    bool is_own_thread = (uintptr_t)it->stream != PER_THREAD_STREAM || pthread_equal(it->thread, wanted.thread);
    if (it->stream == wanted.stream && is_own_thread && it->is_captured == wanted.is_captured &&
        it->capture == wanted.capture)
      break;
    if (!it->is_captured) stalest = link, count++;
  }
  if (!*link && !wanted.is_captured && count >= MOST_LANES) {
    TRY(og_stream_wait_for_all(h));
    link = stalest;
    (*link)->stream = wanted.stream;
    (*link)->thread = wanted.thread;
  }
  if ((*found = *link)) *link = (*link)->next;
  else if ((*found = malloc(sizeof wanted))) **found = wanted;
  else return og_no_memory(h);
  (*found)->next = gpu->lanes;
  gpu->lanes = *found;
  return 0;
}

/* The driver has read memory that is not pinned by the time it returns. A captured graph would read it later. */
static int place_tables(Handle *h, const Plan *plan, Lane *lane) {
  Gpu *gpu = h->device;
  uint64_t bytes = 4 * plan->tables.count;
  lane->tables_of = 0;
  if (lane->is_captured || !lane->tables || lane->tables->bytes < bytes) TRY(replace(h, lane, &lane->tables, bytes));
  Memory tables = lane->tables->address;
  if (lane->is_captured) TRY(og_stream_upload(h, OWN_STREAM, tables, 0, plan->tables.items, bytes));
  else TRY(og_check_driver(h, DRIVER(gpu, upload, (tables, plan->tables.items, bytes, lane->stream)), "copying"));
  lane->tables_of = plan->serial;
  return 0;
}

static int place_temporaries(Handle *h, const Plan *plan, void *stream, bool is_captured) {
  Gpu *gpu = h->device;
  Lane wanted = {.stream = stream, .thread = pthread_self(), .is_captured = is_captured}, *lane = NULL;
  if (is_captured && DRIVER(gpu, identify_capture, (stream, &(int){0}, &wanted.capture))) wanted.capture = ~++h->clock;
  TRY(find_lane(h, wanted, &lane));
  if (plan->arena_bytes > (lane->arena ? lane->arena->bytes : 0))
    TRY(replace(h, lane, &lane->arena, plan->arena_bytes));
  if (plan->tables.count && lane->tables_of != plan->serial) TRY(place_tables(h, plan, lane));
  if (plan->arena_bytes) h->memories[ARENA] = lane->arena->address;
  if (plan->tables.count) h->memories[TABLES] = lane->tables->address;
  return 0;
}

/* A kernel takes a pointer for each binding, and then its constants. */
static int launch_each(Handle *h, const Plan *plan, void *stream, bool overlaps) {
  Gpu *gpu = h->device;
  for (const Launch *it = plan->launches.items; it < plan->launches.items + plan->launches.count; it++) {
    const Place *places = &plan->places.items[it->places.first];
    if (it->kernel == NONE) {
      Memory source = h->memories[places[0].memory] + places[0].offset;
      TRY(DRIVER(gpu, copy, (h->memories[places[1].memory] + places[1].offset, source, places->bytes, stream)));
      continue;
    }
    Memory addresses[MAX_BINDINGS];
    void *values[MAX_BINDINGS + MAX_CONSTANTS], **next = values;
    for (uint32_t i = 0; i < it->places.count; i++) {
      addresses[i] = h->memories[places[i].memory] + places[i].offset;
      *next++ = &addresses[i];
    }
    for (uint32_t i = 0; i < it->constants.count; i++) *next++ = &plan->constants.items[it->constants.first + i];
    const Kernel *kernel = &og_bundle.kernels[it->kernel];
    void *function = gpu->functions[it->kernel];
    bool follows_kernel = it > plan->launches.items && it[-1].kernel != NONE;
    if (overlaps && follows_kernel && kernel->flags & MAY_START_EARLY)
      TRY(gpu->launch_early(gpu, function, kernel, it->groups, stream, values));
    else
      TRY(DRIVER(gpu, launch,
                 (function, it->groups, 1, 1, kernel->threads, 1, 1, kernel->shared_bytes, stream, values, NULL)));
  }
  return 0;
}

/* The launches work without a graph, so a failure here is no error. */
static void build(Handle *h, const Plan *plan, Graph *graph) {
  Gpu *gpu = h->device;
  void *captured = NULL;
  Visit visit;
  int status = og_begin_visit(gpu, &visit);
  if (!status && !(status = DRIVER(gpu, begin_capture, (gpu->own_stream, CAPTURE_MODE_RELAXED)))) {
    status = launch_each(h, plan, gpu->own_stream, gpu->launch_early != NULL);
    int ending = DRIVER(gpu, end_capture, (gpu->own_stream, &captured));
    if (!status) status = ending ? ending : DRIVER(gpu, instantiate, (&graph->executable, captured, 0));
  }
  if (captured) (void)DRIVER(gpu, destroy_graph, (captured));
  if (status) graph->executable = NULL, og_check_driver(h, status, "building a graph");
  og_end_visit(gpu, &visit);
}

/* The driver frees a graph that is still running when it ends. */
static void drop(Gpu *gpu, Graph *graph) {
  Visit visit;
  if (!graph->executable) return;
  if (!og_begin_visit(gpu, &visit)) (void)DRIVER(gpu, destroy_executable, (graph->executable));
  og_end_visit(gpu, &visit);
  graph->executable = NULL;
}

void og_stream_forget(Handle *h, void *recording) {
  for (int i = 0; i < KEPT_GRAPHS; i++) drop(h->device, &((Recording *)recording)->graphs[i]);
  free(recording);
}

/* The one for these addresses, if they have come often enough. */
static void *graph_for(Handle *h, Plan *plan) {
  size_t count = FIRST_ARGUMENT + plan->program->arguments.count, bytes = count * sizeof(Memory);
  Recording *recording = plan->recording;
  if (!recording && !(recording = plan->recording = calloc(1, sizeof *recording + KEPT_GRAPHS * bytes))) return NULL;
  Graph *found = NULL, *stalest = recording->graphs;
  for (Graph *it = recording->graphs; it < recording->graphs + KEPT_GRAPHS; it++) {
    if (it->plan == plan->serial && !memcmp(it->memories, h->memories, bytes)) found = it;
    if (it->last_use < stalest->last_use) stalest = it;
  }
  if (!found) {
    drop(h->device, found = stalest);
    Memory *memories = recording->memories + (size_t)(found - recording->graphs) * count;
    *found = (Graph){plan->serial, 0, 0, memcpy(memories, h->memories, bytes), NULL};
  }
  found->last_use = ++h->clock;
  if (found->plays <= PLAIN_PLAYS && found->plays++ == PLAIN_PLAYS) build(h, plan, found);
  return found->executable;
}

static int play(Handle *h, Plan *plan, void *stream) {
  Gpu *gpu = h->device;
  bool is_long = plan->launches.count >= FEWEST_LAUNCHES, has_temporaries = plan->arena_bytes || plan->tables.count;
  int is_captured = 0;
  if (stream && (is_long || has_temporaries))
    TRY(og_check_driver(h, DRIVER(gpu, is_capturing, (stream, &is_captured)), "asking about the stream"));
  h->memories[ARENA] = h->memories[TABLES] = 0;
  if (has_temporaries) TRY(place_temporaries(h, plan, stream, is_captured));
  void *graph = is_long && !is_captured ? graph_for(h, plan) : NULL;
  return og_check_driver(h, graph ? DRIVER(gpu, launch_graph, (graph, stream)) : launch_each(h, plan, stream, false),
                         "a launch");
}

int og_stream_play(Handle *h, Plan *plan, void *stream) {
  Gpu *gpu = h->device;
  int earlier = -1;
  TRY(og_check_driver(h, gpu->vendor->enter(gpu, &earlier), "choosing the device"));
  int error = play(h, plan, stream);
  if (earlier >= 0) gpu->vendor->leave(gpu, earlier);
  return error;
}
