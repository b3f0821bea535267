/* The host processor. A kernel is a small ELF library without imports, and a call blocks. */
#include "runtime.h"

#include <elf.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

/* Version 6 of IREE's executable_library.h, as far as it is needed. */
enum { LIBRARY_VERSION = 6 };
typedef struct {
  const void *constants_and_imports[4];
  uint64_t processor[8];
} Environment;
typedef struct {
  uint32_t size_x, size_y;
  uint16_t size_z, constant_count;
  uint32_t count_x, count_y;
  uint16_t count_z;
  uint8_t concurrency, binding_count;
  const uint32_t *constants;
  const Memory *bindings;
  const size_t *lengths;
} Dispatch;
typedef struct {
  uint32_t x, y;
  uint16_t z, reserved;
  uint32_t processor;
  void *memory;
  uint32_t bytes;
} Workgroup;
typedef int Entry(const Environment *, const Dispatch *, const Workgroup *);
typedef struct {
  const void *header;
  struct {
    uint32_t count;
    const void *names;
  } imports;
  struct {
    uint32_t count;
    Entry *const *entries;
  } exports;
} Library;
typedef const Library *Query(uint32_t version, const Environment *);

typedef struct {
  char *start;
  size_t bytes;
  const Library *library;
} Mapping;
typedef struct {
  Mapping *mappings; /* For each image, once a call has needed it. */
  Pool *pool;
  Memory arena;
  uint64_t arena_bytes;
  uint32_t status[STATUS_BYTES / 4];
} Cpu;
typedef struct {
  Entry *entry;
  Dispatch dispatch;
} Job;

enum { DEFAULT_MOST_THREADS = 64 };
static const Environment environment;

#ifdef __x86_64__
/* The levels of the x86-64 psABI. The system must also save the wide registers. */
static const char *const *levels(void) {
  static const char *const best_first[] = {"x86-64-v4", "x86-64-v3", "x86-64-v2", NULL};
  unsigned basic = 0, newer = 0, extended = 0, saved = 0, a, b, c, d;
  __get_cpuid(1, &a, &b, &basic, &d);
  __get_cpuid_count(7, 0, &a, &newer, &c, &d);
  __get_cpuid(0x80000001, &a, &b, &extended, &d);
  if (basic & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
#define HAS(word, bits) (((word) & (bits)) == (bits))
  bool v2 = HAS(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT);
  bool v3 = v2 && HAS(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) && HAS(newer, bit_AVX2 | bit_BMI | bit_BMI2) &&
            HAS(extended, bit_LZCNT) && HAS(saved, 0x06);
  bool v4 = v3 && HAS(newer, (unsigned)(bit_AVX512F | bit_AVX512CD | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) &&
            HAS(saved, 0xe0);
  return best_first + 3 - v2 - v3 - v4;
}
enum { RELATIVE = R_X86_64_RELATIVE };
#elif defined(__aarch64__)
static const char *const *levels(void) {
  static const char *const only[] = {"aarch64", NULL};
  return only;
}
enum { RELATIVE = R_AARCH64_RELATIVE };
#else
#error "opgen has kernels for x86-64 and aarch64 processors"
#endif

static int read_threads(Handle *h) {
  const char *setting = getenv("OPGEN_NUM_THREADS");
  char *end = NULL;
  long threads = setting ? strtol(setting, &end, 10) : (long)smaller(og_usable_cores(), DEFAULT_MOST_THREADS);
  if (setting && (*end || threads < 1 || threads > MAX_THREADS))
    return og_fail(h, OPGEN_INVALID_ARGUMENT, "OPGEN_NUM_THREADS is \"%s\", but must be from 1 to %d", setting,
                   MAX_THREADS);
  h->threads = (unsigned)threads;
  return 0;
}

static int cpu_open(Handle *h, unsigned number, unsigned *devices) {
  if (number >= (*devices = 1)) return og_no_device(h, 1);
  const char *const *best = levels();
  for (const char *const *level = best; *level && !h->target; level++)
    for (uint32_t i = 0; i < og_bundle.count.targets; i++)
      if (!strcmp(og_bundle.targets[i].chip, *level)) h->target = &og_bundle.targets[i];
  if (!h->target) {
    og_fail(h, 0, "this processor's features are those of %s", *best ? *best : "plain x86-64");
    return og_no_target(h, h->message);
  }
  TRY(read_threads(h));
  Cpu *cpu = h->device = calloc(1, sizeof *cpu);
  if (!cpu || !(cpu->mappings = calloc(og_bundle.count.images + 1, sizeof *cpu->mappings))) return og_no_memory(h);
  h->status = cpu->status;
  h->memories[STATUS] = (Memory)cpu->status;
  return 0;
}

static void cpu_close(Handle *h) {
  Cpu *cpu = h->device;
  og_pool_close(cpu->pool);
  for (uint32_t i = 0; cpu->mappings && i < og_bundle.count.images; i++)
    if (cpu->mappings[i].start) munmap(cpu->mappings[i].start, cpu->mappings[i].bytes);
  free(cpu->mappings);
  free((void *)cpu->arena);
  free(cpu);
}

/* Gives the address of the library's one symbol, or 0 if it needs more of a loader than this. */
static uintptr_t link_library(char *start, const Elf64_Dyn *dynamic) {
  uint64_t tags[DT_NUM] = {0};
  for (; dynamic->d_tag != DT_NULL; dynamic++)
    if (dynamic->d_tag < DT_NUM) tags[dynamic->d_tag] = dynamic->d_un.d_val;
  const Elf64_Rela *relocations = (const void *)(start + tags[DT_RELA]);
  for (size_t i = 0; i < tags[DT_RELASZ] / sizeof *relocations; i++) {
    if (ELF64_R_TYPE(relocations[i].r_info) != RELATIVE) return 0;
    char *address = start + relocations[i].r_addend;
    memcpy(start + relocations[i].r_offset, &address, sizeof address);
  }
  const Elf64_Sym *symbol = (const Elf64_Sym *)(const void *)(start + tags[DT_SYMTAB]) + 1;
  bool is_query = !strcmp(start + tags[DT_STRTAB] + symbol->st_name, "iree_hal_executable_library_query");
  return is_query && !tags[DT_JMPREL] ? (uintptr_t)start + symbol->st_value : 0;
}

/* The C library's loader would need a file for each. No memory is ever both writable and executable. */
static int map_library(Handle *h, const char *file, Mapping *mapping) {
  const Elf64_Ehdr *header = (const void *)file;
  const Elf64_Phdr *segments = (const void *)(file + header->e_phoff), *end = segments + header->e_phnum;
  uint64_t dynamic = 0, writable = 0, constant = 0;
  for (const Elf64_Phdr *it = segments; it < end; it++) {
    if (it->p_type == PT_LOAD) mapping->bytes = it->p_vaddr + it->p_memsz; /* They come in rising order. */
    if (it->p_type == PT_LOAD && it->p_flags & PF_W) writable += it->p_memsz;
    if (it->p_type == PT_GNU_RELRO) constant = it->p_memsz;
    if (it->p_type == PT_DYNAMIC) dynamic = it->p_vaddr;
  }
  char *start = mmap(NULL, mapping->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return og_no_memory(h);
  for (const Elf64_Phdr *it = segments; it < end; it++)
    if (it->p_type == PT_LOAD) memcpy(start + it->p_vaddr, file + it->p_offset, it->p_filesz);
  uintptr_t query = writable <= constant ? link_library(start, (const void *)(start + dynamic)) : 0;
  __builtin___clear_cache(start, start + mapping->bytes);
  int refusal = mprotect(start, mapping->bytes, PROT_READ | PROT_EXEC) ? errno : 0;
  if (query && !refusal && (mapping->library = ((Query *)query)(LIBRARY_VERSION, &environment))) {
    mapping->start = start;
    return 0;
  }
  munmap(start, mapping->bytes);
  return og_fail(h, OPGEN_DEVICE_ERROR, "a kernel does not load: %s",
                 refusal ? strerror(refusal) : "its form is unknown");
}

static int load(Handle *h, uint32_t image) {
  char *file = og_unpack(&og_images[image]);
  int error = file ? map_library(h, file, &((Cpu *)h->device)->mappings[image]) : og_no_memory(h);
  free(file);
  return error;
}

static int cpu_allocate(Handle *h, uint64_t bytes, Memory *memory) {
  *memory = (Memory)aligned_alloc(ALIGNMENT, aligned(bytes + !bytes));
  return *memory ? 0 : og_fail(h, OPGEN_OUT_OF_MEMORY, "the host has no memory for %.0f more bytes", (double)bytes);
}

static void cpu_release(Handle *h, Memory memory) {
  (void)h;
  free((void *)memory);
}

static int cpu_upload(Handle *h, void *stream, Memory memory, uint64_t offset, const void *data, uint64_t bytes) {
  (void)h, (void)stream;
  if (data) memcpy((void *)(memory + offset), data, bytes);
  else memset((void *)(memory + offset), 0, bytes);
  return 0;
}

static void run_groups(void *argument, uint32_t first, uint32_t end) {
  const Job *job = argument;
  for (Workgroup it = {.x = first}; it.x < end; it.x++) job->entry(&environment, &job->dispatch, &it);
}

/* All that can fail comes before the first step, which may already change the state. */
static int prepare(Handle *h, Cpu *cpu, const Plan *plan) {
  for (size_t i = 0; i < plan->launches.count; i++) {
    uint32_t kernel = plan->launches.items[i].kernel, image = kernel == NONE ? NONE : og_bundle.kernels[kernel].image;
    if (image != NONE && !cpu->mappings[image].start) TRY(load(h, image));
  }
  if (plan->arena_bytes <= cpu->arena_bytes) return 0;
  uint64_t roomy = cpu->arena_bytes + cpu->arena_bytes / 2; /* For extents that grow from call to call. */
  free((void *)cpu->arena);
  cpu->arena_bytes = 0;
  if (roomy < plan->arena_bytes || cpu_allocate(h, roomy, &cpu->arena))
    TRY(cpu_allocate(h, roomy = plan->arena_bytes, &cpu->arena));
  cpu->arena_bytes = roomy;
  return 0;
}

static int cpu_play(Handle *h, Plan *plan, void *stream) {
  (void)stream;
  Cpu *cpu = h->device;
  TRY(prepare(h, cpu, plan));
  h->memories[ARENA] = cpu->arena;
  h->memories[TABLES] = (Memory)plan->tables.items;
  Pool *pool = plan->is_parallel && h->threads > 1 ? cpu->pool = og_pool_with(cpu->pool, h->threads) : NULL;
  for (const Launch *it = plan->launches.items; it < plan->launches.items + plan->launches.count; it++) {
    const Place *places = &plan->places.items[it->places.first];
    Memory bindings[MAX_BINDINGS];
    size_t lengths[MAX_BINDINGS];
    for (uint32_t i = 0; i < it->places.count; i++) {
      bindings[i] = h->memories[places[i].memory] + places[i].offset;
      lengths[i] = places[i].bytes;
    }
    if (it->kernel == NONE) {
      memmove((void *)(h->memories[places[1].memory] + places[1].offset),
              (void *)(h->memories[places[0].memory] + places[0].offset), places->bytes);
      continue;
    }
    const Kernel *kernel = &og_bundle.kernels[it->kernel];
    Job job = {cpu->mappings[kernel->image].library->exports.entries[kernel->ordinal],
               {1, 1, 1, (uint16_t)it->constants.count, it->groups, 1, 1, 1, (uint8_t)it->places.count,
                &plan->constants.items[it->constants.first], bindings, lengths}};
    if (pool && it->groups > 1) og_pool_run(pool, run_groups, &job, it->groups);
    else run_groups(&job, 0, it->groups);
  }
  return 0;
}

const Launcher og_cpu = {.kind = "cpu",
                         .shares_memory = true,
                         .open = cpu_open,
                         .close = cpu_close,
                         .allocate = cpu_allocate,
                         .release = cpu_release,
                         .upload = cpu_upload,
                         .play = cpu_play};
