"""AMD's matrix instructions. Each group of 16 lanes holds some terms of both factors, with a line to each lane."""

from opgen_runtime._schedule import Fragment

from ..._lower import Value, broadcast, constant, parameter, widen
from ..statements import Values


def term_groups(fragment: Fragment) -> int:
    """How many groups hold different terms."""
    return fragment.lanes // 16 // fragment.repeats


def zeros(fragment: Fragment) -> Value:
    """They are in registers, since emulators misread WMMA with a constant."""
    return broadcast(parameter("zero", "u32").reinterpret("f32"), 16 * 16 // fragment.lanes)


def vector(parts: Values) -> Value:
    return Value("vector", tuple(parts), parts[0].type, lanes=len(parts))


def scalars(sums: Value) -> list[Value]:
    return [Value("slice", (sums,), "f32", (number, 1)) for number in range(sums.lanes)]


def _widened(words: Values, dtype: str) -> list[Value]:
    return [widen(half.to("u16"), dtype) for word in words for half in (word, word >> 16)]


def _sixteen_terms(fragment: Fragment, dtype: str, first: Values, second: Values, sums: Value) -> Value:
    if fragment.depth == 16:
        attr = fragment.instruction, f"vector<{2 * len(first)}x{dtype}>"
        return Value("amd_matrix", (vector(first), vector(second), sums), "f32", attr, sums.lanes)
    # This instruction rounds after each term, so a long sum would leave the accuracy rule.
    part = broadcast(constant(0, "f32"), sums.lanes)
    for pair in zip(_widened(first, dtype), _widened(second, dtype)):
        part = Value("amd_matrix", (*pair, part), "f32", (fragment.instruction, "f32"), sums.lanes)
    return sums + part


def multiplied(fragment: Fragment, dtype: str, first: Values, second: Values, sums: Value) -> Value:
    """With the terms in these words. A lane's sums are those of its own line of `second`."""
    count = 8 // term_groups(fragment)
    for at in range(0, len(first), count):
        sums = _sixteen_terms(fragment, dtype, first[at : at + count], second[at : at + count], sums)
    return sums
