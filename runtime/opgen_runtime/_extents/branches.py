"""All the ways through a function, as one expression."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from .arithmetic import example, is_symbolic, stored, with_numbers
from .expressions import Number
from .facts import Condition, Facts, Guard
from .numbers import Extent, running_trial, whole_operation
from .polynomials import Polynomial, expression
from .trials import Trial, current

Function = TypeVar("Function", bound=Callable[..., Any])


def selected(condition: Condition, if_true: Any, if_false: Any) -> Any:
    """Of two whole numbers, or of two tuples of them. None stands for a way that does not matter."""
    if if_true is None or if_false is None:
        return if_false if if_true is None else if_true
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
        # Every way through the caller asks again, and can share an answer that rests on none of its guards.
        facts, key = trial.facts if trial.is_generic else trial.premises, (function, with_numbers(arguments, stored))
        if key not in facts.answers:
            facts.answers[key] = every_branch(lambda: function(*arguments), facts)
        return facts.answers[key]

    return cast(Function, merged)


def preferably(function: Callable[..., bool], *arguments: Any) -> bool:
    """A choice of which either answer is right. The trial notes where it is the better one, and records no guard."""
    if is_symbolic(answer := branchless(function)(*arguments)):
        running_trial().preferences.append(stored(answer if example(answer) else 1 - answer))
    return bool(example(answer))


def decided(function: Callable[[], bool]) -> bool:
    """The function's answer, with guards for only those of its comparisons that matter to it."""
    if (trial := current()) is None:
        return function()
    with Trial(trial.facts, trial.point).running() as scratch:
        answer = function()
    needed = scratch.guards
    for guard in scratch.guards:
        others = [it for it in needed if it is not guard]
        if not is_symbolic(every_branch(function, functools.reduce(Facts.given, others, trial.facts))):
            needed = others
    for guard in needed:
        trial.holds(guard)
    return answer


def every_one(flags: Sequence[Number]) -> Number:
    """As a program holds it: 1 where none of them is 0."""
    return (
        functools.reduce(lambda rest, it: expression("select", it, rest, 0), [*dict.fromkeys(flags)][::-1])
        if flags
        else 1
    )


def all_of(guards: Sequence[Guard]) -> Number:
    flags = ((it.condition.flag.expression, it.outcome) for it in guards)
    return every_one([flag if outcome else expression("equal", flag, 0) for flag, outcome in flags])
