/* The weights' file, which is mapped and not read, and the blocks of memory that hold weights and state. */
#include "runtime.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* zlib's CRC-32. */
uint32_t og_crc(const char *data, uint64_t bytes) {
  uint32_t table[256], crc = UINT32_MAX;
  for (uint32_t byte = 0; byte < 256; byte++) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
  }
  for (uint64_t i = 0; i < bytes; i++) crc = crc >> 8 ^ table[(crc ^ (unsigned char)data[i]) & 255];
  return ~crc;
}

static int cannot_read(Handle *h, const char *path) {
  int error = errno == ENOMEM ? OPGEN_OUT_OF_MEMORY : OPGEN_BAD_WEIGHTS;
  return og_fail(h, error, "cannot read the weights in %s: %s", path, strerror(errno));
}

static int check_contents(Handle *h, const char *path, const char *file, uint64_t bytes) {
  uint64_t header_bytes = og_bundle.header_bytes, stated = header_bytes - 8;
  bool is_foreign = bytes >= header_bytes ? og_crc(file, header_bytes) != og_bundle.header_crc
                                          : bytes >= 8 && memcmp(file, &stated, 8);
  if (is_foreign)
    return og_fail(h, OPGEN_BAD_WEIGHTS, "%s belongs to another model, or was not written with this code", path);
  if (bytes == og_bundle.file_bytes) return 0;
  const char *fault = bytes < og_bundle.file_bytes ? "cut short" : "too long";
  const char *text = "%s is %s: it has %" PRIu64 " bytes, and the weights take %" PRIu64;
  return og_fail(h, OPGEN_BAD_WEIGHTS, text, path, fault, bytes, og_bundle.file_bytes);
}

static int map_file(Handle *h, const char *path, int descriptor) {
  struct stat facts;
  if (fstat(descriptor, &facts)) return cannot_read(h, path);
  if (!S_ISREG(facts.st_mode)) return og_fail(h, OPGEN_BAD_WEIGHTS, "%s is not a file, so it cannot be mapped", path);
  size_t bytes = (size_t)facts.st_size;
  void *file = bytes ? mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0) : NULL;
  if (file == MAP_FAILED) return cannot_read(h, path);
  int error = check_contents(h, path, file, bytes);
  if (!error) h->file = file;
  else if (file) munmap(file, bytes);
  return error;
}

int og_map_weights(Handle *h, const char *path) {
  if (!og_bundle.file_bytes) return 0;
  if (!path) return og_fail(h, OPGEN_BAD_WEIGHTS, "the bundle has weights, so the path of their file cannot be null");
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return cannot_read(h, path);
  int error = map_file(h, path, descriptor);
  close(descriptor);
  return error;
}

static bool is_mapped(Handle *h, const Block *block) { return h->launcher->shares_memory && !block->is_state; }

int og_make_blocks(Handle *h, bool is_state) {
  for (uint32_t i = 0; i < og_bundle.count.blocks; i++) {
    const Block *it = &og_bundle.blocks[i];
    Memory *memory = &h->memories[FIRST_BLOCK + i];
    if (it->is_state != is_state) continue;
    if (is_mapped(h, it)) *memory = (Memory)h->file + it->start;
    else TRY(h->launcher->allocate(h, it->bytes, memory));
    if (!is_state && !is_mapped(h, it))
      TRY(h->launcher->upload(h, OWN_STREAM, *memory, 0, h->file + it->start, it->bytes));
  }
  return is_state ? og_restore_state(h) : 0;
}

void og_release_blocks(Handle *h, bool is_state) {
  for (uint32_t i = 0; i < og_bundle.count.blocks; i++) {
    Memory *memory = &h->memories[FIRST_BLOCK + i];
    if (og_bundle.blocks[i].is_state != is_state) continue;
    if (*memory && !is_mapped(h, &og_bundle.blocks[i])) h->launcher->release(h, *memory);
    *memory = 0;
  }
}

int og_restore_state(Handle *h) {
  for (uint32_t i = 0; i < og_bundle.count.blocks; i++)
    if (og_bundle.blocks[i].is_state)
      TRY(h->launcher->upload(h, OWN_STREAM, h->memories[FIRST_BLOCK + i], 0, NULL, og_bundle.blocks[i].bytes));
  for (uint32_t i = 0; i < og_bundle.count.residents; i++) {
    const Resident *it = &og_bundle.residents[i];
    if (it->initial == NONE) continue;
    const char *initial = h->file + og_bundle.weights[it->initial].start;
    TRY(h->launcher->upload(h, OWN_STREAM, h->memories[FIRST_BLOCK + it->block], it->offset, initial, it->bytes));
  }
  return 0;
}
