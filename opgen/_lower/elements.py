"""How each stored type is widened for computing, and rounded back. Memory holds unsigned bits."""

import numpy as np

from opgen_runtime._arrays import DTYPES, FLOAT8S, dtype_name
from opgen_runtime._devices import Target
from opgen_runtime._graph import held_as

from .values import Value, call, constant, elementwise, is_nan, maximum, minimum, pack, rint, select, unpack

_NARROW_FLOATS = ("f16", "bf16", *FLOAT8S)
_E4M3_TO_F32_BIAS = 120


def bits_type(dtype: str) -> str:
    return f"u{DTYPES[dtype].itemsize * 8}"


def value_type(dtype: str) -> str:
    """The type that holds an element once it is loaded."""
    return dtype_name(held_as(DTYPES[dtype]))


def ptx(instruction: str, constraints: str, type: str, *args: Value) -> Value:
    return elementwise("assembly", args, type, (instruction, constraints))


def _widen_e4m3(bits: Value) -> Value:
    magnitude = bits.to("u32") & 0x7F
    normal = ((magnitude << 20) + (_E4M3_TO_F32_BIAS << 23)).reinterpret("f32")
    number = select(magnitude < 8, magnitude.reinterpret("s32").to("f32") * 2**-9, normal)
    unsigned = select(magnitude.eq(0x7F), np.nan, number).reinterpret("u32")
    return (unsigned | (bits.to("u32") & 0x80) << 24).reinterpret("f32")


def _widen_bf16(bits: Value) -> Value:
    """The high half of a word needs only a mask, which CUDA's compilers do not see."""
    shifted = bits.args[0] if bits.op == "convert" else bits
    if shifted.op == "shr" and shifted.type == "u32" and (shifted.args[1].op, shifted.args[1].attr) == ("constant", 16):
        return (shifted.args[0] & 0xFFFF0000).reinterpret("f32")
    return (bits.to("u32") << 16).reinterpret("f32")


def widen(bits: Value, dtype: str) -> Value:
    """Exact, subnormals included."""
    match dtype:
        case "bool":
            return bits.ne(0)
        case "bf16":
            return pack([_widen_bf16(it) for it in unpack(bits)])
        case "f16":
            return bits.reinterpret("f16").to("f32")
        case "f8_e5m2":
            return widen(bits.to("u16") << 8, "f16")
        case "f8_e4m3":
            return _widen_e4m3(bits)
    return bits.reinterpret(dtype)


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding half to even."""
    return (bits + (2 ** (count - 1) - 1) + ((bits >> count) & 1)) >> count


def _to_odd(value: Value) -> Value:
    """f64 to f32 with a sticky last bit, so that a second rounding gives what a single one would."""
    nearest = value.to("f32")
    back = call("opaque", nearest).to("f64")
    truncated = nearest.reinterpret("u32") - (abs(back) > abs(value)).to("u32")
    return select(back.eq(value) | is_nan(value), nearest, (truncated | 1).reinterpret("f32"))


def _round_e4m3(value: Value) -> Value:
    """Adding a number whose last place is the result's rounds to it, and leaves the count of places in the low bits."""
    bits, (smallest, nan) = value.reinterpret("u32"), np.array([2**-6, 480], np.float32).view(np.uint32).tolist()
    magnitude = minimum(bits & 0x7FFFFFFF, nan)  # The code that would mean 480 is NaN's.
    power = maximum(magnitude & 0x7F800000, smallest)
    shifter = power + ((20 << 23) + -(smallest >> 20) % 256)  # Its low bits cancel the exponent's bias.
    places = (magnitude.reinterpret("f32") + shifter.reinterpret("f32")).reinterpret("u32")
    return (places + (power >> 20) | (bits >> 24) & 0x80).to("u8")


def converted_without_f16c(value: Value) -> Value:
    """f16 to f32 or back, in integers: the routines that IREE would call flush subnormals."""
    if value.type == "f16":
        bits = value.reinterpret("u16").to("u32")
        magnitude = bits & 0x7FFF
        normal = select(magnitude < 0x7C00, (magnitude << 13) + (112 << 23), magnitude << 13 | 0x7F800000)
        subnormal = (magnitude.reinterpret("s32").to("f32") * 2**-24).reinterpret("u32")
        return (select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).reinterpret("f32")
    magnitude = abs(value)
    normal = _drop_bits(magnitude.reinterpret("u32"), 13) - (112 << 10)
    subnormal = (magnitude + 0.5).reinterpret("u32") - 0x3F000000  # The last place of 0.5 is that of a subnormal.
    finite = select(magnitude < 65520, select(magnitude < 2**-14, subnormal, normal), 0x7C00)
    return (
        (select(is_nan(value), 0x7E00, finite) | (value.reinterpret("u32") >> 16) & 0x8000).to("u16").reinterpret("f16")
    )


def _unwidened(value: Value, dtype: str) -> Value | None:
    """The bits of a 16-bit float that has only been widened, as in a copy."""
    if dtype == "f16" and value.op == "convert" and value.args[0].type == "f16":
        return value.args[0].reinterpret("u16")
    if dtype != "bf16" or value.type != "f32" or value.op != "bitcast" or value.args[0].op != "shl":
        return None
    wide, places = value.args[0].args
    places = places.args[0] if places.op == "broadcast" else places
    is_widened = (places.op, places.attr) == ("constant", 16) and wide.op == "convert" and wide.args[0].type == "u16"
    return wide.args[0] if is_widened else None


def _round_narrow_float(value: Value, dtype: str, target: Target | None) -> Value:
    if target and not target.is_gpu and (bits := _unwidened(value, dtype)) is not None:
        return bits
    value = _to_odd(value) if value.type == "f64" else value.to("f32")
    if dtype == "bf16" and target and target.kind == "cuda":
        return ptx("cvt.rn.bf16.f32 $0, $1;", "=h,f", "u16", value)
    if dtype == "bf16" and target and not target.is_gpu:  # Choosing among words spares packing the mask.
        return _drop_bits(select(is_nan(value), np.nan, value).reinterpret("u32"), 16).to("u16")
    if dtype == "bf16":
        return select(is_nan(value), 0x7FC0, _drop_bits(value.reinterpret("u32"), 16)).to("u16")
    half = value.to("f16").reinterpret("u16")
    if dtype == "f8_e5m2":
        return select(is_nan(value), 0x7E, _drop_bits(half.to("u32"), 8)).to("u8")
    return _round_e4m3(widen(opaque_half(half), "f16")) if dtype == "f8_e4m3" else half


def opaque_half(bits: Value) -> Value:
    """Keeps a driver from dropping a rounding to 16 bits that is widened again at once."""
    return call("opaque", bits.to("u32")).to("u16")


def _saturate(value: Value, dtype: str) -> Value:
    """Half to even, clamped to the floats that fit; NaN gives 0."""
    limits, kind = np.iinfo(DTYPES[dtype]), DTYPES[value.type].type
    highest = kind(limits.max) if int(kind(limits.max)) == limits.max else np.nextafter(kind(limits.max), 0)
    clamped = minimum(maximum(select(is_nan(value), 0, value), limits.min), float(highest))
    return rint(clamped).to("s32" if limits.bits < 32 else dtype).to(dtype)


def narrow(value: Value, dtype: str, target: Target | None) -> Value:
    """The bits to store. Floats round once, and saturate into integers; integers wrap."""
    if dtype in _NARROW_FLOATS:
        return _round_narrow_float(value, dtype, target)
    if dtype == "bool":
        return select(value.to("bool"), constant(1, "u8"), 0)
    converted = _saturate(value, dtype) if value.is_float and dtype[0] != "f" else value.to(dtype)
    return converted.reinterpret(bits_type(dtype))


def float8_chip(target: Target) -> tuple[str, str] | None:
    """The chip and the PTX version to compile for, if the target has an instruction that rounds to 8-bit floats."""
    capability = int(target.arch.removeprefix("sm_")) if target.kind == "cuda" else 0
    return ("sm_90", "ptx78") if capability >= 90 else ("sm_89", "ptx81") if capability == 89 else None


def _e4m3_pair(low: Value, high: Value) -> Value:
    """The instruction saturates, so what would round past the largest number becomes NaN first."""
    halves = ptx("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", "u32", low, high)
    # 128 |x| + 6112 overflows just where |x| is over 464, and only infinity times zero changes a sum.
    factor, addend, zero = (constant(int(np.float16(it).view("u2")) * 0x10001, "u32") for it in (128, 6112, -0.0))
    fma, magnitudes = (
        ("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", "u32"),
        ptx("abs.f16x2 $0, $1;", "=r,r", "u32", halves),
    )
    halves = ptx(*fma, ptx(*fma, magnitudes, factor, addend), zero, halves)
    return ptx("cvt.rn.satfinite.e4m3x2.f16x2 $0, $1;", "=h,r", "u16", halves)


def narrow_word(values: tuple[Value, ...], dtype: str, target: Target) -> Value:
    """Several narrow elements in one word, the first lowest."""
    if target.kind == "cuda" and dtype in ("f16", "bf16") and values[0].type == "f32":
        return ptx(f"cvt.rn.{dtype}x2.f32 $0, $2, $1;", "=r,f,f", "u32", *values)
    if dtype == "f8_e4m3" and len(values) > 1 and values[0].type == "f32" and float8_chip(target):
        pairs = [_e4m3_pair(*values[start : start + 2]) for start in range(0, len(values), 2)]
        return pairs[0] if len(pairs) == 1 else pairs[0].to("u32") | pairs[1].to("u32") << 16
    width = DTYPES[dtype].itemsize * 8
    first, *others = (narrow(value, dtype, target).to(f"u{width * len(values)}") for value in values)
    for place, bits in enumerate(others, 1):
        first |= bits << place * width
    return first
