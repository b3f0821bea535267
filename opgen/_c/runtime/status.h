/* What the functions of every bundle return. */
#ifndef OPGEN_STATUS_H
#define OPGEN_STATUS_H
enum {
  OPGEN_OK = 0,
  OPGEN_INVALID_ARGUMENT = 1, /* An extent is out of range, or a pointer is null or misaligned. Nothing has run. */
  OPGEN_UNIMPLEMENTED = 2,    /* The call makes sense, but is too large for the device or needs what it lacks. */
  OPGEN_DEVICE_ERROR = 3,     /* The device or its driver is missing, runs none of the targets, or has failed. */
  OPGEN_OUT_OF_MEMORY = 4,    /* On the host or on the device. */
  OPGEN_BAD_WEIGHTS = 5,      /* Their file is missing, cut short, damaged, or another model's. */
  OPGEN_BAD_INDEX = 6,        /* A kernel found an index or a label out of bounds. */
  OPGEN_BAD_VALUE = 7,        /* A kernel found another value that its operation does not take. */
  OPGEN_WRONG_RESULT = 8,     /* A stored case failed. */
  OPGEN_UNCHECKED = 9         /* No stored case failed, but some program has none that could. */
};
#endif
