/* scenarios NAME DEVICE WEIGHTS runs one scenario on the bundle of test_scenarios.py. It prints only if that fails. */
#define _GNU_SOURCE
#include "driver.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ops.h"

enum { WIDTH = 64, WORDS = 10 };
static const char *device, *weights;
static _Thread_local ops_t *m;

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s; %s\n", __LINE__, #condition, ops_error(m)), _exit(1)))
#define OK(call) REQUIRE((call) == 0)
#define FAILS(call, code, text) REQUIRE((call) == OPGEN_##code && strstr(ops_error(m), text))

/* The launchers are compiled with these in place of the C library's. */
static _Atomic long allocations, failing_allocation;
static int is_refused(void) {
  allocations++;
  return failing_allocation > 0 && !--failing_allocation;
}
void *counted_malloc(size_t bytes) { return is_refused() ? NULL : malloc(bytes); }
void *counted_calloc(size_t count, size_t size) { return is_refused() ? NULL : calloc(count, size); }
void *counted_realloc(void *old, size_t bytes) { return is_refused() ? NULL : realloc(old, bytes); }
void *counted_aligned_alloc(size_t step, size_t bytes) { return is_refused() ? NULL : aligned_alloc(step, bytes); }

static int is_queued(void) { return !strncmp(device, "cuda", 4) || !strncmp(device, "rocm", 4); }

static void *array_of(const void *data, size_t bytes) {
  void *array;
  OK(ops_array_allocate(m, bytes, &array));
  if (data) OK(ops_array_upload(m, NULL, array, data, bytes));
  return array;
}

static float *ramp(size_t count, float step) {
  float *host = malloc(4 * count);
  for (size_t i = 0; i < count; i++) host[i] = sinf(step * (float)i);
  float *array = array_of(host, 4 * count);
  free(host);
  return array;
}

/* Vulkan's and the mock's pointers are the host's, so results can be read once the stream has ended. */
static int are_equal(void *stream, const float *a, const float *b, size_t count) {
  OK(ops_synchronize(m, stream));
  return !memcmp(a, b, 4 * count);
}

#define FREE(...) \
  for (void *all[] = {__VA_ARGS__, NULL}, **it = all; *it; it++) ops_array_free(m, *it)

static void results(void) {
  float x[] = {-310, -311, -313}, y[3], *input = array_of(x, sizeof x), *output = array_of(NULL, sizeof y);
  int64_t shape[2];
  OK(ops_softmax(m, NULL, 1, 3, input, output));
  OK(ops_array_download(m, NULL, y, output, sizeof y));
  REQUIRE(fabs(y[0] - 0.7053845) < 1e-6 && fabs(y[2] - 0.03511903) < 1e-7);
  OK(ops_softmax(m, NULL, 1, 3, input, input));
  REQUIRE(are_equal(NULL, input, output, 3));
  OK(ops_softmax(m, NULL, 0, 3, NULL, NULL));
  OK(ops_embed_shapes(m, 5, shape));
  REQUIRE(shape[0] == 5 && shape[1] == WIDTH);
  OK(ops_embed_shapes(m, 5, NULL));
  OK(ops_verify(m));
  OK(ops_reset(m));
  FREE(input, output);

  /* An output that overlaps its input in part, and that an early step would write. */
  float *wide = ramp(9 * WIDTH, 1), *wanted = ramp(8 * WIDTH, 0);
  OK(ops_deep(m, NULL, 8, wide, wanted));
  OK(ops_deep(m, NULL, 8, wide, wide + WIDTH));
  REQUIRE(are_equal(NULL, wide + WIDTH, wanted, 8 * WIDTH));
  FREE(wide, wanted);
}

static void bad_arguments(void) {
  float *x = ramp(2 * WIDTH, 1), *y = ramp(2 * WIDTH, 1);
  int64_t shape[2];
  FAILS(ops_softmax(m, NULL, -1, 3, x, y), INVALID_ARGUMENT, "softmax at rows=-1, columns=3: rows must be from 0 to");
  FAILS(ops_deep(m, NULL, 8193, x, y), INVALID_ARGUMENT, "rows must be from 2 to 8192");
  FAILS(ops_deep_shapes(m, INT64_MIN, shape), INVALID_ARGUMENT, "rows must be from 2 to 8192");
  FAILS(ops_softmax(m, NULL, INT64_C(1) << 48, INT64_C(1) << 48, x, y), INVALID_ARGUMENT, "no memory can hold");
  FAILS(ops_softmax(m, NULL, 1, 3, NULL, y), INVALID_ARGUMENT, "x is a null pointer");
  FAILS(ops_softmax(m, NULL, 1, 3, x, NULL), INVALID_ARGUMENT, "y is a null pointer");
  FAILS(ops_softmax(m, NULL, 1, 3, x, (float *)((uintptr_t)y + 2)), INVALID_ARGUMENT, "y is misaligned");
  if (is_queued()) FAILS(ops_softmax(m, NULL, 1, 3, x + 1, y), INVALID_ARGUMENT, "no multiple of 16");
  else OK(ops_softmax(m, NULL, 1, 3, x + 1, y));
  FAILS(ops_polynomials(m, NULL, 8, x, y, y + 4), INVALID_ARGUMENT, "y0 and y1 must not share memory");
  FAILS(ops_set_threads(m, 0), INVALID_ARGUMENT, "threads");
  FAILS(ops_array_allocate(m, SIZE_MAX, &(void *){NULL}), OUT_OF_MEMORY, "memory");
  FAILS(ops_array_upload(m, NULL, x, NULL, 4), INVALID_ARGUMENT, "null");
  OK(ops_softmax(m, NULL, 1, 3, x, y));
  FREE(x, y);

  ops_close(m), m = NULL;
  FAILS(ops_softmax(NULL, NULL, 1, 3, NULL, NULL), INVALID_ARGUMENT, "the handle is null");
  FAILS(ops_verify(NULL), INVALID_ARGUMENT, "the handle is null");
  FAILS(ops_reset(NULL), INVALID_ARGUMENT, "the handle is null");
  FAILS(ops_open(NULL, device, weights), INVALID_ARGUMENT, "null pointer");
}

static void bad_index(void) {
  int64_t *good = array_of((int64_t[]){3, -1}, 16), *bad = array_of((int64_t[]){3, WORDS}, 16);
  float *y = ramp(2 * WIDTH, 1), row[2 * WIDTH];
  if (!is_queued()) {
    FAILS(ops_embed(m, NULL, 2, bad, y), BAD_INDEX, "embed at tokens=2: an index is out of bounds");
  } else {
    OK(ops_embed(m, NULL, 2, bad, y));
    FAILS(ops_synchronize(m, NULL), BAD_INDEX, "an earlier call failed: an index is out of bounds");
    OK(ops_embed(m, NULL, 2, bad, y));
    FAILS(ops_array_download(m, NULL, row, y, sizeof row), BAD_INDEX, "an earlier call failed");
    OK(ops_embed(m, NULL, 2, bad, y));
    FAILS(ops_reset(m), BAD_INDEX, "an earlier call failed");
    OK(ops_embed(m, NULL, 2, bad, y));
    ops_array_free(m, array_of(row, 4)); /* The caller waits for the device in a way of its own. */
    FAILS(ops_embed(m, NULL, 2, good, y), BAD_INDEX, "not run, since an earlier call failed");
  }
  OK(ops_embed(m, NULL, 2, good, y));
  OK(ops_array_download(m, NULL, row, y, sizeof row));
  REQUIRE(row[1] == 3 * WIDTH + 1 && row[WIDTH] == (WORDS - 1) * WIDTH);
  FREE(good, bad, y);
}

static void bad_devices(void) {
  ops_close(m), m = NULL;
  const char *unknown[] = {"", "tpu", "cuda:", "cuda:-1", "cuda:99999999999", "cpu:0:0", "%s%n"};
  for (size_t i = 0; i < sizeof unknown / sizeof *unknown; i++)
    FAILS(ops_open(&m, unknown[i], weights), INVALID_ARGUMENT, "unknown device");
  FAILS(ops_open(&m, "cpu:1", weights), DEVICE_ERROR, "cpu:1 is not available: this machine has 1 cpu device");
  FAILS(ops_open(&m, "cuda:2", weights), DEVICE_ERROR, "this machine has 2 cuda devices");
  const char *best[] = {"cuda:0", "rocm:0", "cpu"};
  for (int i = 0; i < 3; i++) {
    OK(ops_open(&m, i ? "auto" : NULL, weights));
    REQUIRE(!strcmp(ops_device_name(m), best[i]));
    ops_close(m), m = NULL;
    if (i) strcpy(mock.chip, "gfx1100");
    else mock.capability = 75;
  }
  FAILS(ops_open(&m, "cuda", weights), DEVICE_ERROR,
        "the device is an sm_75, and the bundle has code only for cuda:sm_80");
  FAILS(ops_open(&m, "rocm:1", weights), DEVICE_ERROR, "the device is a gfx1100");
  mock.is_missing = 1;
  FAILS(ops_open(&m, "cuda", weights), DEVICE_ERROR, "libcuda.so.1 is not installed");
  FAILS(ops_open(&m, "rocm", weights), DEVICE_ERROR, "libamdhip64.so is not installed");
  setenv("OPGEN_NUM_THREADS", "many", 1);
  FAILS(ops_open(&m, "cpu", weights), INVALID_ARGUMENT, "OPGEN_NUM_THREADS");
  REQUIRE(!m);
}

/* The test has made these files. */
static void bad_weights(void) {
  ops_close(m), m = NULL;
  const char *cases[][2] = {{NULL, "cannot be null"}, {"absent", "absent: No such file"},
                            {".", "not a file"},      {"empty", "cut short"},
                            {"header", "cut short"},  {"short", "cut short"},
                            {"long", "too long"},     {"other/ops.safetensors", "another model"},
                            {"text", "another model"}};
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
    FAILS(ops_open(&m, device, cases[i][0]), BAD_WEIGHTS, cases[i][1]);
  OK(ops_open(&m, device, "flipped"));
  FAILS(ops_verify(m), BAD_WEIGHTS, "does not match its checksum");
}

static void repeated_calls(void) {
  float *x = ramp(4096 * WIDTH, 1), *y = ramp(4096 * WIDTH, 1), *z = ramp(4096 * WIDTH, 1),
        *first = ramp(4096 * WIDTH, 1);
  OK(ops_set_threads(m, 1));
  OK(ops_deep(m, NULL, 4096, x, first));
  OK(ops_set_threads(m, 3));
  long before = 0, on_device = 0, waits = 0;
  for (int turn = 0; turn < 8; turn++) {
    if (turn == 1) before = allocations, on_device = mock.allocations, waits = mock.waits;
    OK(ops_softmax(m, NULL, 7, 100, x, y));
    OK(ops_polynomials(m, NULL, 100, x, y, z));
    OK(ops_deep(m, NULL, 5, x, z));
    OK(ops_deep(m, NULL, 4096, x, y));
  }
  REQUIRE(allocations == before && mock.allocations == on_device && mock.waits == waits);
  REQUIRE(!is_queued() || (mock.graphs_built == 2 && mock.graph_launches == 10));
  REQUIRE(are_equal(NULL, y, first, 4096 * WIDTH));
  /* More plans and more addresses than are kept. */
  for (int turn = 0; turn < 40; turn++) OK(ops_deep(m, NULL, 2 + turn, x, z + turn % 7 * WIDTH));
  for (int turn = 0; turn < 30; turn++) OK(ops_deep(m, NULL, 9, x, z + turn / 5 * WIDTH));
  OK(ops_deep(m, NULL, 9, x, y));
  REQUIRE(are_equal(NULL, y, z + 5 * WIDTH, 9 * WIDTH));
  FREE(x, y, z, first);
}

static int whole_life(void) {
  void *x = NULL, *y = NULL;
  int error = ops_open(&m, device, weights);
  if (!error) error = ops_array_allocate(m, 4 * 4096 * WIDTH, &x);
  if (!error) error = ops_array_allocate(m, 4 * 4096 * WIDTH, &y);
  if (!error) memset(x, 0, 4 * 4096 * WIDTH);
  for (int turn = 0; turn < 6 && !error; turn++) error = ops_deep(m, NULL, turn < 5 ? 2 : 4096, x, y);
  if (!error) error = ops_polynomials(m, NULL, 4, x, y, (float *)y + 4);
  REQUIRE(!error ||
          (error == OPGEN_OUT_OF_MEMORY && (strstr(ops_error(m), "memory") || strstr(ops_error(m), "MEMORY"))));
  if (error && y) OK(ops_deep(m, NULL, 2, x, y));
  ops_array_free(m, x), ops_array_free(m, y);
  ops_close(m), m = NULL;
  REQUIRE(!mock.live);
  return error;
}

/* Each allocation fails in turn. The sanitizer looks for leaks at the end. */
static void too_little_memory(void) {
  for (long n = 1; n <= 8; n++) {
    failing_allocation = n;
    FAILS(ops_verify(m), OUT_OF_MEMORY, "memory");
  }
  ops_close(m), m = NULL;
  _Atomic long *counters[] = {&failing_allocation, &mock.failing_call};
  for (int i = 0; i < 1 + is_queued(); i++) {
    long failures = 0;
    for (long n = 1; !*counters[i]; n++) {
      *counters[i] = n;
      failures += whole_life() != 0;
    }
    *counters[i] = 0;
    REQUIRE(failures >= 5);
  }
}

static void *with_own_handle(void *shared) {
  if (!(m = shared)) OK(ops_open(&m, device, weights));
  OK(ops_set_threads(m, 3));
  float *x = ramp(4096 * WIDTH, 1), *first = ramp(4096 * WIDTH, 0), *y = ramp(4096 * WIDTH, 0);
  for (int turn = 0; turn < 6; turn++) {
    OK(ops_deep(m, NULL, 4096, x, turn ? y : first));
    if (turn == 3) usleep(5000); /* So that the pool's threads fall asleep. */
    REQUIRE(!turn || are_equal(NULL, y, first, 4096 * WIDTH));
  }
  FREE(x, first, y);
  if (!shared) ops_close(m);
  return NULL;
}

static void threads(void) {
  pthread_t others[4];
  for (int i = 0; i < 4; i++) OK(pthread_create(&others[i], NULL, with_own_handle, i % 2 ? m : NULL));
  for (int i = 0; i < 4; i++) OK(pthread_join(others[i], NULL));
}

static void forking(void) {
  int status;
  with_own_handle(m);
  if (!fork()) alarm(60), with_own_handle(m), ops_close(m), _exit(0);
  REQUIRE(wait(&status) > 0 && !status);
  with_own_handle(m);
}

/* Calls on different streams, and captured graphs, run at the same time. */
static void streams(void) {
  enum { COUNT = 70, SIZE = 8 * WIDTH };
  void *stream[COUNT], *graph[2];
  float *x = ramp(SIZE + 4 * COUNT, 1), *wanted = ramp(COUNT * SIZE, 0), *y = ramp(COUNT * SIZE, 0);
  for (int i = 0; i < COUNT; i++)
    OK(cuStreamCreate(&stream[i], 1) || ops_deep(m, NULL, 8, x + 4 * i, wanted + i * SIZE));
  OK(ops_synchronize(m, NULL));
  long waits = mock.waits;
  for (int i = 0; i < COUNT; i++) {
    OK(ops_deep(m, stream[i], 8, x + 4 * i, y + i * SIZE));
    REQUIRE(i > 60 || (mock.waits == waits && mock_queued() >= 8 * i));
  }
  OK(ops_reset(m));
  REQUIRE(!memcmp(y, wanted, 4 * COUNT * SIZE));

  OK(ops_polynomials(m, NULL, WIDTH, x, wanted + 2 * SIZE, wanted + 3 * SIZE));
  for (int i = 0; i < 2; i++) {
    OK(cuStreamBeginCapture_v2(stream[0], 0));
    for (int turn = 0; turn < 5; turn++) OK(ops_deep(m, stream[0], 8, x + 4 * i, y + i * SIZE));
    if (i) OK(ops_polynomials(m, stream[0], WIDTH, x, y + 2 * SIZE, y + 3 * SIZE));
    if (i) OK(ops_polynomials(m, stream[0], 4, x, y + 4 * SIZE, y + 5 * SIZE));
    FAILS(ops_synchronize(m, stream[0]), INVALID_ARGUMENT, "capture");
    OK(cuStreamEndCapture(stream[0], &graph[i]));
  }
  float *large = ramp(4096 * WIDTH, 1);
  OK(ops_deep(m, stream[0], 4096, large, large) || ops_reset(m));
  memset(y, 0, 4 * COUNT * SIZE);
  OK(cuGraphLaunch(graph[0], stream[1]) || cuGraphLaunch(graph[1], stream[2]) || ops_reset(m));
  REQUIRE(!memcmp(y, wanted, 4 * (2 * SIZE + WIDTH)) && !memcmp(y + 3 * SIZE, wanted + 3 * SIZE, 4 * WIDTH));
  OK(cuGraphDestroy(graph[0]) || cuGraphDestroy(graph[1]));
  for (int i = 0; i < COUNT; i++) OK(cuStreamDestroy_v2(stream[i]));

  mock.launch_status = 719;
  FAILS(ops_softmax(m, NULL, 1, 3, x, y), DEVICE_ERROR, "a launch failed: the mock's reason (MOCK)");
  mock.launch_status = 0;
  FREE(x, wanted, y, large);
}

int main(int count, char **words) {
#define NAMED(scenario) \
  {                     \
    #scenario, scenario \
  }
  static const struct {
    const char *name;
    void (*run)(void);
  } scenarios[] = {NAMED(results),     NAMED(bad_arguments),  NAMED(bad_index),         NAMED(bad_devices),
                   NAMED(bad_weights), NAMED(repeated_calls), NAMED(too_little_memory), NAMED(threads),
                   NAMED(forking),     NAMED(streams)};
  REQUIRE(count == 4);
  device = words[2], weights = words[3];
  size_t i = 0;
  while (strcmp(scenarios[i].name, words[1])) i++;
  OK(ops_open(&m, device, weights));
  scenarios[i].run();
  ops_close(m);
  REQUIRE(!mock.live && !mock_thread_state());
  return 0;
}
