"""A benchmark set that a seed draws, so that the rules cannot be fitted to it."""

import itertools
import math
import random
import string
from typing import Any

from opgen_runtime._ops.cases import Case
from opgen_runtime._verify.timing import floor_bytes

COUNT = 60
LEAST_BYTES, MOST_BYTES = 100e6, 2e9
_ALONG_AN_AXIS = ("softmax", "log_softmax", "softmax_backward", "log_softmax_backward", "argmax", "argmin", "max")
_OTHERS = ("prelu", "prelu_backward", "soft_margin_loss", "soft_margin_loss_backward", "transform")


def _log_uniform(draw: random.Random, low: float, high: float) -> float:
    return math.exp(draw.uniform(math.log(low), math.log(high)))


def _shape(draw: random.Random, rank: int, elements: float) -> list[int]:
    """The logarithm of the size is cut at random. Half of the extents are then rounded as a model's would be."""
    cuts = [0, *sorted(draw.random() for _ in range(rank - 1)), 1]
    extents = [max(2, round(elements ** (high - low))) for low, high in itertools.pairwise(cuts)]
    steps = [min(64, 1 << max(0, extent.bit_length() - 2)) if draw.random() < 0.5 else 1 for extent in extents]
    return [extent // step * step for extent, step in zip(extents, steps)]


def _entry(draw: random.Random) -> dict[str, Any]:
    op, dtype = draw.choice(_ALONG_AN_AXIS + _OTHERS), draw.choice(["f32", "f16", "bf16"])
    rank = draw.choice([2, 2, 3, 4])
    shape = _shape(draw, rank, _log_uniform(draw, LEAST_BYTES, MOST_BYTES) / (8 if dtype == "f32" else 4))
    entry: dict[str, Any] = {"op": op, "shape": "x".join(map(str, shape)), "dtype": dtype}
    if rank > 2 and draw.random() < 0.3:  # Channels last.
        entry["layout"] = "a" + string.ascii_lowercase[2:rank] + "b"
    if op in _ALONG_AN_AXIS and draw.random() < 0.5:
        entry["axis"] = draw.randrange(rank - 1)
    if op.startswith("soft_margin"):
        entry["reduction"] = draw.choice(["none", "sum", "mean"])
        entry |= {"dy": 1.5} if op.endswith("backward") and entry["reduction"] != "none" else {}
    if op == "transform":
        entry["function"] = f"opgen_runtime.functions:{draw.choice(['add_5', 'add', 'silu_mul'])}"
    return entry


def permutations(seed: int, count: int, nbytes: float) -> list[tuple[list[int], list[int], str]]:
    """Shapes of about so many bytes, each with an order of its axes and a type. Half are plain transposes."""
    draw, found = random.Random(seed), []
    while len(found) < count:
        dtype, rank = (
            draw.choice(["float32", "float16", "bfloat16"]),
            draw.choice([3, 3, 4, 5]) if len(found) % 2 else 2,
        )
        shape = _shape(draw, rank, _log_uniform(draw, nbytes / 2, nbytes * 2) / (4 if dtype == "float32" else 2))
        if (order := draw.sample(range(rank), rank)) != sorted(order):
            found.append((shape, order, dtype))
    return found


def drawn(seed: int) -> list[dict[str, Any]]:
    draw, entries = random.Random(seed), []
    while len(entries) < COUNT:
        case = Case.from_entry(entry := _entry(draw))
        entries += [entry] * (LEAST_BYTES <= floor_bytes(case, case.planned()[0]) <= MOST_BYTES)
    return entries
