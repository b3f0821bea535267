"""All the ways through a function, as one expression."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from .arithmetic import example, is_symbolic, stored
from .facts import Condition, Facts
from .numbers import Extent, running_trial, whole_operation
from .polynomials import Polynomial
from .trials import Trial, current

Function = TypeVar("Function", bound=Callable[..., Any])


def selected(condition: Condition, if_true: Any, if_false: Any) -> Any:
    """Of two whole numbers, or of two tuples of them."""
    if isinstance(if_true, tuple):
        members = map(functools.partial(selected, condition), if_true, if_false)
        return getattr(if_true, "_make", tuple)(members)
    if stored(if_true) == stored(if_false):
        return if_true
    flag = Extent(Polynomial.of(condition.flag))
    return flag if (stored(if_true), stored(if_false)) == (1, 0) else whole_operation("select", flag, if_true, if_false)


def every_branch(function: Callable[[], Any], facts: Facts) -> Any:
    """What the function gives wherever the facts hold. It is run once for each way through its comparisons."""

    def beyond(script: Sequence[bool]) -> Any:
        with Trial(facts, script=script).running() as trial:
            result = function()
        result = int(result) if type(result) is bool else result
        outcomes = [it.outcome for it in trial.guards]
        for place in reversed(range(len(script), len(outcomes))):
            other = beyond([*outcomes[:place], False])
            with Trial(facts).running():
                result = selected(trial.guards[place].condition, result, other)
        return result

    return beyond(())


def branchless(function: Function) -> Function:
    """For a function that gives whole numbers. On open extents its branches become choices, and not guards."""

    @functools.wraps(function)
    def merged(*arguments: Any) -> Any:
        if (trial := current()) is None:
            return function(*arguments)
        return every_branch(lambda: function(*arguments), trial.facts)

    return cast(Function, merged)


def preferably(function: Callable[..., bool], *arguments: Any) -> bool:
    """A choice of which either answer is right. The trial notes where it is the better one, and records no guard."""
    if is_symbolic(answer := branchless(function)(*arguments)):
        running_trial().preferences.append(stored(answer if example(answer) else 1 - answer))
    return bool(example(answer))
