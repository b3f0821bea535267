"""oneDNN's dropout: its arguments, and which elements Philox4x32-10 keeps."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Shape
from .._errors import InvalidArgument
from .arguments import real_number, whole_number

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
_WORD = 2**32 - 1


class Dropout(NamedTuple):
    """A kernel's run-time numbers. An element is kept, times `gain`, if its draw exceeds `threshold`."""

    gain: float
    threshold: int
    key_low: int
    key_high: int
    offset_low: int
    offset_high: int


def _halves(name: str, value: Any) -> tuple[int, int]:
    number = whole_number(name, value)
    if not -(2**63) <= number < 2**64:
        raise InvalidArgument(f"{name} must fit in 64 bits, but is {number}")
    return number & _WORD, number >> 32 & _WORD


def parse_dropout(probability: Any, key: Any, offset: Any) -> Dropout:
    p = real_number("dropout", probability)
    if not 0 <= p <= 1:
        raise InvalidArgument(f"dropout is a probability from 0 to 1, not {p}")
    threshold = int(_WORD * float(np.float32(p)))  # oneDNN holds the probability in f32.
    gain = 1 / (1 - p) if p < 1 else 0.0
    return Dropout(gain, threshold, *_halves("dropout_key", key), *_halves("dropout_offset", offset))


def philox(counter: list[np.ndarray], key: tuple[int, int]) -> list[np.ndarray]:
    """Four words from four, each held in a u64 array."""
    for turn in range(ROUNDS):
        first, second = ((word + turn * step) & _WORD for word, step in zip(key, KEY_STEPS))
        left, right = counter[0] * MULTIPLIERS[0], counter[2] * MULTIPLIERS[1]
        counter = [right >> 32 ^ counter[1] ^ first, right & _WORD, left >> 32 ^ counter[3] ^ second, left & _WORD]
    return counter


def kept(dropout: Dropout, shape: Shape) -> np.ndarray:
    """The mask. One counter serves four neighbours in row-major order."""
    count = math.prod(shape)
    group = np.arange(0, count, 4, dtype=np.uint64)
    if dropout.offset_low or dropout.offset_high:
        offset = [np.full_like(group, half) for half in (dropout.offset_low, dropout.offset_high)]
        draws = philox([*offset, group & _WORD, group >> 32], (dropout.key_low, dropout.key_high))
    else:
        counter = [(group + step) & _WORD for step in (0, 1, 0, 3)]
        draws = [philox(counter, (dropout.key_low, dropout.key_low))[2]] * 4
    return np.stack([draw > dropout.threshold for draw in draws], axis=1).reshape(-1)[:count].reshape(shape)
