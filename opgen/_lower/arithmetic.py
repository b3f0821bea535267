"""An operator's arithmetic, free of loops, layouts and targets."""

import importlib
from collections.abc import Sequence
from typing import NamedTuple

from opgen_runtime._arrays import DTYPES, computing_dtype, dtype_name
from opgen_runtime._devices import Target
from opgen_runtime._problems import Formula

from .elements import value_type
from .reducers import Reducer
from .values import Value, postorder


class Assertion(NamedTuple):
    """The fault of this number, wherever `fails` is true."""

    fault: int
    fails: Value


class Pass(NamedTuple):
    """One sweep that reduces a row. Its terms may use what earlier passes gave."""

    reducer: Reducer
    terms: Sequence[Value]
    checks: Sequence[Assertion] = ()


class Factor(NamedTuple):
    """One side of a matrix product, with the checks that are made on the way to it.

    If its last step rounds it, `unrounded` has what is rounded, under the name of the type.
    """

    value: Value
    checks: Sequence[Assertion]
    unrounded: dict[str, Value]


class Arithmetic:
    """A function of `opgen._lower.formulas` fills this in: it loads, reduces the row in some passes, and stores.

    The leaves of its expressions are `element` (an operand's number), `parameter` (a scalar's name) and
    `reduced` (a field of the passes' states, counted through). A `lookup` is an element at a computed distance.
    `target` is None for the plain forms. `online` asks for as few passes as possible, even at more arithmetic.
    """

    def __init__(self, formula: Formula, index_type: str, target: Target | None, online: bool) -> None:
        self.formula, self.index_type, self.target, self.online = formula, index_type, target, online
        self.options = formula.options
        self.passes: list[Pass] = []
        self.factors: list[Factor] = []
        self.state: list[Value] = []
        self.last_pass_start = 0
        self.stores: dict[int, Value] = {}
        self.store_checks: dict[int, Sequence[Assertion]] = {}
        self.placements: dict[int, tuple[Value, Value]] = {}
        self._operands = {slot.name: number for number, slot in enumerate(formula.slots)}

    @classmethod
    def of(cls, formula: Formula, index_type: str, target: Target | None = None, online: bool = False) -> "Arithmetic":
        """`index_type` is the unsigned type of positions."""
        arithmetic = cls(formula, index_type, target, online)
        getattr(importlib.import_module(f"opgen._lower.formulas.{formula.family}"), formula.op)(arithmetic)
        assert formula.reduces == bool(arithmetic.passes) and formula.revisits >= bool(arithmetic.late_outputs)
        return arithmetic

    def __contains__(self, name: str) -> bool:
        return name in self._operands or name in dict(self.formula.scalars)

    def dtype(self, name: str) -> str:
        """The stored type of an operand."""
        return self.formula.slots[self._operands[name]].dtype

    @property
    def computing_type(self) -> str:
        """The first input and the outputs decide it."""
        deciding = [slot for slot in self.formula.slots if slot.role in ("output", "result")]
        return self.computing_type_of(*(slot.name for slot in (self.formula.slots[0], *deciding)))

    def computing_type_of(self, *names: str) -> str:
        return dtype_name(computing_dtype(*(DTYPES[self.dtype(name)] for name in names)))

    def element(self, name: str) -> Value:
        """An input's element, widened exactly: narrow floats are f32, and other types stay as they are."""
        slot = self.formula.slots[self._operands[name]]
        type = self.index_type if slot.role == "position" else value_type(slot.dtype)
        return Value("element", (), type, self._operands[name])

    def lookup(self, name: str, distance: Value) -> Value:
        """As `element`, but so many elements further on."""
        element = self.element(name)
        return Value("lookup", (distance,), element.type, element.attr)

    def load(self, name: str) -> Value:
        """An input's element in the computing type."""
        return self.element(name).to(self.computing_type)

    def scalar(self, name: str) -> Value:
        return Value("parameter", (), value_type(dict(self.formula.scalars)[name]), name)

    def reduce(self, reducer: Reducer, *terms: Value, checks: Sequence[Assertion] = ()) -> list[Value]:
        """The reducer's state once it has seen the terms of a whole row."""
        first = self.last_pass_start = len(self.state)
        self.passes.append(Pass(reducer, terms, checks))
        self.state += [Value("reduced", (), it.type, field) for field, it in enumerate(reducer.lift(terms), first)]
        return self.state[first:]

    def store(self, name: str, value: Value, *, checks: Sequence[Assertion] = ()) -> None:
        """Rounded to the operand's type as `elements.narrow` says."""
        self.stores[self._operands[name]] = value
        self.store_checks[self._operands[name]] = checks

    def scatter(self, name: str, value: Value, distance: Value, inside: Value, checks: Sequence[Assertion]) -> None:
        """As `store`, but so many elements further on, and only where `inside` is true."""
        self.store(name, value, checks=checks)
        self.placements[self._operands[name]] = distance, inside

    @property
    def checks(self) -> list[Assertion]:
        """Each is listed with the first pass or store that needs its value, and is made in that one's sweep."""
        return [it for own in (*(this.checks for this in self.passes), *self.store_checks.values()) for it in own]

    def _outputs(self, *roles: str) -> dict[int, Value]:
        return {number: it for number, it in self.stores.items() if self.formula.slots[number].role in roles}

    def _is_late(self, value: Value) -> bool:
        return any(leaf.op == "reduced" and leaf.attr >= self.last_pass_start for leaf in leaves([value]))

    @property
    def early_outputs(self) -> dict[int, Value]:
        """Those that can be written during the last pass."""
        return {number: it for number, it in self._outputs("output", "tally").items() if not self._is_late(it)}

    @property
    def late_outputs(self) -> dict[int, Value]:
        return {number: it for number, it in self._outputs("output", "tally").items() if self._is_late(it)}

    @property
    def results(self) -> dict[int, Value]:
        return self._outputs("result")


def leaves(values: Sequence[Value]) -> list[Value]:
    seen: dict[Value, None] = {}
    for value in postorder(values, seen.__contains__):
        seen[value] = None
    return [value for value in seen if not value.args]
