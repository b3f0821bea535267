"""Each way in which a function can reach a value is either watched, or makes every call trace again."""

import builtins
import math

import numpy as np
import pytest

import opgen
from opgen_runtime._graph import evaluate
from opgen_runtime._ops.fuse import split_arguments

pytestmark = pytest.mark.no_compile

X = np.float32([1, 2, 3])
DEFINITIONS = """
import abc, builtins, collections, dataclasses, enum, functools, math, types, typing, numpy as np, opgen
K, traces, T = 2, 0, typing.TypeVar("T")

class Pair(typing.NamedTuple):
    low: float = 1
    def scaled(self): return self.low * K

class Mode(enum.Enum):
    A, B = 1, [2]
    def scaled(self): return K
    @classmethod
    def _missing_(cls, value): return cls.A if K == 2 else cls.B

class Level(enum.IntEnum):
    ONE = 1
    def scaled(self): return K

class Number(float):
    def scaled(self): return K

class Meta(type):
    factor = 2
    def __getitem__(cls, key): return K
    @property
    def scaled(cls): return K

class Table(metaclass=Meta): pass

class Base(abc.ABC, typing.Generic[T]):
    factor = 2
    def __call__(self): return 2
    def sum(self, **options): return K
    def append(self, value): return K
    def _store(self, value): self.stored = K * value
    setting = property(None, _store)

class Plain(Base): pass
class Other(Base):
    factor = 3

@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    factor: float = 2
    sizes: list = dataclasses.field(default_factory=lambda: [2])

@functools.lru_cache
def cached(): return np.float32([K])

def optional(holder):
    try:
        return holder.extra
    except AttributeError:
        return 2

def stored():
    plain.setting = 1
    return plain.stored

def helper(k=2): return k

pair, number, plain, frozen, made = Pair(), Number(1), Plain(), Frozen(), type("Made", (), {"factor": 2})
plain.own, plain.stored, counts, part = 2, 2, collections.Counter(a=2), functools.partial(helper)
Made = eval("type('Made', (), {'factor': 2})", {})
fused = opgen.fuse(helper)
fused.factor = part.factor = Mode.A.factor = 2

@opgen.fuse
def f(x, given=None):
    global traces
    traces += 1
    return x * (EXPRESSION)

f.factor = 2
"""


def called(function, *arguments):
    """The evaluator stands in for the kernels."""
    graph, arrays = function._traced(*split_arguments(arguments, {}))
    return evaluate(graph.results, arrays, graph.scalars)[0].value.tolist()


@pytest.mark.parametrize(
    "expression, given, change, is_kept",
    [
        ("pair.scaled()", "None", "K = 3", True),
        ("Pair(2).scaled()", "None", "K = 3", True),
        ("given.scaled()", "pair", "K = 3", True),
        ("given[0]['a'].scaled()", "[{'a': pair}]", "Pair.scaled = lambda self: 3", True),
        ("next(iter(given)).factor", "{plain: 1}", "Base.factor = 3", True),
        ("Mode.A.scaled()", "None", "K = 3", True),
        ("given.scaled()", "Mode.A", "K = 3", True),
        ("given.scaled()", "Level.ONE", "K = 3", True),
        ("given.scaled()", "number", "K = 3", True),
        ("Mode['A'].factor", "None", "Mode.A.factor = 3", True),
        ("Mode.B.value[0]", "None", "Mode.B.value[0] = 3", True),
        ("1 + (Mode(9) is Mode.A)", "None", "K = 3", True),
        ("f.factor", "None", "f.factor = 3", True),
        ("fused.factor", "None", "fused.factor = 3", True),
        ("part.factor", "None", "part.factor = 3", True),
        ("Table.factor", "None", "Meta.factor = 3", True),
        ("Table.scaled", "None", "K = 3", True),
        ("Table[0]", "None", "K = 3", True),
        ("Made.factor", "None", "Made.factor = 3", True),
        ("plain()", "None", "Plain.__call__ = lambda self: 3", True),
        ("plain.factor", "None", "Plain.factor = 3", True),
        ("plain.factor", "None", "plain.factor = 3", True),
        ("plain.factor", "None", "plain.__class__ = Other", True),
        ("plain.own", "None", "plain.__dict__ = {'own': 3, 'stored': 2}", True),
        ("np.sum(plain)", "None", "K = 3", True),
        ("stored()", "None", "K = 3", True),
        ("optional(plain)", "None", "plain.extra = 3", True),
        ("optional(helper)", "None", "helper.extra = 3", True),
        ("optional(Table)", "None", "Table.extra = 3", True),
        ("1 + isinstance(number, Base)", "None", "Base.register(Number)", True),
        ("frozen.sizes[0] * Frozen().factor", "None", "frozen.sizes[0] = 3", True),
        ("counts['a']", "None", "counts.update('a')", True),
        ("math.tau", "None", "math.tau = 3", True),
        ("license", "None", "builtins.license = 3", True),
        ("cached()", "None", "K = 3; cached.cache_clear()", False),
        ("cached()", "None", "cached()[0] = 3", False),
        ("plain.append(1)", "None", "K = 3", False),
        ("helper.__defaults__[0]", "None", "helper.__defaults__ = (3,)", False),
        ("helper.__globals__['K']", "None", "K = 3", False),
        ("plain.__getattribute__('own')", "None", "plain.own = 3", False),
    ],
)
def test_a_kept_trace_sees_the_change(expression, given, change, is_kept, monkeypatch):
    monkeypatch.setattr(math, "tau", math.tau)
    monkeypatch.setattr(builtins, "license", 2, raising=False)
    space = {"__name__": __name__}
    exec(DEFINITIONS.replace("EXPRESSION", expression), space)
    given = eval(given, space)
    before = [called(space["f"], X, given) for _ in range(3)][-1]
    assert space["traces"] == (1 if is_kept else 3)
    exec(change, space)
    assert called(space["f"], X, given) == space["f"].__wrapped__(X, given).tolist() != before


def test_keys_that_are_equal_are_told_apart():
    function = opgen.fuse(lambda x, table: x * next(iter(table)))
    graphs = [function._traced(*split_arguments((np.int8([1]), {key: None}), {}))[0] for key in (1, 1.0)]
    assert [it.results[0].dtype for it in graphs] == [np.int8, np.float64]
