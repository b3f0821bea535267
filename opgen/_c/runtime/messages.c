/* The text that goes with an error code. */
#include "runtime.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char without_handle[MESSAGE_BYTES];

/* An argument may be the message itself. */
int og_fail(Handle *h, int error, const char *format, ...) {
  char text[MESSAGE_BYTES];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  strcpy(h ? h->message : without_handle, text);
  return error;
}

/* Says where the latest error happened. */
int og_blame(Handle *h, int error, const char *format, ...) {
  char place[MESSAGE_BYTES / 2];
  va_list values;
  va_start(values, format);
  vsnprintf(place, sizeof place, format, values);
  va_end(values);
  return og_fail(h, error, "%s: %s", place, h->message);
}

int og_blame_call(Handle *h, int error, const Program *program, const int64_t *extents) {
  char text[MESSAGE_BYTES / 4] = "";
  for (uint32_t i = 0; i < program->extents.count; i++) {
    size_t used = strlen(text);
    const char *name = og_bundle.extents[program->extents.first + i].name;
    snprintf(text + used, sizeof text - used, "%s%s=%" PRId64, i ? ", " : " at ", name, extents[i]);
  }
  return og_blame(h, error, "%s%s", program->name, text);
}

int og_no_memory(Handle *h) { return og_fail(h, OPGEN_OUT_OF_MEMORY, "the host is out of memory"); }

int og_no_handle(void) { return og_fail(NULL, OPGEN_INVALID_ARGUMENT, "the handle is null"); }

int og_no_device(Handle *h, unsigned devices) {
  const char *plural = devices == 1 ? "" : "s";
  return og_fail(h, OPGEN_DEVICE_ERROR, "this machine has %u %s device%s", devices, h->launcher->kind, plural);
}

int og_no_target(Handle *h, const char *device) {
  og_fail(h, 0, "%s, and the bundle has code only for", device);
  for (uint32_t i = 0; i < og_bundle.count.targets; i++)
    og_fail(h, 0, "%s%s %s:%s", h->message, i ? "," : "", og_bundle.targets[i].kind, og_bundle.targets[i].chip);
  return OPGEN_DEVICE_ERROR;
}

const char *og_error(const Handle *h) { return h ? h->message : without_handle; }
