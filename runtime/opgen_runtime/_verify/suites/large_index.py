"""rocPRIM's large-index test: a counting input of up to 2^37 - 1 elements, and no memory.

Upstream's two probes show that two indices are reached. Here, too, the first index past the end must not be,
and a wrapping sum shows that every index is counted once.
"""

from collections.abc import Iterator

import numpy as np

from ..._devices import get_device
from ..._graph import counting
from ..._ops import Case, Operators
from ..check import Outcome
from ..runner import Check

SIZES = (*(2**bits - less for bits in (30, 31, 32, 35) for less in (1, 0)), 2**37 - 1)
RANDOM_SIZES = 2
LARGEST_ON_CPU = 2**35
LARGEST_IN_SOFTWARE = 2**32
# Odd, so that no count of an index vanishes in the wrapping sum.
FACTOR = 0x9E3779B97F4A7C15


def probes(size: int, random: np.random.Generator) -> tuple[int, int]:
    """One anywhere, and one past 32 bits or else the last."""
    return int(random.integers(size)), int(random.integers(2**32 - 1, size)) if size > 2**32 else size - 1


def check_size(size: int) -> Check:
    def run(operators: Operators, device: str, seed: int) -> Outcome:
        if get_device(device).targets[0].arch == "llvmpipe" and size > LARGEST_IN_SOFTWARE:
            return Outcome("unsupported", message="a software device would take many minutes for more than 2^32")
        indices, faults = counting(size), []
        for probe in (*probes(size, np.random.default_rng([size, seed])), size):
            seen = operators.transform_reduce(np.equal, indices, probe, op="any", device=device)
            if seen != (probe < size):
                faults.append(f"the index {probe} was {'seen' if seen else 'not seen'}")
        total = int(operators.transform_reduce(np.multiply, indices, FACTOR, op="sum", device=device))
        if total != (expected := size * (size - 1) // 2 * FACTOR % 2**64):
            faults.append(f"the wrapping sum is {total}, not {expected}")
        return Outcome("failed" if faults else "passed", message="; ".join(faults))

    entry = {"op": "transform_reduce", "shape": [size], "dtype": "u64", "inputs": [{"counting": 0}]}
    calls = ({"function": "x0 == 0", "reduction": "any"}, {"function": f"x0 * {FACTOR}"})
    return Check(f"large-{size}", tuple(Case.from_entry(entry | call) for call in calls), run)


def checks(kind: str) -> Iterator[Check]:
    largest = LARGEST_ON_CPU if kind == "cpu" else max(SIZES)
    drawn = np.random.default_rng(0).integers(2**30 + 1, largest, RANDOM_SIZES).tolist()
    return (check_size(size) for size in (*SIZES, *drawn) if size <= largest)
