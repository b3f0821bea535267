"""One run of ordinary code on open extents, in which each comparison gets an answer and becomes a guard."""

import contextlib
import contextvars
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from .._errors import Unimplemented
from .expressions import evaluator
from .facts import Condition, Facts, Guard
from .polynomials import Polynomial, atom

Point = Mapping[str, int]

_MAX_GUARDS = 200
# The table of nodes is weak, and drops an entry wherever its node happens to die.
_OWN_PACKAGES = ("opgen", "opgen_runtime", "weakref")

_current: contextvars.ContextVar["Trial | None"] = contextvars.ContextVar("trial", default=None)
current = _current.get


class Restart(BaseException):
    """An equality has come to light, and the code must run again so that equal numbers have one form throughout."""


def _askers() -> Iterator[tuple[FrameType, bool]]:
    """The callers, innermost first, each with whether it is the user's. Python's library and NumPy ask for others."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package in _OWN_PACKAGES:
            yield from [(frame, False)] * (not module.startswith(str(__package__)))
        elif package != "numpy" and package not in sys.stdlib_module_names:
            yield frame, True
        frame = frame.f_back


def is_user_asking() -> bool:
    return next((is_users for _, is_users in _askers()), False)


def _users_line() -> str | None:
    """Within the function that is being exported."""
    inside = itertools.takewhile(
        lambda it: not str(it[0].f_globals.get("__name__")).startswith("opgen._export"), _askers()
    )
    return next((f"{frame.f_code.co_filename}, line {frame.f_lineno}" for frame, is_users in inside if is_users), None)


class Trial:
    """Answers as at `point`, or else by `script` and then with yes.

    `guards` must hold for the run to be right; `preferences` only for it to be the best. In an `is_generic` trial
    opgen's own code takes two numbers for equal only if they always are, so no coincidence becomes a guard. Such a
    trial is restarted when a guard makes an equality, and `restated` then gives some extents in terms of others.
    """

    def __init__(
        self, facts: Facts, point: Point | None = None, script: Sequence[bool] = (), is_generic: bool = False
    ) -> None:
        self.premises = self.facts = facts
        self.point, self.is_generic = point, is_generic
        self.guards: list[Guard] = []
        self.preferences: list[Any] = []
        self.restated: dict[str, Polynomial] = {}
        self.value = evaluator(point or {})
        self.line: str | None = None  # The user's, at the latest guard.
        self.numpy: Any  # Set by the tracer, which knows what NumPy makes of a number.
        self._script = iter(script)

    @contextlib.contextmanager
    def running(self) -> Iterator["Trial"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def holds(self, guard: Guard) -> bool:
        if (known := self.facts.verdict(guard)) is not None:
            return known
        condition = guard.condition
        outcome = next(self._script, True) if self.point is None else bool(self.value(condition.flag.expression))
        self._record(Guard(condition, outcome))
        if len(self.guards) > _MAX_GUARDS:
            raise Unimplemented(f"the function makes more than {_MAX_GUARDS} decisions by its open extents")
        if self.is_generic:
            self.line = _users_line() or self.line
            self._notice_equality(condition.subject)
        return outcome == guard.outcome

    def _record(self, guard: Guard) -> None:
        self.guards.append(guard)
        self.facts = self.facts.given(guard)

    def _notice_equality(self, subject: Polynomial) -> None:
        low, high = self.facts.range(subject)
        if low == high and (subject.only_atom or self._solve(subject - Polynomial.of(low))):
            raise Restart

    def _solve(self, zero: Polynomial) -> bool:
        """Restate an extent by others, or by its own quotient if the equality fixes its remainder."""
        for name in sorted(zero.extents - self.restated.keys(), reverse=True):
            own = Polynomial.of(atom("extent", name))
            if (sign := zero.terms.get(*own.terms)) not in (1, -1):
                continue
            rest = own - zero.scaled(sign)
            factor, multiple = rest.factored
            quotient = multiple.only_atom
            is_remainder = quotient and quotient.op == "floor_divide" and quotient.operands[1] == factor
            is_used = any(name in it.extents for it in self.restated.values())
            if (name not in rest.extents or is_remainder) and not is_used:
                self.restated[name] = rest
                return True
        return False

    def pin(self, number: Any) -> None:
        """Make the guards fix each extent that the number depends on."""
        assert self.point is not None
        for name in sorted(number.extents):
            guard = Guard(Condition(Polynomial.of(atom("extent", name)), True, self.point[name]), True)
            if not self.facts.verdict(guard):
                self._record(guard)
            self.restated.pop(name, None)
