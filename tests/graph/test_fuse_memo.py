"""A repeated call of a fused function does not trace again, and never uses a stale value."""

import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest

import opgen

X = np.float32([1, 2, 3])
HELPERS = """
import dataclasses, functools, numpy as np, opgen
count, log, box, PLACE = 0, [], [0], 0
K, TABLE, LARGE, OPTIONS = 2, np.float32([1, 2, 3]), np.ones(2**21, np.float32), {"scales": [2]}

@dataclasses.dataclass
class Settings:
    scale: float = 2
    shared = 2

    @property
    def twice(self):
        return 2 * self.scale

    def __call__(self, x):
        return x * self.shared

    def append(self, x):
        return x * self.scale

def bumped(x):
    y = x.copy()
    y[PLACE] += 1
    return y

class Slotted:
    __slots__ = ("scale",)

settings, slotted = Settings(), Slotted()
slotted.scale = 2

@functools.wraps(np.sum)
def wrapper(x):
    return x * K

def inner(x):
    return x * K

@opgen.fuse
def helper(x):
    return inner(x)

def f(x):
    global count
    count += 1
    log.append(x.shape)
    box[0] += 1
    return {}
"""


@pytest.mark.parametrize(
    "expression, change, is_kept",
    [
        ("helper(x)", "K = 5", True),
        ("helper(x)", "inner = lambda x: x * 7", True),
        ("x * opgen.transform(inner, x)[0]", "inner.__code__ = (lambda x: x * 9).__code__", True),
        ("wrapper(x)", "K = 5", True),
        ("x * TABLE", "TABLE[1] = 9", True),
        ("x * (TABLE * 2)", "TABLE[1] = 9", True),
        ("x * TABLE.sum()", "TABLE += 1", True),
        ("x * OPTIONS['scales'][-1]", "OPTIONS['scales'].append(3)", True),
        ("x * settings.twice", "settings.scale = 3", True),
        ("settings.append(x)", "settings.scale = 3", True),
        ("bumped(x)", "PLACE = 1", True),
        ("settings(x)", "Settings.shared = 3", True),
        ("settings(x)", "settings.shared = 3", True),
        ("x * slotted.scale", "slotted.scale = 3", True),
        ("x * getattr(settings, 'sc' + 'ale')", "settings.scale = 3", False),
        ("x * LARGE[-3:]", "LARGE[-1] = 4", False),
        ("x * len(log)", "log.clear()", False),
    ],
)
def test_a_function_is_traced_again_only_after_a_change(expression, change, is_kept):
    space = {"__name__": __name__}
    exec(HELPERS.replace("return {}", f"return {expression}"), space)
    fused = opgen.fuse(space["f"])
    before = [fused(X) for _ in range(3)][-1]
    assert space["count"] == (1 if is_kept else 3)
    exec(change, space)
    after = fused(X)
    assert after.tolist() == eval(expression, space | {"x": X}).tolist() != before.tolist()


def test_numbers_keywords_and_objects_as_arguments():
    traced = []

    @dataclasses.dataclass
    class Settings:
        scale: float

    def function(x, settings, *, factor=1):
        traced.append(1)
        return x * (settings.scale * factor)

    settings = Settings(2)
    assert [opgen.fuse(function)(X, settings, factor=it)[0] for it in (1, 2, 1, 2)] == [2, 4, 2, 4]
    assert len(traced) == 2
    settings.scale = 3
    assert opgen.fuse(function)(X, settings, factor=1)[0] == 3


def test_a_gradient_made_anew_for_each_call_is_traced_once():
    counter = types.SimpleNamespace(traces=0)

    def function(x):
        counter.traces += 1
        return x * 3

    assert [opgen.vjp(function, 0)(X, X)[0] for _ in range(3)] == [3, 3, 3] and counter.traces == 1


def test_what_a_function_captures_dies_with_it():
    def scaled_by(scales):
        return lambda x: x * scales

    scales = X.copy()
    reference = weakref.ref(scales)
    assert opgen.fuse(scaled_by(scales))(X).tolist() == [1, 4, 9]
    del scales
    gc.collect()
    assert reference() is None
