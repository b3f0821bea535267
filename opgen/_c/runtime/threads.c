/* A pool of threads that spin for a while after their work, and then sleep. The caller works too. */
#include "runtime.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Long enough to last from one step of a model to the next, and from token to token. */
#define SPIN_SECONDS 500e-6
/* A kernel takes up to 128 KiB, which is all that some C libraries would give. */
enum { STACK_BYTES = 4 << 20, CACHE_LINE = 64 };

struct Pool {
  /* Whoever takes a part of `unclaimed` may read the job, until it has added that part to `done`. */
  _Alignas(CACHE_LINE) atomic_uint unclaimed;
  _Alignas(CACHE_LINE) atomic_uint done;
  _Alignas(CACHE_LINE) atomic_uint wakings, sleepers;
  atomic_bool is_awaited, is_closing;
  Work *work;
  void *job;
  uint32_t count;
  unsigned threads, started;
  pid_t process;
  pthread_t *workers;
};

static void sleep_while(atomic_uint *word, unsigned value) {
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, 0, 0, 0);
}
static void wake(atomic_uint *word, unsigned count) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, count, 0, 0, 0); }

double og_seconds(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Whether the word has changed in time. Yielding lets a thread with work have the core, where there are too few. */
static bool spin_while(atomic_uint *word, unsigned value) {
  for (double end = 0; !end || og_seconds() < end; sched_yield()) {
    for (int i = 0; i < 256; i++) {
      if (atomic_load_explicit(word, memory_order_relaxed) != value) return true;
#ifdef __x86_64__
      __builtin_ia32_pause();
#else
      __asm__ volatile("yield");
#endif
    }
    if (!end) end = og_seconds() + SPIN_SECONDS;
  }
  return false;
}

/* The parts shrink towards the end, so that all threads finish together. */
static void take_parts(Pool *pool) {
  for (unsigned left; (left = atomic_load(&pool->unclaimed));) {
    unsigned part = left / (4 * pool->threads) + 1;
    if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - part)) continue;
    uint32_t count = pool->count;
    pool->work(pool->job, count - left, count - left + part);
    if (atomic_fetch_add(&pool->done, part) + part == count && atomic_load(&pool->is_awaited)) wake(&pool->done, 1);
  }
}

static void *serve(void *argument) {
  Pool *pool = argument;
  while (!atomic_load(&pool->is_closing)) {
    take_parts(pool);
    if (spin_while(&pool->unclaimed, 0)) continue;
    unsigned wakings = atomic_load(&pool->wakings);
    atomic_fetch_add(&pool->sleepers, 1);
    if (!atomic_load(&pool->unclaimed) && !atomic_load(&pool->is_closing)) sleep_while(&pool->wakings, wakings);
    atomic_fetch_sub(&pool->sleepers, 1);
  }
  return NULL;
}

void og_pool_run(Pool *pool, Work *work, void *job, uint32_t count) {
  pool->work = work;
  pool->job = job;
  pool->count = count;
  atomic_store(&pool->done, 0);
  atomic_store(&pool->unclaimed, count);
  if (atomic_load(&pool->sleepers)) atomic_fetch_add(&pool->wakings, 1), wake(&pool->wakings, count - 1);
  take_parts(pool);
  for (unsigned done; (done = atomic_load(&pool->done)) != count;) {
    if (spin_while(&pool->done, done)) continue;
    atomic_store(&pool->is_awaited, true);
    if (atomic_load(&pool->done) == done) sleep_while(&pool->done, done);
    atomic_store(&pool->is_awaited, false);
  }
}

/* A forked child has none of its parent's threads. */
void og_pool_close(Pool *pool) {
  if (!pool) return;
  atomic_store(&pool->is_closing, true);
  atomic_fetch_add(&pool->wakings, 1);
  wake(&pool->wakings, INT_MAX);
  for (unsigned i = 0; i < pool->started && pool->process == getpid(); i++) pthread_join(pool->workers[i], NULL);
  free(pool->workers);
  free(pool);
}

/* The given pool if it fits, or else a new one. Where the system has no more threads, fewer do the work. */
Pool *og_pool_with(Pool *pool, unsigned threads) {
  if (pool && pool->threads == threads && pool->process == getpid()) return pool;
  og_pool_close(pool);
  if (!(pool = aligned_alloc(CACHE_LINE, sizeof *pool))) return NULL;
  *pool = (Pool){.threads = threads, .process = getpid(), .workers = calloc(threads, sizeof(pthread_t))};
  pthread_attr_t attributes;
  if (!pool->workers || pthread_attr_init(&attributes)) return pool;
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  sigset_t all, earlier; /* The program's signals are for its own threads. */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &earlier);
  while (pool->started + 1 < threads && !pthread_create(&pool->workers[pool->started], &attributes, serve, pool))
    pool->started++;
  pthread_sigmask(SIG_SETMASK, &earlier, NULL);
  pthread_attr_destroy(&attributes);
  return pool;
}

/* The positive number after so many others in a file, or 0. No limit is written as `max` or as -1. */
static long number_in(const char *path, int skipped) {
  long number = 0;
  FILE *file = fopen(path, "re");
  for (int i = 0; file && i <= skipped; i++)
    if (fscanf(file, "%ld", &number) != 1) number = 0;
  if (file) fclose(file);
  return number > 0 ? number : 0;
}

/* Threads beyond a container's quota would only be throttled, all at once. */
unsigned og_usable_cores(void) {
  cpu_set_t allowed;
  long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
  long quota = number_in("/sys/fs/cgroup/cpu.max", 0), period = number_in("/sys/fs/cgroup/cpu.max", 1);
  if (!quota) quota = number_in("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", 0);
  if (!period) period = number_in("/sys/fs/cgroup/cpu/cpu.cfs_period_us", 0);
  if (quota && period && (quota + period - 1) / period < cores) cores = (quota + period - 1) / period;
  return cores > 1 ? (unsigned)cores : 1;
}
