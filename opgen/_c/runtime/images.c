/* Unpacking a kernel's code, which is deflated (RFC 1951) to keep the program small. No zlib need be installed. */
#include "runtime.h"

#include <stdlib.h>
#include <string.h>

enum { LONGEST_CODE = 15, SYMBOLS = 288, DISTANCES = 32, END_OF_BLOCK = 256 };

/* Beyond its end it gives zeros. */
typedef struct {
  const unsigned char *data;
  size_t at, bytes;
} Bits;
/* Canonical: the symbols in the order of their codes, and how many codes have each length. */
typedef struct {
  uint16_t symbols[SYMBOLS], counts[LONGEST_CODE + 1];
} Code;

static unsigned take(Bits *in, unsigned count) {
  unsigned value = 0;
  for (unsigned i = 0; i < count; i++, in->at++)
    if (in->at / 8 < in->bytes) value |= (in->data[in->at / 8] >> in->at % 8 & 1u) << i;
  return value;
}

static void make_code(Code *code, const unsigned char *lengths, unsigned count) {
  memset(code, 0, sizeof *code);
  for (unsigned length = 1, next = 0; length <= LONGEST_CODE; length++)
    for (unsigned symbol = 0; symbol < count; symbol++)
      if (lengths[symbol] == length) code->symbols[next++] = (uint16_t)symbol, code->counts[length]++;
}

static unsigned take_symbol(Bits *in, const Code *code) {
  for (unsigned length = 1, rank = 0, shorter = 0; length <= LONGEST_CODE; length++) {
    rank = 2 * rank + take(in, 1);
    if (rank < code->counts[length]) return code->symbols[shorter + rank];
    rank -= code->counts[length];
    shorter += code->counts[length];
  }
  return END_OF_BLOCK;
}

static void fixed_codes(Code *literals, Code *distances) {
  unsigned char lengths[SYMBOLS];
  for (unsigned i = 0; i < SYMBOLS; i++) lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : 8;
  make_code(literals, lengths, SYMBOLS);
  make_code(distances, memset(lengths, 5, DISTANCES), DISTANCES);
}

static void take_codes(Bits *in, Code *literals, Code *distances) {
  static const unsigned char order[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
  unsigned char lengths[SYMBOLS + DISTANCES] = {0};
  unsigned literal_count = 257 + take(in, 5), distance_count = 1 + take(in, 5), listed = 4 + take(in, 4);
  for (unsigned i = 0; i < listed; i++) lengths[order[i]] = (unsigned char)take(in, 3);
  make_code(literals, lengths, LENGTH(order));
  for (unsigned i = 0, total = literal_count + distance_count; i < total;) {
    unsigned symbol = take_symbol(in, literals), length = symbol < 16 ? symbol : symbol == 16 && i ? lengths[i - 1] : 0;
    unsigned repeats = symbol < 16 ? 1 : symbol < 18 ? 3 + take(in, symbol - 14) : 11 + take(in, 7);
    while (repeats-- && i < total) lengths[i++] = (unsigned char)length;
  }
  make_code(literals, lengths, literal_count);
  make_code(distances, lengths + literal_count, distance_count);
}

/* Lengths and distances are written as floats are, with so many bits of the fraction in the symbol. */
static size_t take_number(Bits *in, unsigned symbol, unsigned fraction_bits) {
  unsigned one = 1u << fraction_bits;
  if (symbol < one) return symbol;
  unsigned extra = (symbol / one - 1) % 16;
  return ((one + symbol % one) << extra) + take(in, extra);
}

static size_t inflate_block(Bits *in, char *out, size_t at, size_t bytes) {
  Code literals, distances;
  unsigned kind = take(in, 2);
  if (!kind) {
    in->at += -in->at % 8;
    size_t length = take(in, 32) & 0xffff;
    while (length-- && at < bytes) out[at++] = (char)take(in, 8);
    return at;
  }
  if (kind == 1) fixed_codes(&literals, &distances);
  else take_codes(in, &literals, &distances);
  for (unsigned symbol; (symbol = take_symbol(in, &literals)) != END_OF_BLOCK && at < bytes;) {
    if (symbol < END_OF_BLOCK) {
      out[at++] = (char)symbol;
      continue;
    }
    size_t length = symbol == 285 ? 258 : 3 + take_number(in, symbol - 257, 2);
    size_t distance = 1 + take_number(in, take_symbol(in, &distances), 1);
    for (; length-- && distance <= at && at < bytes; at++) out[at] = out[at - distance];
  }
  return at;
}

/* A copy for the caller to free, with a zero after it, since PTX is text. Null if there is no memory. */
char *og_unpack(const Image *image) {
  char *out = calloc((size_t)image->bytes + 1, 1);
  if (!out) return NULL;
  if (image->stored == image->bytes) return memcpy(out, image->data, image->bytes);
  Bits in = {(const unsigned char *)image->data, 0, image->stored};
  bool is_last = false;
  for (size_t at = 0; !is_last && in.at / 8 < in.bytes;) {
    is_last = take(&in, 1);
    at = inflate_block(&in, out, at, image->bytes);
  }
  return out;
}
