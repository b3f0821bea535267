"""An operator's arithmetic, free of loops, layouts and targets."""

import importlib
from collections.abc import Sequence

from opgen_runtime._plan import Formula

from .elements import value_type
from .reducers import Reducer
from .values import Value, postorder


class Program:
    """A function of `opgen._lower.programs` fills this in: it loads, reduces at most once, and stores.

    The leaves of its expressions are `element` (an operand's number), `parameter` (a scalar's name) and
    `reduced` (a field of the reducer's state).
    """

    def __init__(self, formula: Formula, index_type: str) -> None:
        self.formula, self.index_type = formula, index_type
        self.options = formula.options
        self.reducer: Reducer | None = None
        self.terms: Sequence[Value] = ()
        self.stores: dict[int, Value] = {}
        self._operands = {slot.name: number for number, slot in enumerate(formula.slots)}

    @classmethod
    def of(cls, formula: Formula, index_type: str) -> "Program":
        """`index_type` is the unsigned type of positions."""
        program = cls(formula, index_type)
        getattr(importlib.import_module(f"opgen._lower.programs.{formula.family}"), formula.op)(program)
        assert formula.reduces == (program.reducer is not None) and formula.revisits == bool(program.late_outputs)
        return program

    def __contains__(self, name: str) -> bool:
        return name in self._operands or name in dict(self.formula.scalars)

    def dtype(self, name: str) -> str:
        """The stored type of an operand."""
        return self.formula.slots[self._operands[name]].dtype

    @property
    def computing_type(self) -> str:
        """f64 if the first input or any output has it, else f32."""
        deciding = [slot for slot in self.formula.slots if slot.role in ("output", "result")]
        return "f64" if any(slot.dtype == "f64" for slot in (self.formula.slots[0], *deciding)) else "f32"

    def element(self, name: str) -> Value:
        """An input's element, widened exactly: narrow floats are f32, and other types stay as they are."""
        slot = self.formula.slots[self._operands[name]]
        type = self.index_type if slot.role == "position" else value_type(slot.dtype)
        return Value("element", (), type, self._operands[name])

    def load(self, name: str) -> Value:
        """An input's element in the computing type."""
        return self.element(name).to(self.computing_type)

    def scalar(self, name: str) -> Value:
        return Value("parameter", (), value_type(dict(self.formula.scalars)[name]), name)

    def reduce(self, reducer: Reducer, *terms: Value) -> list[Value]:
        """The reducer's state once it has seen the terms of a whole row."""
        assert self.reducer is None, "a program reduces once"
        self.reducer, self.terms = reducer, terms
        return [Value("reduced", (), it.type, field) for field, it in enumerate(reducer.lift(terms))]

    def store(self, name: str, value: Value) -> None:
        """Rounded to the operand's type as `elements.narrow` says."""
        self.stores[self._operands[name]] = value

    def _outputs(self, role: str) -> dict[int, Value]:
        return {number: it for number, it in self.stores.items() if self.formula.slots[number].role == role}

    @property
    def early_outputs(self) -> dict[int, Value]:
        """Those that can be written while the row is being reduced."""
        return {number: it for number, it in self._outputs("output").items() if not _needs_reduction(it)}

    @property
    def late_outputs(self) -> dict[int, Value]:
        return {number: it for number, it in self._outputs("output").items() if _needs_reduction(it)}

    @property
    def results(self) -> dict[int, Value]:
        return self._outputs("result")


def leaves(values: Sequence[Value]) -> list[Value]:
    seen: dict[Value, None] = {}
    for value in postorder(values, seen.__contains__):
        seen[value] = None
    return [value for value in seen if not value.args]


def _needs_reduction(value: Value) -> bool:
    return any(leaf.op == "reduced" for leaf in leaves([value]))
