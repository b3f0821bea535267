"""Seeded random NumPy functions, and a check of what opgen makes of them."""

import math
import random

import ml_dtypes
import numpy as np

from opgen_runtime._graph import convert, evaluate, graph_of, is_number, is_traced, postorder
from opgen_runtime._graph.nodes import is_narrow_float

EXTENTS = [0, *[1] * 4, *[2, 3, 4] * 4, *[5, 6, 8, 12] * 2, 16, 33, 64, 130]
MAX_ELEMENTS = 20_000
UNARY = [np.negative, np.abs, np.square, np.tanh, np.sin, lambda x: np.exp(-abs(x)), lambda x: np.sqrt(abs(x) + 1)]
UNARY += [lambda x: x * 1.5, lambda x: x - 2, lambda x: np.clip(x, -1, 2), lambda x: np.log1p(x * x)]
BINARY = [
    np.add,
    np.subtract,
    np.multiply,
    np.maximum,
    lambda a, b: a / (abs(b) + 1),
    lambda a, b: np.where(a > b, a, b * 2),
]
SMOOTH = [np.sum, np.sum, np.mean, np.mean, np.max, np.min, np.var, np.prod]
REDUCTIONS = [*SMOOTH, np.std, np.any, np.all, np.argmax, np.argmin, np.linalg.norm]


def softmax(x, axis):
    terms = np.exp(x - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


def written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


class RandomFunction:
    """Steps are drawn while they run on real arrays, and dropped if NumPy refuses them."""

    def __init__(self, seed, smooth=False):
        self.random, self.smooth = random.Random(seed), smooth
        self.numbers = np.random.default_rng(seed)
        shape = self.shape()
        self.inputs = [self.array(shape), *(self.array(self.related(shape)) for _ in range(self.random.randrange(3)))]
        self.steps, values = [], self.start(self.inputs)
        for _ in range(self.random.randint(1, 9)):
            places = [len(values) - 1 if self.random.random() < 0.7 else self.random.randrange(len(values))]
            places.append(self.random.randrange(len(values)))
            try:
                step = self.draw(values[places[0]])
                with np.errstate(all="ignore"):
                    value = step(*(values[it] for it in places))
            except (ValueError, TypeError, IndexError, OverflowError, RuntimeWarning):
                continue
            if isinstance(value, np.ndarray | np.generic) and value.size <= MAX_ELEMENTS and value.ndim <= 5:
                self.steps.append((step, places))
                values.append(value)
        self.results = [len(values) - 1, *(self.random.randrange(len(values)) for _ in range(self.random.randrange(3)))]

    def __call__(self, *inputs):
        values = self.start(inputs)
        for step, places in self.steps:
            # A function in a list gets no substitutes for NumPy by itself.
            run = inputs[0].trace.substituted(step) if is_traced(inputs[0]) else step
            values.append(run(*(values[it] for it in places)))
        return tuple(values[it] for it in self.results)

    def start(self, inputs):
        return list(inputs)

    def shape(self):
        shape = [self.random.choice(EXTENTS) for _ in range(self.random.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
        while math.prod(shape) > MAX_ELEMENTS:
            shape.pop()
        return shape

    def related(self, shape):
        return [it if self.random.random() < 0.75 else 1 for it in shape][self.random.choice([0, 0, 1, 2]) :]

    def array(self, shape):
        """In any order of the axes, some reversed or with gaps."""
        dtype = (
            np.float64
            if self.smooth
            else self.random.choice([*[np.float32] * 7, np.float16, ml_dtypes.bfloat16, np.int32])
        )
        is_plain = self.random.random() < 0.6
        order = list(range(len(shape))) if is_plain else self.random.sample(range(len(shape)), len(shape))
        steps = [1 if is_plain else self.random.choice([1, 1, 2, -1]) for _ in shape]
        stored = (2 * self.numbers.standard_normal([shape[it] * abs(steps[it]) for it in order])).astype(dtype)
        return np.asarray(stored).transpose(np.argsort(order))[(*(slice(None, None, it) for it in steps), ...)]

    def key(self, shape):
        def part(extent):
            bound = [None, self.random.randint(-extent, extent), extent // 2]
            cut = slice(self.random.choice(bound), self.random.choice(bound), self.random.choice([1, 1, 2, -1, 3]))
            return self.random.choice([slice(None), slice(None), cut, cut, self.random.randrange(-1, extent)])

        parts = [part(extent) for extent in shape]
        parts.insert(self.random.randint(0, len(parts)), self.random.choice([None, ..., ...]))
        return tuple(parts)

    def regrouped(self, size):
        shape = []
        for _ in range(self.random.randrange(3)):
            shape.append(self.random.choice([it for it in range(1, 17) if size % it == 0]))
            size //= shape[-1]
        return (*shape, size)

    def draw(self, x):
        choose, rank = self.random.choice, x.ndim
        axis = choose([-1, -1, self.random.randrange(max(rank, 1))])
        axes = choose([axis, axis, None, tuple(self.random.sample(range(rank), self.random.randint(0, rank)))])
        unary, binary, keep = choose(UNARY), choose(BINARY), choose([True, True, False])
        reduction, key, shape = choose(SMOOTH if self.smooth else REDUCTIONS), self.key(x.shape), self.regrouped(x.size)
        order, cast = self.random.sample(range(rank), rank), choose([np.float32, np.float16, np.int32])
        extent = max(x.shape[axis], 1) if rank else 1
        taken = self.numbers.integers(-extent, extent, choose([(), (3,), (2, 2)]))
        along = self.numbers.integers(
            -extent, extent, [choose([1, 2]) if it == axis % rank else n for it, n in enumerate(x.shape)]
        )
        steps = [
            *[lambda a, b: unary(a)] * 3,
            *[binary] * 4,
            *[lambda a, b: reduction(a, axis=axes, keepdims=keep)] * 3,
            *[lambda a, b: binary(a, reduction(a, axis=axes, keepdims=True))] * 3,
            lambda a, b: softmax(a, axis),
            lambda a, b: np.logaddexp.reduce(a, axis, keepdims=keep),
            lambda a, b: a[key],
            lambda a, b: written(a, key, unary(a[key])),
            lambda a, b: a.reshape(shape),
            lambda a, b: unary(a.reshape(shape) - a.reshape(shape).mean(-1, keepdims=True)).reshape(a.shape),
            lambda a, b: a.transpose(order),
            lambda a, b: np.flip(a, axes),
            lambda a, b: np.broadcast_to(a, (2, *a.shape)),
            lambda a, b: np.concatenate([a, unary(b)], axis),
            lambda a, b: np.concatenate([unary(it) for it in np.array_split(a, 2 + 4 * (not keep), axis)[::-1]], axis),
            lambda a, b: np.stack([a, unary(a)], axis),
            lambda a, b: np.take(a, taken, axis),
            lambda a, b: np.take_along_axis(a, along, axis),
            lambda a, b: np.cumsum(a, axis),
            lambda a, b: a if self.smooth else a.astype(cast),
        ]
        return choose(steps)


def assert_within(found, bounds):
    """Gives the number of elements that could be checked."""
    if found.dtype.kind in "fV":
        bounds = convert(bounds, found.dtype)
        value = found.astype(bounds.value.dtype)
        # Rounding to a narrow float flushes nothing, but arithmetic before it may.
        right = ((value >= bounds.low) & (value <= bounds.high)) | (np.isnan(value) & np.isnan(bounds.value))
    else:
        right = found == bounds.value
    wrong = ~(right | bounds.unsure)
    assert not wrong.any(), (found[wrong][:5], np.broadcast_to(bounds.value, found.shape)[wrong][:5])
    return int((right & ~bounds.unsure).sum())


def bounds_of(function, inputs):
    graph = graph_of(function, inputs)
    with np.errstate(all="ignore"):
        arrays = [it for it in inputs if not is_number(it)]
        return evaluate(graph.results, [*arrays, *graph.captured], graph.scalars)


def check(function, inputs, found):
    """NumPy's own result holds the evaluator to account, and the evaluator's bounds the kernels."""
    with np.errstate(all="ignore"):
        wanted = function(*inputs)
        wanted, found = (it if isinstance(it, tuple) else (it,) for it in (wanted, found))
        is_narrow = any(it.dtype.kind in "fV" and it.dtype.itemsize < 4 for it in _nodes(function, inputs))
        for got, numpys, bounds in zip(found, map(np.asarray, wanted), bounds_of(function, inputs), strict=True):
            assert (got.shape, got.dtype) == (numpys.shape, numpys.dtype)
            assert_within(got, bounds)
            if not is_narrow:  # NumPy rounds each step to a narrow type, and opgen does not.
                assert_near_numpy(numpys, bounds)


def assert_near_numpy(numpys, bounds):
    """NumPy adds one by one along most axes, so it gets more room than a kernel."""
    if numpys.dtype.kind == "f":
        room = 20 * np.nan_to_num(bounds.high - bounds.low)
        bounds = bounds._replace(low=bounds.low - room, high=bounds.high + room)
    assert_within(numpys, bounds)


def _nodes(function, inputs):
    return postorder(graph_of(function, inputs).results)


def _is_comparable(it):
    """NumPy rounds narrow floats at each step, and leaves a float that no unsigned type holds to the compiler."""
    is_unsigned_cast = it.op == "astype" and it.dtype.kind == "u" and it.args[0].dtype.kind == "f"
    return it.op == "record" or not (is_narrow_float(it.dtype) or is_unsigned_cast)


def assert_traced_as_numpy(function, *inputs):
    """The evaluator stands in for the kernels, so nothing is compiled."""
    with np.errstate(all="ignore"):
        wanted = function(*(it if is_number(it) else it.copy() for it in inputs))
        wanted = [np.asarray(it) for it in (wanted if isinstance(wanted, tuple) else [wanted])]
        results = graph_of(function, inputs).results
        assert [(it.shape, it.dtype) for it in results] == [(it.shape, it.dtype) for it in wanted]
        for numpys, result, bounds in zip(wanted, results, bounds_of(function, inputs)):
            if all(map(_is_comparable, postorder([result]))):
                assert_near_numpy(numpys, bounds)


def assert_central_differences(function, inputs, dy, gradients, numbers):
    for place, (x, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        direction = numbers.standard_normal(x.shape)

        def terms(step, place=place, x=x, direction=direction):
            moved = function(*inputs[:place], np.asarray(x + step * direction), *inputs[place + 1 :])
            return np.concatenate([np.ravel(y * weight) for y, weight in zip(moved, dy)])

        ahead, behind = terms(1e-7), terms(-1e-7)
        finite = np.isfinite(ahead) & np.isfinite(behind)
        if finite.all():
            slopes = (ahead - behind) / 2e-7
            room = 1e-5 * abs(slopes).sum() + 1e-7 * abs(ahead).sum() + 1e-7
            assert abs((gradient * direction).sum() - slopes.sum()) <= room
