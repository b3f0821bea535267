"""Arithmetic on extents, plain or open. Python's own `min`, `max` and `math` would need a guard or a plain number."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .expressions import Number
from .numbers import Extent, Symbolic, is_real, is_zero, real_operation, running_trial, whole, whole_operation
from .polynomials import Polynomial, atom
from .trials import Restart, Trial, current


def is_symbolic(number: Any) -> bool:
    return isinstance(number, Symbolic)


def stored(number: Any) -> Number:
    """As a program holds it."""
    return number.form.expression if isinstance(number, Symbolic) else number


def _extreme(op: str, a: Any, b: Any) -> Any:
    if not (isinstance(a, Symbolic) or isinstance(b, Symbolic)):
        return min(a, b) if op == "minimum" else max(a, b)
    if is_real(a) or is_real(b):
        return real_operation(op, a, b)
    low, high = running_trial().facts.range(Polynomial.of(getattr(a - b, "form", a - b)))
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (op == "maximum") else b
    return whole_operation(op, *sorted((a, b), key=lambda it: it.form.rank if type(it) is Extent else -1))


def smallest(*numbers: Any) -> Any:
    return min(numbers) if current() is None else functools.reduce(functools.partial(_extreme, "minimum"), numbers)


def largest(*numbers: Any) -> Any:
    return max(numbers) if current() is None else functools.reduce(functools.partial(_extreme, "maximum"), numbers)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def power_of_two(at_least: float) -> int:
    return 1 << largest(0, math.ceil(at_least) - 1).bit_length()


def isqrt(number: int) -> int:
    return whole_operation("isqrt", number) if isinstance(number, Symbolic) else math.isqrt(number)


def common_factor(numbers: Iterable[Any]) -> int:
    """The greatest, or of open extents the greatest that shows in their forms. They must be positive."""
    first, *others = numbers
    if not any(map(is_symbolic, (first, *others))):
        return math.gcd(first, *others)
    contents = [math.gcd(*it.form.terms.values()) if is_symbolic(it) else it for it in (first, *others)]
    rest = first // contents[0]
    return math.gcd(*contents) * (1 if any(it % rest for it in others) else rest)


def is_plural(extent: int) -> bool:
    """Whether an axis needs a loop. An open one gets it, even though it may have a single element."""
    return isinstance(extent, Symbolic) or extent > 1


def is_equal(a: Any, b: Any) -> bool:
    """Where `==` will not do, since a coincidence changes the result. If they are equal, so are their forms."""
    retrace_if_equal((a, b))
    return a == b


def are_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(is_equal, a, b))


def retrace_if_equal(*pairs: tuple[Any, Any]) -> None:
    """Before refusing extents that differ in form: where a pair is equal after all, the trial starts again."""
    for a, b in pairs:
        if is_symbolic(difference := a - b) and is_zero(difference):
            if is_symbolic(folded(difference.form)):  # Nothing less would give them one form.
                running_trial().pin(difference.form)
            raise Restart


def settled(extent: Any) -> Any:
    """With a guard that an open extent is not 0. Where it is, the trial starts again, and finds a plain 0."""
    if is_symbolic(extent) and not extent > 0:
        retrace_if_equal((extent, 0))
    return extent


def example(number: Any) -> Any:
    """Its value at the trial's own point, with no guard. Only for what cannot differ elsewhere, or cannot matter."""
    return running_trial().value(number.form.expression) if isinstance(number, Symbolic) else number


def magnitude(number: Any) -> Any:
    """For ordering strides. Where an extent of 1 makes two equal, the one with more open factors is the larger."""
    if type(number) is not Extent:
        return abs(number)
    return abs(example(number)) + 1 - 2.0 ** -max(map(len, number.form.terms))


def folded(polynomial: Polynomial) -> Any:
    """With a plain number for each atom that the trial's facts fix."""
    terms = (
        coefficient * math.prod(whole_operation(it.op, *it.operands) for it in monomial)
        for monomial, coefficient in polynomial.terms.items()
    )
    return sum(terms, whole(Polynomial()))


def on_open_extents(trial: Trial, function: Callable[[dict[str, Any]], Any]) -> Any:
    """Call a function with the extents of the trial's point, by name, and again whenever the trial restates one."""
    own = {name: Polynomial.of(atom("extent", name)) for name in trial.point or ()}
    with trial.running():
        while True:
            try:
                return function({name: folded(trial.restated.get(name, it)) for name, it in own.items()})
            except Restart:
                trial.preferences.clear()


def with_numbers(record: Any, replace: Callable[[Any], Any]) -> Any:
    """A record of nested tuples, with `replace(it)` for each open number."""
    if isinstance(record, tuple):
        return getattr(record, "_make", tuple)([with_numbers(it, replace) for it in record])
    return replace(record) if isinstance(record, Symbolic) else record
