"""The planner's revisions.

A bundle finds a kernel by its formula, and a recipe stores differentiated and translated graphs, so both depend on how
calls were planned when they were made. Each names that revision, and later changes are off while planning for it.

Ask `in_force` while tracing, differentiating, translating or partitioning, and keep what depends on the answer only
through `revision_cache`. Never ask it while generating code: a kernel's text follows from its formula and schedule.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

UNNAMED = 0  # That of a file which names none.
NEWEST = 1

# Every change to a formula, a derivative, a translation or a region's edge, with the revision that brought it.
CHANGES: dict[str, int] = {
    # Tracing
    "a traced function runs once": 1,  # Before, a second run took every np.zeros and its like for traced numbers.
    "NumPy's types in rare cases": 1,  # Of np.round and np.vecdot of bf16 and f8, and of joined Python numbers.
    "an inlined function gets copies of its arguments": 1,
    "an inlined function traces the weights that it is given": 1,
    # Derivatives
    # Built-in operators
    # Errors that kernels find
    "kernels check their data": 1,
    # Partitioning
    "a vector that a matrix multiplies is stored": 1,
    "short rows of all pairs are spelt out": 1,
    "views that a broadcast hides are not counted": 1,
    "an image that is resampled keeps the order of its axes": 1,
    "resampled lines are stored": 1,
    "padding needs no index": 1,
    "groups of a few channels are summed by channel": 1,
    "a sum with positions follows memory": 1,
    "numbers that follow from a count are stored": 1,
    "a reshaped map takes its group's frame": 1,
    # Matrix products
    # The torch.compile back end
    "numbers that do not fit stay with torch": 1,
    "a whole quotient's divisor is not rounded": 1,
    "copies that realign memory are kept": 1,
    "gradients read unrounded statistics and powers": 1,
    "values stored for broadcasting are not rounded": 1,
    "writes at indices": 1,
    "pooling and upsampling": 1,
    "inputs are updated in place": 1,
    "foreach operators and fma": 1,
    "group norm is the same on every device": 1,
    "channels last around convolutions": 1,
    "residual streams lie in rows": 1,
    "sums at indices": 1,
    "unused results get one zero": 1,
    "the places of maxima are saved narrow": 1,
    "a bias joins a staggered product": 1,
    "a convolution's bias joins the regions": 1,
    "the CPU's constants are made once": 1,
    "hardsigmoid's slope in f64 is eager's": 1,
}

_revision = ContextVar("revision", default=NEWEST)
current_revision = _revision.get


def in_force(change: str) -> bool:
    """Whether a change holds for what this thread is planning."""
    return CHANGES[change] <= current_revision()


class planning_as:
    """Within the block, this thread plans as that revision does."""

    __slots__ = ("_revision", "_token")

    def __init__(self, revision: int) -> None:
        self._revision = revision

    def __enter__(self) -> None:
        self._token = _revision.set(self._revision)

    def __exit__(self, *error: object) -> None:
        _revision.reset(self._token)


def at_own_revision(method: Function) -> Function:
    """Run a function as the `_revision` of its first argument."""

    @functools.wraps(method)
    def run(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with planning_as(self._revision):
            return method(self, *arguments, **keywords)

    return cast(Function, run)


def revision_cache(size: int | None, typed: bool = False) -> Callable[[Function], Function]:
    """As `functools.lru_cache`, with each revision's results apart."""

    def decorate(function: Function) -> Function:
        caches = [functools.lru_cache(size, typed)(function) for _ in range(NEWEST + 1)]

        @functools.wraps(function)
        def cached(*arguments: Any, **keywords: Any) -> Any:
            return caches[current_revision()](*arguments, **keywords)

        return cast(Function, cached)

    return decorate
