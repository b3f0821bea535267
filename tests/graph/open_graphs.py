"""Random functions with some of their extents left open."""

import itertools
import random

import numpy as np
from random_graphs import BINARY, UNARY, RandomFunction

import opgen


def halves_swapped(a, axis):
    first, second = np.split(a, [a.shape[axis] // 2], axis)
    return np.concatenate([second, first], axis)


def numbered(a, axis):
    return np.arange(a.shape[axis], dtype=np.float32).reshape(
        [-1 if it == axis % a.ndim else 1 for it in range(a.ndim)]
    )


class OpenFunction(RandomFunction):
    """Half of its steps follow the shape that they meet, and use its extents as numbers."""

    def draw(self, x):
        choose, axis = self.random.choice, self.random.randrange(max(x.ndim, 1))
        unary, binary, fixed, limit = choose(UNARY), choose(BINARY), super().draw(x), choose([1, 2, 5, 17])

        def along(a, *ends):
            return a[(slice(None),) * axis + (slice(*ends),)]

        steps = [
            lambda a, b: a / a.shape[axis],
            lambda a, b: a * (a.shape[axis] + 1) ** -0.5,
            lambda a, b: binary(a, numbered(a, axis)),
            lambda a, b: along(a, a.shape[axis] // 2),
            lambda a, b: along(a, (a.shape[axis] + 2) // 3, None),
            lambda a, b: binary(along(a, 1, None), along(a, -1)),
            lambda a, b: halves_swapped(unary(a), axis),
            lambda a, b: unary(a) if a.shape[axis] > limit else -a,
            lambda a, b: a.reshape(-1),
            lambda a, b: unary(a.reshape(a.shape[0] * a.shape[1], *a.shape[2:])).reshape(a.shape),
            lambda a, b: np.repeat(a, 2, axis),
            lambda a, b: np.roll(a, limit, axis),
            lambda a, b: np.pad(a, [(1, 2) if it == axis else (0, 0) for it in range(a.ndim)]),
            lambda a, b: a + np.ones(a.shape[axis:], np.float32),
        ]
        return choose(steps) if self.random.random() < 0.35 else fixed


def _works(function, shapes):
    try:
        with np.errstate(all="ignore"):
            results = function(*(np.zeros(shape, it.dtype) for shape, it in zip(shapes, function.inputs)))
        return [(np.ndim(it), it.dtype) for it in results]
    except (ValueError, IndexError, ZeroDivisionError):
        return None


class Opened:
    """Axes count from the end, as in broadcasting. `ranges` has the widest around the example in which NumPy works."""

    def __init__(self, seed):
        self.function, self.random = OpenFunction(seed), random.Random(seed)
        first = self.function.inputs[0]
        self.example = {axis: first.shape[axis] for axis in range(-first.ndim, 0)}
        self.ranges, usual = {}, _works(self.function, self.shapes({}))
        for axis in self.random.sample([*self.example], min(first.ndim, self.random.choice([1, 2, 2, 3]))):
            others = [*itertools.product(*(self._tried(*it) for it in self.ranges.values()))]

            def works(extent, axis=axis, others=others):
                points = ({axis: extent} | dict(zip(self.ranges, it)) for it in others)
                return all(_works(self.function, self.shapes(it)) == usual for it in points)

            low = high = self.example[axis]
            while low > 0 and works(low - 1):
                low -= 1
            while high < self.example[axis] + 9 and works(high + 1):
                high += 1
            if (
                high == self.example[axis] + 9
                and not self.ranges
                and first.size < 400
                and all(map(works, (255, 256, 700)))
            ):
                high = 700
            self.ranges |= {axis: (low, high)} if low < high else {}

    @staticmethod
    def _tried(low, high):
        return {*range(low, min(high, low + 3) + 1), high - 1, high}

    def _follows(self, array, axis):
        return -array.ndim <= axis and array.shape[axis] == self.example[axis]

    def shapes(self, point):
        return [
            [
                point[axis] if axis in point and self._follows(it, axis) else it.shape[axis]
                for axis in range(-it.ndim, 0)
            ]
            for it in self.function.inputs
        ]

    def exported(self, **options):
        dims = {axis: opgen.Dim(f"n{-axis}", min=low, max=high) for axis, (low, high) in self.ranges.items()}
        specs = [{axis: dim for axis, dim in dims.items() if self._follows(it, axis)} for it in self.function.inputs]
        return opgen.export(self.function, self.function.inputs, dynamic_shapes=specs, **options)

    def calls(self):
        """Inputs at the ranges' ends, at 1 where they have it, and in between."""
        picks = [min, max, lambda ends: min(max(ends[0], 1), ends[1]), *[lambda ends: self.random.randint(*ends)] * 3]
        points = {tuple((axis, pick(ends)) for axis, ends in self.ranges.items()): None for pick in picks}
        for point in points:
            shapes = self.shapes(dict(point))
            yield [
                self.function.array(shape).astype(it.dtype, copy=False)
                for shape, it in zip(shapes, self.function.inputs)
            ]
