/* What tests may set and read of the mock in driver.c. */

/* Only the launchers' allocations are counted. */
#undef malloc
#undef calloc
#undef realloc
#undef aligned_alloc

#include <stddef.h>
#include <stdint.h>

typedef struct {
  int is_missing, capability, version, active_clusters;
  char chip[32];
  size_t capacity;
  /* Counts down at each call that can run out of memory, and fails the one that takes it to 0. */
  _Atomic long failing_call;
  int launch_status;
  _Atomic long live, allocations, waits, launches, graphs_built, graph_launches;
  /* A kernel for a real GPU is not run, but written down: workgroups, threads, shared bytes, and each argument. */
  const uint32_t *signatures; /* For each launch, how many pointers and how many constants. */
  uint64_t *log;
} Mock;
extern Mock mock;

/* The thread's CUDA context, its HIP device, and its capture mode, as one number. */
int mock_thread_state(void);
int mock_queued(void);

int cuStreamCreate(void **stream, unsigned flags);
int cuStreamDestroy_v2(void *stream);
int cuStreamBeginCapture_v2(void *stream, int mode);
int cuStreamEndCapture(void *stream, void **graph);
int cuGraphLaunch(void *graph, void *stream);
int cuGraphDestroy(void *graph);
