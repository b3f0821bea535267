/* The bundle, as constant tables. A record names another by its place in that one's table. */
#ifndef OPGEN_TABLES_H
#define OPGEN_TABLES_H

#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

#define NONE UINT32_MAX

typedef struct {
  uint32_t first, count;
} Span;
typedef uint32_t Number; /* A place among the expressions. */

typedef enum {
  OP_WHOLE,
  OP_FLOAT,
  OP_EXTENT,
  OP_SELECT,
  OP_ADD,
  OP_MULTIPLY,
  OP_FLOOR_DIVIDE,
  OP_MINIMUM,
  OP_MAXIMUM,
  OP_LESS_EQUAL,
  OP_EQUAL,
  OP_DIVIDE,
  OP_POWER,
  OP_ENCODE,
  OP_ROUND,
  OP_BIT_LENGTH,
  OP_TWO_TO_THE,
  OP_ISQRT,
  OP_FLOOR,
  OP_REAL,
  OP_SQRT,
  OP_EXP,
  OP_LOG,
  OP_LOG2,
  OP_LOG10,
  OP_LOG1P,
  OP_EXP2,
  OP_SIN,
  OP_COS,
  OP_TANH
} Operator;
typedef enum { F64, F32, F16, BF16, F8_E5M2, F8_E4M3, SIGNED, UNSIGNED } Format;

/* A constant has its low bits in `a` and its high ones in `b`. For OP_ENCODE and OP_ROUND, `b` is a Format. */
typedef struct {
  Operator op;
  uint32_t a, b, c;
} Expression;

/* Of a list of variants or alternatives, a call takes the first that is preferred, or else the first whose guard
 * holds. If that one has an error, the call is refused. */
typedef struct {
  Number guard, preferred;
  int error;
  const char *message;
} Condition;

enum { USES_TABLE = 1, USES_CLUSTERS = 2, USES_MATRICES = 4, MAY_START_EARLY = 8 };
typedef struct {
  Condition when;
  uint32_t kernel, flags; /* The kernels of further dispatches follow the first. */
  Span counts, words;     /* The workgroups of each dispatch, and then the most that one launch may have. */
  Number workspace;
} Alternative;

/* A step without its bindings. One that has no alternatives copies: its words are the two offsets and the bytes. */
typedef struct {
  Span alternatives, words;
  uint32_t bindings;
  Number elements;
  bool is_light;
} Operation;

/* Steps number their arrays: inputs, outputs, residents, buffers. NONE is the status. */
typedef struct {
  Span operations, bindings;
} Steps;

/* One of the caller's arrays. If it `differs` from what the steps take or make, `copies` convert it. */
typedef struct {
  Span shape;
  Number bytes, differs, own_bytes;
  Steps copies;
} Passage;
typedef struct {
  Condition when;
  Span passages, residents, buffers;
  Steps steps;
} Variant;

typedef struct {
  const char *name;
  int64_t least, most;
} Extent;
typedef struct {
  const char *name;
  uint32_t alignment;
} Argument;
typedef struct {
  const char *name;
  Span extents, arguments;
  uint32_t inputs;
  Span apart, cases;
} Program;

/* Machine code, PTX or SPIR-V. It is deflated unless `stored` equals `bytes`. */
typedef struct {
  const char *data;
  uint32_t stored, bytes;
} Image;
typedef struct {
  uint32_t image;
  const char *name;
  uint32_t ordinal, threads, shared_bytes, flags;
} Kernel;
/* `variants` has a first place and a count for each program. */
typedef struct {
  const char *kind, *chip;
  uint32_t lanes;
  Span kernels, variants;
} Target;

/* Weights and state lie in a few blocks of memory. A block of weights is a stretch of their file. */
typedef struct {
  uint64_t start, bytes;
  bool is_state;
} Block;
typedef struct {
  const char *name;
  uint64_t start, bytes;
  uint32_t crc;
} Weight;
typedef struct {
  uint32_t block;
  uint64_t offset, bytes;
  uint32_t initial;
} Resident;
typedef struct {
  uint32_t word;
  int error;
  const char *message;
} Fault;

/* Element i, counted in row-major order, lies at the sum of each digit's i / divisor % extent / inner % count * stride.
 */
typedef struct {
  uint64_t divisor, extent, inner, count, stride;
} Digit;
/* An input repeats `tile`, and then gets `values` at `positions`. Those three are places in the cases' data. */
typedef struct {
  Span shape, digits;
  uint64_t size, bytes, itemsize, tile, tile_length, positions, values, count;
} CaseArray;
typedef struct {
  uint32_t array;
  Format format;
  uint64_t itemsize, field, positions, low, high, count, misses;
} Samples;
typedef struct {
  Span extents, arrays, samples;
  bool continues, is_telling;
} Case;

typedef struct Launcher Launcher;
typedef struct {
  const uint32_t *lists;
  const int64_t *integers;
  const Expression *expressions;
  const Alternative *alternatives;
  const Operation *operations;
  const Passage *passages;
  const Variant *variants;
  const Extent *extents;
  const Argument *arguments;
  const Program *programs;
  const Kernel *kernels;
  const Target *targets;
  const Block *blocks;
  const Weight *weights;
  const Resident *residents;
  const Fault *faults;
  const Digit *digits;
  const CaseArray *case_arrays;
  const Samples *samples;
  const Case *cases;
  struct {
    uint32_t expressions, operations, programs, kernels, images, targets, blocks, weights, residents, faults;
  } count;
  uint32_t most_arguments, most_arrays;
  uint64_t file_bytes, header_bytes; /* Of the weights' file, whose header names its contents by their checksums. */
  uint32_t header_crc;
  const Launcher *launchers[5]; /* Best first, up to a null one. */
} Bundle;

extern const Bundle og_bundle;
extern const Image og_images[], og_case_data;

#pragma GCC visibility pop
#endif
