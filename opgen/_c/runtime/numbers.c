/* Working out the expressions of a program. Integers have 127 bits, and one that needs more is noticed. */
#include "runtime.h"

#include <math.h>
#include <string.h>

static const struct {
  int exponent_bits, fraction_bits;
} formats[] = {[F32] = {8, 23}, [F16] = {5, 10}, [BF16] = {8, 7}, [F8_E5M2] = {5, 2}, [F8_E4M3] = {4, 3}};

/* Rounds to nearest even. As in ml_dtypes, bf16 goes by way of f32, and e4m3 has NaN in place of infinity. */
static uint64_t encode(Format format, double value) {
  uint64_t bits;
  if (format == F64) {
    memcpy(&bits, &value, sizeof bits);
    return bits;
  }
  if (format == BF16) value = og_decode(F32, encode(F32, value));
  int width = formats[format].exponent_bits, fraction = formats[format].fraction_bits, least = 2 - (1 << (width - 1));
  uint64_t sign = (uint64_t)(signbit(value) != 0) << (width + fraction);
  uint64_t beyond = format == F8_E4M3 ? 0x7f : ((UINT64_C(1) << width) - 1) << fraction;
  if (isnan(value)) return sign | beyond | UINT64_C(1) << (fraction - 1);
  if (isinf(value)) return sign | beyond;
  int exponent = value == 0 || ilogb(value) < least ? least : ilogb(value);
  bits = ((uint64_t)(exponent - least) << fraction) + (uint64_t)nearbyint(ldexp(fabs(value), fraction - exponent));
  return sign | smaller(bits, beyond);
}

double og_decode(Format format, uint64_t bits) {
  double value;
  if (format == F64) {
    memcpy(&value, &bits, sizeof value);
    return value;
  }
  int width = formats[format].exponent_bits, fraction = formats[format].fraction_bits, least = 2 - (1 << (width - 1));
  uint64_t one = UINT64_C(1) << fraction, digits = bits % one;
  int exponent = (int)(bits / one % (1u << width));
  if (format == F8_E4M3 ? (bits & 0x7f) == 0x7f : exponent == (1 << width) - 1) value = digits ? NAN : INFINITY;
  else if (exponent) value = ldexp((double)(one + digits), least + exponent - 1 - fraction);
  else value = ldexp((double)digits, least - fraction);
  return bits >> (width + fraction) ? -value : value;
}

static Value whole(Whole value) { return (Value){value, 0, false}; }
static Value real(double value) { return (Value){0, value, true}; }
static double real_of(Value it) { return it.is_real ? it.real : (double)it.whole; }
static bool is_less(Value a, Value b) { return a.is_real || b.is_real ? real_of(a) < real_of(b) : a.whole < b.whole; }
static bool is_equal(Value a, Value b) {
  return a.is_real || b.is_real ? real_of(a) == real_of(b) : a.whole == b.whole;
}

static bool fits(Handle *h, double estimate) {
  if (fabs(estimate) < 0x1.ffffp126) return true;
  h->overflowed = true;
  return false;
}

static Whole bit_length(Whole value) {
  Whole length = 0;
  for (; value; value /= 2) length++;
  return length;
}

static Whole square_root(Whole value) {
  Whole root = value;
  for (Whole next = value / 2 + value % 2; value > 0 && next < root; next = (root + value / root) / 2) root = next;
  return root > 0 ? root : 0;
}

static Value value_of(Handle *h, Number number);

static Value of_two(Handle *h, Operator op, Value a, Value b) {
  bool is_real = a.is_real || b.is_real;
  switch (op) {
    case OP_ADD:
      return is_real ? real(real_of(a) + real_of(b)) : whole(fits(h, real_of(a) + real_of(b)) ? a.whole + b.whole : 0);
    case OP_MULTIPLY:
      return is_real ? real(real_of(a) * real_of(b)) : whole(fits(h, real_of(a) * real_of(b)) ? a.whole * b.whole : 0);
    case OP_FLOOR_DIVIDE:
      return whole(b.whole ? a.whole / b.whole - (a.whole % b.whole && (a.whole < 0) != (b.whole < 0)) : 0);
    case OP_MINIMUM: return is_less(b, a) ? b : a;
    case OP_MAXIMUM: return is_less(a, b) ? b : a;
    case OP_LESS_EQUAL: return whole(is_less(a, b) || is_equal(a, b));
    case OP_EQUAL: return whole(is_equal(a, b));
    case OP_DIVIDE: return real(real_of(a) / real_of(b));
    default: return real(pow(real_of(a), real_of(b)));
  }
}

static Value of_one(Handle *h, const Expression *it, Value a) {
  static double (*const functions[])(double) = {sqrt, exp, log, log2, log10, log1p, exp2, sin, cos, tanh};
  switch (it->op) {
    case OP_SELECT: return value_of(h, real_of(a) != 0 ? it->b : it->c);
    case OP_ENCODE: return whole(encode((Format)it->b, real_of(a)));
    case OP_ROUND: return real(og_decode((Format)it->b, encode((Format)it->b, real_of(a))));
    case OP_BIT_LENGTH: return whole(bit_length(a.whole));
    case OP_TWO_TO_THE: return whole((Whole)1 << (a.whole < 0 ? 0 : a.whole > 126 ? 126 : a.whole));
    case OP_ISQRT: return whole(square_root(a.whole));
    case OP_FLOOR: return a.is_real ? whole(isfinite(a.real) && fits(h, a.real) ? (Whole)floor(a.real) : 0) : a;
    case OP_REAL: return real(real_of(a));
    default: return real(functions[it->op - OP_SQRT](real_of(a)));
  }
}

/* Each expression is worked out once, and only if it is needed. */
static Value value_of(Handle *h, Number number) {
  const Expression *it = &og_bundle.expressions[number];
  if (it->op == OP_WHOLE) return whole((int64_t)((uint64_t)it->b << 32 | it->a));
  if (it->op == OP_FLOAT) return real(og_decode(F64, (uint64_t)it->b << 32 | it->a));
  if (it->op == OP_EXTENT) return whole(h->extents[it->a]);
  Known *known = &h->known[number];
  if (known->stamp != h->stamp) {
    Value a = value_of(h, it->a);
    known->value = it->op >= OP_ADD && it->op <= OP_POWER ? of_two(h, it->op, a, value_of(h, it->b)) : of_one(h, it, a);
    known->stamp = h->stamp;
  }
  return known->value;
}

void og_set_extents(Handle *h, const int64_t *extents) {
  h->extents = extents;
  h->overflowed = false;
  h->stamp++;
}

Whole og_whole(Handle *h, Number number) { return value_of(h, number).whole; }
