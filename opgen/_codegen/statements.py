"""Control flow and side effects, and a builder for them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._lower import Operand, Value, broadcast, pack, typed, unpack

Values = Sequence[Value]


class Effect(NamedTuple):
    """A store or a barrier. Values that depend on `token` are computed after it."""

    macro: str
    args: Values
    attr: Any = None
    token: Value | None = None


class Loop(NamedTuple):
    counter: Value
    bounds: Values
    carried: Values
    initial: Values
    body: list["Statement"]
    following: Values
    results: Values


class When(NamedTuple):
    condition: Value
    body: list["Statement"]
    if_true: Values
    if_false: Values
    results: Values


Statement = Effect | Loop | When


def _variable(like: Value) -> Value:
    if like.op == "pack":
        return pack([_variable(scalar) for scalar in like.args])
    return Value("variable", (), like.type, lanes=like.lanes)


def _flat(values: Values, like: Values) -> list[Value]:
    """The machine values behind `values`, each spread over as many lanes as its model."""
    flat: list[Value] = []
    for value, model in zip(values, like, strict=True):
        if model.op == "pack":
            flat += unpack(value) if value.op == "pack" else [value] * model.lanes
        else:
            flat.append(broadcast(value, model.lanes))
    return flat


class Builder:
    """Collects statements in order. Expressions need no placing: each lands where its inputs are ready."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []

    def _nested(self, build: Callable[[], Values | None]) -> tuple[list[Statement], Values]:
        outer, self.statements = self.statements, []
        values = build() or ()
        body, self.statements = self.statements, outer
        return body, values

    def effect(self, macro: str, *args: Value, attr: Any = None) -> None:
        self.statements.append(Effect(macro, args, attr))

    def compute(self, values: Values) -> None:
        """Have these ready before what follows."""
        self.statements.append(Effect("", [scalar for value in values for scalar in unpack(value)]))

    def barrier(self, macro: str = "barrier") -> Value:
        token = Value("variable", (), "bool")
        self.statements.append(Effect(macro, (), token=token))
        return token

    def mark(self) -> Value:
        """A token for this place in the order of effects."""
        token = Value("variable", (), "bool")
        self.statements.append(Effect("", (), token=token))
        return token

    def loop(
        self,
        start: Operand,
        stop: Value,
        step: Operand,
        body: Callable[[Value, Values], Values | None],
        initial: Values = (),
    ) -> Values:
        """`body(counter, carried)` gives the carried values of the next turn; the last ones are returned."""
        counter, carried, results = _variable(stop), [*map(_variable, initial)], [*map(_variable, initial)]
        statements, following = self._nested(lambda: body(counter, carried))
        bounds = typed(start, stop.type), stop, typed(step, stop.type)
        flat = [_flat(values, initial) for values in (carried, initial, following, results)]
        self.statements.append(Loop(counter, bounds, flat[0], flat[1], statements, flat[2], flat[3]))
        return results

    def when(self, condition: Value | None, body: Callable[[], Values | None], otherwise: Values = ()) -> Values:
        """The values of `body()` if the condition holds, else `otherwise`. No condition always holds."""
        if condition is None:
            return body() or ()
        statements, values = self._nested(body)
        results = [*map(_variable, otherwise)]
        flat = [_flat(it, otherwise) for it in (values, otherwise, results)]
        self.statements.append(When(condition, statements, *flat))
        return results
