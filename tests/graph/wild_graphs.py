"""Random functions that also write, over every type and Python numbers of every range."""

import operator

import numpy as np
from random_graphs import RandomFunction

from opgen_runtime._arrays import DTYPES

EDGES = [sign * 2**bits + step for bits in (7, 8, 15, 16, 31, 32, 53, 63, 64) for sign in (1, -1) for step in (-1, 0)]
FLOATS = [0.0, -0.0, 0.5, -1.5, 2.0, 0.1, 300.0, 7e4, 1e10, 1e39, 1e300, 1e-50, np.inf, -np.inf, np.nan]
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"]
OPERATORS = [getattr(operator, f"__{it}__") for it in (*ARITHMETIC, *["lt", "le", "gt", "ge", "eq", "ne"] * 2)]
IN_PLACE = [getattr(operator, f"__i{it}__") for it in ARITHMETIC]
UFUNCS = [np.maximum, np.fmin, np.fmod, np.logical_and, np.logical_xor, np.copysign, np.heaviside, np.float_power]
UFUNCS += [np.add, np.multiply, np.less, np.not_equal, np.hypot, np.ldexp, np.logaddexp2]
OF_TWO = [*OPERATORS, *UFUNCS, np.isclose, np.allclose, np.array_equal, np.full_like, np.outer, np.append]
OF_TWO += [
    lambda a, b: np.divmod(a, b)[1],
    lambda a, b: np.clip(a, b, None),
    lambda a, b: np.clip(a, 1, b),
    lambda a, b: np.where(a, b, a),
    lambda a, b: np.where(b, a, 2),
    lambda a, b: np.select([a > 0], [a], b),
    lambda a, b: np.select([a > 0, a < 0], [b, a]),
    lambda a, b: np.pad(a, 1, constant_values=b),
    lambda a, b: np.nan_to_num(a, nan=b),
    lambda a, b: np.stack([a, b]),
    lambda a, b: np.hstack([a, b]),
    lambda a, b: np.concatenate([a, b], None),
    lambda a, b: np.array([a, b]),
    lambda a, b: np.max(a, initial=b),
    lambda a, b: np.sum(a, initial=b),
    lambda a, b: np.add.outer(a, b),
    lambda a, b: np.zeros(3, np.result_type(a, b)) + a,
]
OF_ONE = [np.negative, np.invert, np.abs, np.sign, np.signbit, np.floor, np.rint, np.isnan, np.isposinf, np.square]
OF_ONE += [np.sqrt, np.sinc, np.logical_not, np.bitwise_count, np.nan_to_num, np.round, np.real]
OF_ONE += [np.sum, np.prod, np.mean, np.var, np.max, np.ptp, np.any, np.argmin, np.count_nonzero, np.cumsum, np.diff]
OF_ONE += [np.nansum, np.nanmax, np.nanmean, np.nanvar, np.average, np.linalg.norm, np.tril, np.isneginf]
OF_ONE += [lambda a: np.round(a, 1), lambda a: np.round(a, -1), lambda a: np.vecdot(a, a), lambda a: np.roll(a, 1)]
# Whether these share memory with their operand, and whether they give a scalar, is up to NumPy.
ALIASES = [np.copy, np.zeros_like, np.ones_like, np.asarray, np.array, np.squeeze, np.flip, np.transpose, np.positive]
ALIASES += [np.atleast_1d, np.ravel, np.ascontiguousarray, lambda a: np.tile(a, ()), lambda a: np.repeat(a, 1)]
ALIASES += [lambda a: a[...], lambda a: a[()], lambda a: a[None], lambda a: a.T, lambda a: a.copy(), lambda a: a.view()]
ALIASES += [
    lambda a: a.reshape(a.shape),
    lambda a: a.astype(a.dtype, copy=False),
    lambda a: a.conj(),
    lambda a: a.clip(None, None),
    lambda a: np.diff(a, 0),
    lambda a: np.expand_dims(a, ()),
    lambda a: np.broadcast_arrays(a, a)[0],
    lambda a: np.moveaxis(a, (), ()),
    lambda a: np.rot90(a, 0),
    lambda a: np.take(a, 0),
    lambda a: np.pad(a, 0),
    lambda a: np.full(a.shape, a),
    lambda a: np.zeros(a.shape, a.dtype),
    lambda a: np.arange(a.size).reshape(a.shape),
]


def stored(a, key, value):
    a[key] = value
    return a


class WildFunction(RandomFunction):
    """Its steps write into earlier values, so it works on copies of its inputs.

    It returns every value, and which of them are scalars. A `smooth` one has f64 alone, and is differentiable.
    """

    def __init__(self, seed, smooth=False):
        super().__init__(seed, smooth)
        self.results = range(len(self.inputs) + len(self.steps))

    def __call__(self, *inputs):
        values = super().__call__(*inputs)
        return values if self.smooth else (*values, np.array([np.isscalar(it) for it in values]))

    def start(self, inputs):
        return [it.copy() for it in inputs]

    def shape(self):
        return [self.random.choice([0, *[1, 2, 3, 4] * 5]) for _ in range(self.random.choice([0, 0, 1, 1, 2, 3]))]

    def dtype(self):
        return np.dtype(self.random.choice([*DTYPES.values(), bool, np.uint8, np.float32, *[np.float64] * 3]))

    def array(self, shape):
        if self.smooth:
            return super().array(shape)
        dtype, values = self.dtype(), self.numbers.integers(-3, 4, shape)
        if dtype.kind in "iu" and self.random.random() < 0.5:
            ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 44], dtype)
            return np.asarray(self.numbers.choice(ends, shape))
        return np.asarray(values if dtype.kind in "iub" else values / 2).astype(dtype)

    def number(self):
        choose = self.random.choice
        typed = np.asarray(choose([0, 1, 3, -2, 200])).astype(self.dtype())
        return choose([choose(EDGES), choose(FLOATS), choose([0, 1, 2, 3, -1, 300, True, False]), 1, typed[()], typed])

    def draw(self, x):
        choose = self.random.choice
        of_one, alias, of_two, in_place, ufunc = map(choose, (OF_ONE, ALIASES, OF_TWO, IN_PLACE, UFUNCS))
        number, key, dtype, tame = self.number(), self.key(x.shape), self.dtype(), super().draw(x)
        key = choose([key, tuple(it for it in key if it is not None and it is not ...)])
        if self.smooth:
            number, in_place = choose([0, 1, 2, -0.5, True]), choose([operator.iadd, operator.isub, operator.imul])
        writes = [
            lambda a, b: a[key],
            *[lambda a, b: alias(a)] * 2,
            lambda a, b: in_place(a, number),
            lambda a, b: in_place(a, b),
            lambda a, b: operator.iadd(a, True),
            lambda a, b: stored(a, key, number),
            lambda a, b: stored(a, key, b),
            lambda a, b: stored(a, key, b.sum()),
            lambda a, b: (a.fill(number), a)[1],
        ]
        if self.smooth:
            return choose([tame, tame, *writes])
        return choose(
            [
                tame,
                *writes,
                *[lambda a, b: of_one(a), lambda a, b: of_two(a, number)] * 2,
                lambda a, b: of_two(number, a),
                lambda a, b: of_two(a, b),
                lambda a, b: a.astype(dtype),
                lambda a, b: stored(a, a > 0, number),
                lambda a, b: ufunc(b, number, out=a),
                lambda a, b: ufunc(a, b, out=a, where=a > 0),
            ]
        )
