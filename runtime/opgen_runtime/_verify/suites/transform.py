"""rocPRIM's test of its device-wide transform: 15 type configurations, two functions, 12 sizes, three rounds.

Beyond upstream, the two inputs of `add` differ, and a float may be off by its one rounding only.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import View, dtype_name, is_float
from ..._graph import Expected
from ..._ops import Case, Operators
from ..check import Outcome, check_case
from ..runner import Check

SIZES = (0, 1, 10, 53, 211, 1024, 2048, 5096, 34567, 129852)
RANDOM_SIZES, LARGEST_RANDOM_SIZE = 2, 16384
# Upstream's third round starts anywhere. Here the data of every round moves with the run's seed.
ROUNDS = (0, 1997132004, 20240607)
SEGMENTS = 32
RECORD_DEFAULTS = {"x": 12, "y": 34}


class Configuration(NamedTuple):
    """With `identity`, the call names no output type, so it has to come from the function."""

    source: str
    result: str
    identity: bool = False
    size_limit: int | None = None

    def name(self, arity: int) -> str:
        words = ["unary" if arity == 1 else "binary", self.source, self.result]
        return "-".join(words + ["identity"] * self.identity + [f"limit{self.size_limit}"] * bool(self.size_limit))


CONFIGURATIONS = (
    Configuration("s32", "s32", identity=True),
    *(Configuration(name, name) for name in ("s8", "u8", "f16", "bf16", "u64")),
    Configuration("s16", "s32", identity=True),
    Configuration("pair_s16", "pair_s32", identity=True),
    Configuration("s32", "f32"),
    Configuration("pair_f64", "pair_f64"),
    Configuration("s32", "s32", size_limit=512),
    Configuration("f32", "f32", size_limit=2048),
    *(Configuration("s32", "s32", size_limit=limit) for limit in (4096, 2**21, 2**30)),
)


def _spelled(name: str) -> str:
    return "x:{0},y:{0}".format(name.removeprefix("pair_")) if name.startswith("pair_") else name


def _case(configuration: Configuration, arity: int, size: int) -> Case:
    source, result = _spelled(configuration.source), _spelled(configuration.result)
    if arity == 1:
        function = f"astype(x0, '{result}') + 5"
    else:  # C widens narrow integers before it adds them.
        function = "s32(x0) + s32(x1)" if source in ("s8", "u8", "s16") else "x0 + x1"
    entry = {"op": "transform", "shape": [size], "dtype": source, "size_limit": configuration.size_limit}
    if configuration.identity:
        return Case.from_entry(entry | {"function": f"astype({function}, '{result}')"})
    return Case.from_entry(entry | {"function": function, "out_dtype": result})


def upstream_values(size: int, dtype: np.dtype, random: np.random.Generator, default: int = 0) -> np.ndarray:
    """From 1 to 100. Every fourth of 32 segments repeats one value, and what they leave over keeps the default."""
    if dtype.names:
        parts = [upstream_values(size, dtype[name], random, RECORD_DEFAULTS[name]) for name in dtype.names]
        return np.rec.fromarrays(parts, dtype).view(dtype, np.ndarray)
    values = random.uniform(1, 100, size) if is_float(dtype) else random.integers(1, 101, size)
    if size >= SEGMENTS:
        segments = values[: size - size % SEGMENTS].reshape(SEGMENTS, -1)
        segments[::4] = segments[::4, :1]
        values[segments.size :] = default
    return values.astype(dtype)


def _complaint(got: np.ndarray, inputs: list[np.ndarray]) -> str | None:
    """Upstream's rule, against sums that owe nothing to the tracer."""
    if got.dtype.names:
        return next(
            filter(None, (_complaint(got[it], [array[it] for array in inputs]) for it in got.dtype.names)), None
        )
    first, second, *_ = (*(array.astype(np.float64) for array in inputs), 5)
    if not is_float(got.dtype):
        right = got == (first + second).astype(np.int64).astype(got.dtype)
    else:
        share = 0.075 if dtype_name(got.dtype) in ("f16", "bf16") else 0.01
        right = abs(got.astype(np.float64) - (first + second)) <= np.maximum(share * (first + second), share)
    return None if right.all() else f"{np.count_nonzero(~right)} break upstream's rule"


def _check(name: str, case: Case, start: int) -> Check:
    def run(operators: Operators, device: str, seed: int) -> Outcome:
        inputs: list[np.ndarray] = []

        def data(name: str, view: View, arguments: Mapping[str, Any], random: np.random.Generator) -> np.ndarray:
            inputs.append(upstream_values(view.size, view.dtype, random))
            return inputs[-1]

        def judge(number: int, got: np.ndarray, expected: Expected) -> str | None:
            return _complaint(got, inputs)

        return check_case(operators, case, device, start + seed, data, judge)

    return Check(name, (case,), run, 8 * case.first.nbytes)


def checks(kind: str) -> Iterator[Check]:
    for number, start in enumerate(ROUNDS, 1):
        sizes = (*SIZES, *np.random.default_rng(start).integers(1, LARGEST_RANDOM_SIZE + 1, RANDOM_SIZES).tolist())
        for arity in (1, 2):
            for configuration in CONFIGURATIONS:
                for size in sizes:
                    name = f"{configuration.name(arity)}-size{size}-round{number}"
                    yield _check(name, _case(configuration, arity, size), start)
