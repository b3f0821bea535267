"""A model's stored cases: what torch gives at some extents and over a few calls, with a range for each result."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opgen_runtime._archive import (
    FINGERPRINT,
    FINGERPRINT_LENGTH,
    Filling,
    Samples,
    StoredCase,
    StoredCases,
    fingerprint,
)
from opgen_runtime._arrays import dense, shape_text
from opgen_runtime._errors import InvalidArgument, Unimplemented
from opgen_runtime._extents import Point
from opgen_runtime._graph import Expected
from opgen_runtime._program import extents_of, extents_text, input_shape, inputs_of
from opgen_runtime.torch._backend import element_type, value_of

from .._cases import exact_ranges
from .._export import Exported, PlannedCall, at_point
from .arrays import as_numpy, as_torch
from .isolating import restoring
from .lowering import AtenGraph
from .made_up import MadeUp, filling_of, trial_points
from .reference import Pair, Runs, keeps_hidden_state, results_of_source

# In terms of products, of which torch does some ten thousand million a second on one core. An element counts as many.
_AFFORDABLE_TERMS, _NEEDED_TERMS, _TERMS_TO_AN_ELEMENT = 2**33, 2**37, 64
_LAST_CALLS = 3
_SAMPLES, _SAMPLES_TO_A_MISS = 1024, 100
# A range is so many times the noisy run's error wide on each side, and so many roundings of the computing type more.
_SPREADS, _ROUNDINGS = 6, 64
_ROW_ELEMENTS = 32
_TELLING_SHARE = 0.1
# Of the model's own results, that may lie outside the ranges.
_OUTSIDE_SHARE = 0.05


class _Call(NamedTuple):
    point: Point
    inputs: tuple[Filling, ...]


def _expected(pair: Pair) -> Expected:
    """A result on which the two runs disagree in kind, or as whole numbers, is left out."""
    plain, noisy = map(as_numpy, pair)
    if not pair.plain.is_floating_point():
        return Expected(np.ma.masked_array(plain, plain != noisy))
    epsilon, (plain, noisy) = np.finfo(plain.dtype).eps, (it.astype(np.float64) for it in (plain, noisy))
    is_finite = np.isfinite(plain)
    noise, sizes = np.nan_to_num(noisy - plain, posinf=0, neginf=0), np.where(is_finite, abs(plain), 0)
    # After a ReLU half of the results are 0 in both runs, which says nothing of the others' errors.
    counted = is_live if (is_live := (plain != 0) | (noisy != 0)).any() else ...
    spread = np.maximum(abs(noise), np.median(abs(noise)[counted]) * 1.5)
    if plain.ndim and plain.shape[-1] >= _ROW_ELEMENTS:
        spread = np.maximum(spread, np.median(abs(noise), -1, keepdims=True) * 1.5)
    spread = np.maximum(spread, sizes * np.median((abs(noise) / np.maximum(sizes, 1e-300))[counted]) / 2)
    error = _SPREADS * spread * (1 + 2 * (plain.size < _ROW_ELEMENTS)) + _ROUNDINGS * epsilon * (
        sizes + np.median(sizes)
    )
    is_unsure = np.where(is_finite, ~np.isfinite(noisy), (plain != noisy) & (plain == plain))
    return Expected(np.ma.masked_array(plain, is_unsure), error)


def _fingerprint(pair: Pair, narrow: torch.dtype | None) -> np.ndarray:
    """With its bound. The signs are as good as random, so it is off by about the length of the error."""
    plain, noisy = (it.double().nan_to_num().clamp(-1e15, 1e15) for it in pair)
    roundings = 0.0
    if pair.plain.is_floating_point():
        roundings = _ROUNDINGS * torch.finfo(pair.plain.dtype).eps + (torch.finfo(narrow).eps if narrow else 0)
    found = fingerprint(as_numpy(pair.plain))
    bound = _SPREADS * float((noisy - plain).norm()) + roundings * float(plain.norm())
    return np.append(found, bound + np.linalg.norm(found) * np.finfo(FINGERPRINT).eps)


class _Maker:
    def __init__(self, exported: Exported, model: Any) -> None:
        self._exported, self._model, self._inputs = exported, model, exported.signature.inputs
        self._landmarks = {each.number for _, plan in exported.plans for it in plan.provenance for each in it.landmarks}
        self.cases: list[StoredCase] = []
        self.obstacle = ""

    def cost(self, point: Point) -> float:
        if not isinstance(planned := self._exported.regions.at(point).outcome, PlannedCall):
            return np.inf
        problems = planned.plan.problems
        sizes = map(math.prod, at_point(tuple(it.shape for it in problems), point))
        return sum(
            size * (1 if it.formula.product_count else _TERMS_TO_AN_ELEMENT) for it, size in zip(problems, sizes)
        )

    def shapes(self, point: Point) -> list:
        return [input_shape(it, point) for it in self._inputs]

    def graph(self, point: Point) -> AtenGraph:
        return self._model.lowered_for(point).graph

    def _case(self, runs: Runs, call: _Call, continues: bool) -> StoredCase:
        graph, point = self.graph(call.point), call.point
        tensors = [as_torch(it.array(shape)) for it, shape in zip(call.inputs, self.shapes(point))]
        types = {getattr(value_of(it), "dtype", None) for it in graph.graph.nodes} | {self._model.dtype}
        narrow = next((it for it in (torch.bfloat16, torch.float16) if it in types), None)
        prints = np.zeros((max(self._landmarks, default=-1) + 1, FINGERPRINT_LENGTH + 1), FINGERPRINT)

        def observe(number: int, pair: Pair) -> None:
            if number in self._landmarks and isinstance(pair.plain, torch.Tensor) and not pair.plain.is_complex():
                prints[number] = _fingerprint(pair, narrow)

        if not self.cases and keeps_hidden_state(self._model.source, self._model.tensors.values(), tensors):
            raise _differs(point, "a repeated call gives other results")
        own = results_of_source(self._model.source, tensors)
        pairs, samples, shares = runs.run(graph, tensors, point, observe), list[Samples](), [1.0]
        outputs = tuple(
            (tuple(it.plain.shape), element_type(value_of(node).dtype)) for it, node in zip(pairs, graph.results)
        )
        _check_shapes(point, [it for it, _ in outputs], [tuple(it.shape) for it in own])
        planned: Any = self._exported.regions.at(point).outcome
        _check_shapes(point, [it for it, _ in outputs], [at_point(it.shape, point) for it in planned.outputs])
        for number, (pair, theirs, (_, dtype)) in enumerate(zip(pairs, own, outputs)):
            if theirs.numel():
                if self._model.dtype is torch.float16 and (pair.plain.isfinite() & ~pair.noisy.isfinite()).any():
                    warnings.warn(f"values overflow f16 on the way to result {number}; try bf16", stacklevel=1)
                expected = _expected(pair)
                _check_values(point, number, expected, as_numpy(theirs))
                ((it, share, _),) = exact_ranges(number, dtype, expected)
                kept = (each[:_SAMPLES] for each in (it.positions, it.low, it.high))
                samples.append(Samples(number, None, *kept, min(it.positions.size, _SAMPLES) // _SAMPLES_TO_A_MISS))  # type: ignore[call-arg, arg-type]
                shares.append(share)
        if not (is_telling := max(shares[1:], default=1) >= _TELLING_SHARE):
            self.obstacle = "on the made-up data the results are not finite, or hang on roundings; give cases="
        return StoredCase(dict(point), call.inputs, outputs, tuple(samples), is_telling, continues, prints)

    def add(self, calls: Sequence[_Call], is_made_up: bool) -> None:
        """From fresh state. Made-up calls end with the first that torch fails on."""
        runs = Runs(self._model.tensors, self._model.dtype)
        with torch.no_grad(), restoring(self._model.tensors.values()), np.errstate(all="ignore"):
            for place, call in enumerate(calls):
                try:
                    self.cases.append(self._case(runs, call, place > 0))
                except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                    if isinstance(error, InvalidArgument | Unimplemented):
                        raise
                    reason = str(error).partition("\n")[0]
                    if not is_made_up:
                        raise InvalidArgument(f"the model fails on one of the cases: {reason}") from error
                    self.obstacle = f"the model fails on made-up data, so give cases=: {reason}"
                    return


def _differs(point: Point, how: str) -> Unimplemented:
    return Unimplemented(
        f"at {extents_text(point)} the model does not do what its trace does: {how}. It may keep state outside its "
        "buffers, or draw random numbers; if it does neither, this is a fault of opgen or of torch.export"
    )


def _check_shapes(point: Point, traced: list, found: list) -> None:
    if traced != found:
        raise _differs(
            point, " and ".join(", ".join(map(shape_text, it)) for it in (traced, found)) + " are the shapes"
        )


def _check_values(point: Point, number: int, expected: Expected, theirs: np.ndarray) -> None:
    value = np.ma.getdata(expected.value)
    is_inside = (theirs == value) | ((theirs != theirs) & (value != value)) | np.ma.getmaskarray(expected.value)
    if expected.error is not None:
        is_inside |= abs(theirs - value) <= expected.error
    if (share := 1 - is_inside.mean()) > _OUTSIDE_SHARE:
        raise _differs(point, f"{share:.0%} of its result {number} differ by more than roundings can explain")


def _real_call(exported: Exported, given: Any) -> _Call:
    if not isinstance(given, tuple | list | Mapping):
        raise InvalidArgument(
            f"each of the cases is a tuple of arguments or a dict of keywords, not {type(given).__name__}"
        )
    arguments, keywords = ((), given) if isinstance(given, Mapping) else (given, {})
    return _call_with(exported, inputs_of(exported.signature, arguments, keywords))


def _call_with(exported: Exported, inputs: Iterable[Any]) -> _Call:
    arrays = [as_numpy(as_torch(it)) for it in inputs]
    point = extents_of(exported.signature, [dense(it.shape, it.dtype) for it in arrays])
    return _Call(point, tuple(filling_of(it.copy()) for it in arrays))


def _points(exported: Exported, maker: _Maker) -> Iterator[Point]:
    """The least first. The example and each plan's own point may cost more than the others."""
    regions = exported.regions
    least = {name: low for name, (low, _) in regions.ranges.items()}
    needed = [least, *(it.point for it in regions.found)]
    most = max(_AFFORDABLE_TERMS, 2 * min(map(maker.cost, needed)))
    yield from (it for it in needed if maker.cost(it) <= max(most, _NEEDED_TERMS))
    yield from trial_points(regions.ranges, lambda point: maker.cost(point) <= most)


def stored_cases(exported: Exported, model: Any, given: Sequence[Any]) -> StoredCases:
    """With state, a call at the least extents follows each of the others."""
    maker, has_state = _Maker(exported, model), bool(model.tensors)
    real = [_real_call(exported, it) for it in given]
    points = [*{frozenset(it.items()): it for it in _points(exported, maker)}.values()]
    for seed, point in enumerate(points):
        made_up = MadeUp(maker.graph(point), [*model.source.examples.values()], seed)
        following = [points[0]] * has_state * (1 if seed else _LAST_CALLS)
        maker.add([_Call(it, made_up.inputs(maker.shapes(it))) for it in (point, *following)], is_made_up=True)
    for calls in [real] if has_state else [[it] for it in real]:
        maker.add(calls, is_made_up=False)
    if not maker.cases:  # The example is never stored, but it can still show whether the trace is right.
        maker.add([_call_with(exported, model.source.examples.values())], is_made_up=True)
        maker.cases.clear()
    return StoredCases(maker.cases, maker.obstacle)
