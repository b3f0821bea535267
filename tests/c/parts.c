/* Parts of the runtime, for test_parts.py to call by themselves. It appends the table `expressions`. */
#include "images.c"
#include "numbers.c"
#include "vulkan_pipelines.c"

int og_fail(Handle *h, int error, const char *format, ...) { return h || format ? error : 0; }
int og_no_memory(Handle *h) { return !h; }
int og_check_vulkan(Handle *h, VkResult result, const char *action) { return h || action ? result : 0; }
const Image og_images[1];

void unpack(const char *data, uint32_t stored, uint32_t bytes, char *out) {
  char *unpacked = og_unpack(&(Image){data, stored, bytes});
  memcpy(out, unpacked, bytes);
  free(unpacked);
}

size_t with_subnormals(const uint32_t *code, size_t words, unsigned widths, uint32_t *out) {
  return keep_subnormals(code, words, widths, out);
}

/* Gives 0 for a whole number, 1 for a real one, and 2 if it is too large. */
int evaluate(Number number, const int64_t *extents, void *integer, double *fraction) {
  static Known known[1 << 14];
  static Handle h = {.known = known};
  og_set_extents(&h, extents);
  Value value = value_of(&h, number);
  memcpy(integer, &value.whole, sizeof value.whole);
  *fraction = value.real;
  return h.overflowed ? 2 : value.is_real;
}
