"""benchdnn's own verdict on an output: pointwise or by norm, and then whether it has too many zeros."""

import functools
import threading
from fractions import Fraction

import numpy as np

from opgen_runtime._arrays import FLOAT8S, dtype_name, is_float
from opgen_runtime._graph import Expected
from opgen_runtime._verify import boxes, for_each, rounded

from . import values
from .batch import Combination
from .cases import is_backward
from .options import ATTRIBUTES

EPSILON = {"f32": 2**-23, "f64": 2**-23, "f16": 2**-10, "bf16": 2**-7, "f8_e4m3": 2**-3, "f8_e5m2": 2**-2}
FEWEST_TO_MISTRUST = 10
_PIECE_ELEMENTS = 2**16
_MAY_OVERFLOW = {"exp", "log", "pow", "sqrt", "square", "div"}
_HIDE_NAN = {"min", "max", "eq", "ne", "ge", "gt", "le", "lt"}
_ARITHMETIC = {"add", "sub", "mul", "div"}


def _wide(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.float64)


class Rule:
    """The judge of one problem. A large output comes as one period, and then the elements that differ from it."""

    def __init__(self, problem: Combination) -> None:
        options = problem.options
        self._problem, self._softmax = problem, problem.driver == "softmax"
        self._log = options.get("alg") == "LOGSOFTMAX"
        self._by_norm = self._log and any(options[name] != it.default for name, it in ATTRIBUTES.items())
        post_ops = values.post_ops(options["attr-post-ops"])
        self._post_ops = {op.name.removesuffix("_dst") for op in post_ops}
        self._has_eltwise = any(not op.operands for op in post_ops)
        self._has_dst_scale = any(scale.argument == "dst" for scale in values.scales(options["attr-scales"]))
        self._lock = threading.Lock()
        self._heard: set[int] = set()
        self._squares = np.zeros(2)
        self.errors = self.total = 0
        self.mistrusted = False

    def threshold(self, dtype: str) -> float:
        eps = EPSILON.get(dtype, 0)
        if not self._softmax:
            return 2 * eps
        factors = {10: dtype in ("f32", "f64"), 5: self._log, 4: is_backward(self._problem)}
        return eps * np.prod([factor for factor, applies in factors.items() if applies])

    def _zero_limit(self, output: int, dtype: str) -> Fraction:
        if not self._softmax:
            return Fraction(99, 100) if output else Fraction(1, 2)
        if is_backward(self._problem):
            return Fraction(3, 10)
        length = self._problem.shapes[0][int(self._problem.options["axis"])]
        if self._log and (length == 1 or dtype == "u8"):
            return Fraction(1)
        return Fraction(max(0, length - (1 if dtype in ("s8", "u8") else 8)), length)

    def _accepted(self, got: np.ndarray, exact: np.ndarray) -> np.ndarray:
        dtype = dtype_name(got.dtype)
        seen, wanted, eps = _wide(got), _wide(rounded(exact, got.dtype)), EPSILON.get(dtype, 0)
        distance, tiny = abs(wanted - seen), abs(wanted) <= 1e-5
        relative = distance / abs(wanted)
        right = (wanted == seen) | (np.where(tiny, distance, relative) <= self.threshold(dtype))
        right |= (distance < 2**-23) & (tiny | self._softmax)
        if dtype in ("f16", *FLOAT8S) or self._post_ops & _MAY_OVERFLOW:
            right |= (np.isnan(wanted) & np.isnan(seen)) | bool(self._post_ops & _HIDE_NAN)
        if self._has_eltwise:
            right |= (distance <= max(eps, 2e-5)) | (relative <= max(eps, 8e-6))
        if self._has_dst_scale:
            right |= relative <= max(eps, 1e-5)
        if self._post_ops & _ARITHMETIC and dtype in ("f32", "f16"):
            right |= distance <= 5e-3 if dtype == "f16" else (distance <= 4e-6) | (relative <= 1e-5)
        if not is_float(got.dtype):
            right |= np.isnan(exact) | ((abs(exact % 1 - 0.5) <= 9e-6) & (abs(seen - exact) < 1))
        elif dtype in FLOAT8S:
            low, high = (_wide(rounded(exact + side * eps / 2, got.dtype)) for side in (-1, 1))
            right |= (np.minimum(wanted, seen) == low) & (np.maximum(wanted, seen) == high)
        return right

    def _tally(self, got: np.ndarray, exact: np.ndarray, box: tuple[slice, ...]) -> np.ndarray:
        """How many elements are wrong; or, by norm, the squared lengths of the error and of the reference."""
        with np.errstate(all="ignore"):
            got, exact = got[box], _wide(exact[box])
            if not self._by_norm:
                return np.array([got.size - np.count_nonzero(self._accepted(got, exact)), 0.0])
            seen, wanted = _wide(got), _wide(rounded(exact, got.dtype))
            counts = ~np.isinf(wanted) & ~(np.isnan(exact) & (not is_float(got.dtype)))
            counts &= ~(np.isnan(wanted) & np.isnan(seen))
            return np.array([np.square(it).sum(where=counts) for it in (wanted - seen, wanted)])

    def __call__(self, output: int, got: np.ndarray, expected: Expected) -> str | None:
        if expected.error is None or got.size == 0:  # The verifier demands equal bits, of a mask for one.
            return None
        tally = functools.partial(self._tally, got, expected.value)
        sums = np.sum(for_each(tally, boxes(got.shape, _PIECE_ELEMENTS)), axis=0)
        dtype = dtype_name(got.dtype)
        with self._lock:
            first = output not in self._heard
            self._heard.add(output)
            self.total += got.size
            if self._by_norm:
                self._squares += sums * (1, first)
                error, length = np.sqrt(self._squares)
                if error <= self.threshold(dtype) * length:
                    return None
                self.errors = 1
                return f"the norm of the error is {error:.3g}, and benchdnn allows {self.threshold(dtype) * length:.3g}"
            self.errors += int(sums[0])
            if first and got.size >= FEWEST_TO_MISTRUST:
                zeros = int(np.count_nonzero(got == got.dtype.type(0)))
                self.mistrusted |= Fraction(zeros, got.size) > self._zero_limit(output, dtype)
        return f"benchdnn's threshold of {self.threshold(dtype):.3g} is exceeded" if sums[0] else None
