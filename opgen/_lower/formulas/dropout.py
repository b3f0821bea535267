"""oneDNN's dropout, drawn from Philox4x32-10."""

from opgen_runtime._ops import KEY_STEPS, MULTIPLIERS, ROUNDS

from ..arithmetic import Arithmetic
from ..values import Value, select


def _halves(wide: Value) -> tuple[Value, Value]:
    return wide.to("u32"), (wide >> 32).to("u32")


def _philox(counter: list[Value], key: list[Value]) -> list[Value]:
    for _ in range(ROUNDS):
        left_low, left_high = _halves(counter[0].to("u64") * MULTIPLIERS[0])
        right_low, right_high = _halves(counter[2].to("u64") * MULTIPLIERS[1])
        counter = [right_high ^ counter[1] ^ key[0], right_low, left_high ^ counter[3] ^ key[1], left_low]
        key = [word + step for word, step in zip(key, KEY_STEPS)]
    return counter


def _draw(arithmetic: Arithmetic) -> Value:
    """Offset 0 selects oneDNN's older stream, in which four neighbours share a draw."""
    key_low, key_high, offset_low, offset_high = (
        arithmetic.scalar(name) for name in ("key_low", "key_high", "offset_low", "offset_high")
    )
    index, group_high = _halves(arithmetic.element("index").to("u64"))
    group, older = index & -4, (offset_low | offset_high).eq(0)
    counter = [
        select(older, group, offset_low),
        select(older, group + 1, offset_high),
        group,
        select(older, group + 3, group_high),
    ]
    words = _philox(counter, [key_low, select(older, key_low, key_high)])
    place = select(older, 2, index & 3)
    return select(place < 2, select(place.eq(0), words[0], words[1]), select(place.eq(2), words[2], words[3]))


def apply_dropout(arithmetic: Arithmetic, v: Value) -> tuple[Value, Value]:
    """The result, and where it was kept."""
    keep = _draw(arithmetic) > arithmetic.scalar("threshold")
    return select(keep, v * arithmetic.scalar("gain"), 0), keep
