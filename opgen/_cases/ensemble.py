"""A Graph that is too large or too deep for intervals, evaluated plainly and again with rounding-sized noise.

The spread of the noisy runs estimates how far a right result may be. Large values are computed a box at a time, and
only where the samples need them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from opgen_runtime._arrays import Shape, is_float
from opgen_runtime._errors import Unimplemented
from opgen_runtime._faults import FAULTS
from opgen_runtime._graph import (
    LEAVES,
    OPERATIONS,
    PRODUCTS,
    VIEWS,
    Node,
    Precision,
    as_bias,
    attended,
    evaluate,
    held_as,
    input_node,
    node,
    numpy_function,
    postorder,
    scattered,
    summed_products,
)
from opgen_runtime._verify import boxes

Box = tuple[range, ...]
# The plain run's values and then each noisy run's; or one array, where no rounding has entered.
Runs = list[np.ndarray]

NOISY_RUNS = 4
MOST_WORK = 2**33
_PIECE, _KEPT, _KEPT_SUMS = 2**17, 2**20, 2**24
_SAMPLED_BOXES, _SAMPLED_ELEMENTS = 8, 2**14
_FEW_SUMS, _FEW_ROWS = 6, 32
_SUM_NOISE = _ATTENTION_SLACK = 4
# NumPy multiplies matrices so much faster than it maps.
_TERMS_TO_AN_ELEMENT = 64
_SCORE_WORK = 4
# A step function sees the noise so many times larger, in both directions, so that every near tie shows.
_TIE_MARGIN = 8
_STEPS = ("floor", "ceil", "trunc", "rint", "sign", "remainder", "fmod", "floor_divide", "heaviside", "copysign")
_COMBINED: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "logsumexp": np.logaddexp,
}


def _work(it: Node) -> int:
    if it.op == "attention":
        return max(it.size, it.size // (it.shape[-1] or 1) * it.args[1].shape[-2] * _SCORE_WORK)
    if it.op in PRODUCTS:
        terms = it.size * math.prod(it.args[0].shape[axis] for axis in it.detail[0])
        return max(it.size, terms // _TERMS_TO_AN_ELEMENT, *(arg.size for arg in it.args))
    return 0 if it.op in (*LEAVES, *VIEWS) else max(it.size, it.args[0].size * (it.op != "gather"))


def work_of(nodes: Sequence[Node]) -> int:
    """The elements that computing all of them takes."""
    return sum(map(_work, postorder(nodes)))


def _shape(box: Box) -> Shape:
    return tuple(map(len, box))


def _slices(box: Box) -> tuple:
    return (*(slice(it.start, it.stop) for it in box), ...)


def _pieces(box: Box, limit: int) -> Iterator[Box]:
    return (tuple(whole[cut] for whole, cut in zip(box, it)) for it in boxes(_shape(box), limit))


def _whole(it: Node) -> Box:
    return tuple(map(range, it.shape))


def _within(box: Box, shape: Shape) -> Box:
    """The part of an operand that broadcasts to the box."""
    return tuple(range(1) if extent == 1 else it for it, extent in zip(box[len(box) - len(shape) :], shape))


def _along(box: Box, axes: Sequence[int], shape: Shape) -> Box:
    return tuple(range(shape[axis]) if axis in axes else it for axis, it in enumerate(box))


def _held(array: np.ndarray) -> np.ndarray:
    return array.astype(held_as(array.dtype), copy=False)


def _together(args: Sequence[Runs]) -> Iterator[tuple[np.ndarray, ...]]:
    count = max(map(len, args))
    return zip(*(it * (count // len(it)) for it in args))


def _reshaped_boxes(box: Box, shape: Shape, source: Shape) -> tuple[Box, Box]:
    """A box of the source, and one of its reshaping with the same elements, that holds `box`."""
    new, old = [*map(range, shape)], [*map(range, source)]
    starts = [{math.prod(it[:axis]): axis for axis, extent in enumerate(it) if extent > 1} for it in (shape, source)]
    # Where both shapes start a group of axes, the first axis of each can be cut.
    cuts = sorted(starts[0].keys() & starts[1].keys())
    for before, after in itertools.pairwise([*cuts, math.prod(shape)]):
        axis, other = (it[before] for it in starts)
        step, own = after // before // shape[axis], after // before // source[other]
        unit = math.lcm(step, own)
        low, high = box[axis].start * step // unit * unit, -(-box[axis].stop * step // unit) * unit
        new[axis], old[other] = range(low // step, high // step), range(low // own, high // own)
    return tuple(old), tuple(new)


def _log_sum_exp(x: np.ndarray, axes: Shape, wide: np.dtype) -> np.ndarray:
    top = np.nan_to_num(x.max(axes, keepdims=True), posinf=0, neginf=0)
    return top + np.log(np.exp(x - top).sum(axes, wide, keepdims=True))


def _are_of_the_same_rows(sums: Sequence[Node]) -> bool:
    """As in a norm. Then only the sampled rows need them."""
    if len(sums) > _FEW_SUMS or len({(it.args[0].shape, it.shape) for it in sums}) != 1:
        return False
    return sums[0].shape[-1:] == (1,) and sums[0].shape[0] > _FEW_ROWS


class Ensemble:
    """Raises `Unimplemented` if the inputs fail one of the graph's checks, or if it is too much work."""

    def __init__(self, results: Sequence[Node], inputs: Sequence[np.ndarray], scalars: Sequence[Any]) -> None:
        self._inputs, self._scalars, self._random = inputs, scalars, np.random.default_rng(0)
        self._pool = (self._random.uniform(0.5, 1, 2 * _PIECE) * self._random.choice([-1, 1], 2 * _PIECE)).astype("f4")
        self._kept: dict[Node, Runs] = {}
        self._memo: dict[tuple[Node, Box], Runs] = {}
        order = [*postorder(results)]
        checks = [it for it in order if it.op in FAULTS and it.size]
        sums = [it for it in order if it.op in (*_COMBINED, *PRODUCTS, "attention")]
        shared = [] if _are_of_the_same_rows(sums) else [it for it in sums if it.size <= _KEPT]
        if work_of(shared + checks) > MOST_WORK:
            raise Unimplemented(f"NumPy would need more than {MOST_WORK:,} operations for it")
        kept = {
            it
            for it in postorder(shared)
            if it.op not in (*LEAVES, *VIEWS)
            and it.size <= (_KEPT_SUMS if it.op in (*_COMBINED, *PRODUCTS, "attention") else _KEPT)
        }
        # The place in the order after which nothing reads a node.
        last_use = dict.fromkeys(results, len(order))
        for place, it in reversed([*enumerate(order)]):
            until = place if it in kept and it not in checks else max(place, last_use[it])
            last_use |= {arg: max(until, last_use.get(arg, 0)) for arg in it.args}
        for place, it in enumerate(order):
            if it in checks and not all(self._alone(it.args[1], box)[0].all() for box in self._boxes(it.args[1])):
                raise Unimplemented(f"the made-up data gives no result to compare: {FAULTS[it.op].message}")
            if it in kept:
                self._kept[it] = self._alone(it, _whole(it))
                self._kept = {each: runs for each, runs in self._kept.items() if last_use[each] > place}

    def _boxes(self, it: Node, elements: int = _PIECE) -> list[Box]:
        """Such that none needs much more than so many elements of any value."""
        lazy = postorder([it], lambda each: () if each in self._kept else each.args)
        largest = max([it.size, *(_work(each) for each in lazy if each not in self._kept)])
        return [*_pieces(_whole(it), it.size if largest <= _KEPT else max(1, elements * it.size // largest))]

    def sampled(self, it: Node) -> tuple[np.ndarray, np.ndarray]:
        """Row-major positions, with the first and the last, and the values that each run gives there."""
        everything = self._boxes(it, _SAMPLED_ELEMENTS)
        places = {0, len(everything) - 1, *self._random.integers(len(everything), size=_SAMPLED_BOXES - 2).tolist()}
        chosen = [everything[place] for place in sorted(places)]
        starts = [np.ravel_multi_index([cut.start for cut in box], it.shape) if box else 0 for box in chosen]
        values = [np.stack([_held(run).ravel() for run in self._alone(it, box)]) for box in chosen]
        values = [np.broadcast_to(each, (1 + NOISY_RUNS, each.shape[1])) for each in values]
        positions = [start + np.arange(each.shape[1]) for start, each in zip(starts, values)]
        return np.concatenate(positions), np.concatenate(values, 1)

    def _alone(self, it: Node, box: Box, compute: Callable[[Node, Box], Runs] | None = None) -> Runs:
        """`_at`, without holding on to what was computed on the way."""
        outer, self._memo = self._memo, {}
        try:
            return (compute or self._at)(it, box)
        finally:
            self._memo = outer

    def _at(self, it: Node, box: Box) -> Runs:
        if it in self._kept:
            return [run[_slices(box)] for run in self._kept[it]]
        if (it, box) not in self._memo:
            self._memo[it, box] = [*map(np.asarray, self._computed(it, box))]
        return self._memo[it, box]

    def _noisy(self, runs: Runs, size: Any) -> Runs:
        """Each noisy run moves by half of `size` to all of it."""

        def noise() -> np.ndarray:
            start, count = self._random.integers(_PIECE), runs[0].size
            signs = self._pool[start : start + count]
            return (signs if signs.size == count else np.resize(signs[:-1], count)).reshape(runs[0].shape)

        size = np.where(np.isfinite(runs[0]), size, 0)
        return [runs[0], *(it + size * noise() for it in runs[1:] or runs * NOISY_RUNS)]

    def _computed(self, it: Node, box: Box) -> Runs:
        if not math.prod(_shape(box)):
            return [np.zeros(_shape(box), held_as(it.dtype))]
        if it.op == "input":
            array, field = self._inputs[it.detail[0]], it.detail[1]
            return [(array if field is None else array[array.dtype.names[field]])[_slices(box)]]  # type: ignore[index]
        if it.op == "iota":
            return [np.arange(box[0].start, box[0].stop)]
        if it.op in LEAVES:
            return [evaluate([it], (), self._scalars)[0].value]
        if it.op in VIEWS:
            return self._moved(it, box)
        if it.op == "guarded" or it.op in FAULTS:
            return [np.broadcast_to(run, _shape(box)) for run in self._at(it.args[0], _within(box, it.args[0].shape))]
        if it.op == "concatenate":
            return self._joined(it, box)
        if it.op == "gather":
            x, at = it.args
            tables = self._at(x, _along(_within(box, x.shape), [it.detail], x.shape))
            pairs = _together([tables, self._at(at, _within(box, at.shape))])
            return [np.take_along_axis(a, b.astype(np.int64) % x.shape[it.detail], it.detail) for a, b in pairs]
        if it.op == "scatter":
            args = (self._at(arg, _along(_within(box, arg.shape), [it.detail], arg.shape)) for arg in it.args)
            kept = (*[slice(None)] * it.detail, _slices(box)[it.detail])
            return [scattered(x, at, values, it.detail)[kept] for x, at, values in _together([*args])]
        if it.op == "attention":
            return self._attended(it, box)
        if it.op in PRODUCTS:
            return self._multiplied(it, box)
        if it.op in _COMBINED and it.args[0].size:
            return self._reduced(it, box)
        if it.op in (*_COMBINED, "argmax", "argmin", "cumsum", "top_k", "top_k_indices"):
            return self._of_rows(it, box)
        return self._mapped(it, box)

    def _moved(self, it: Node, box: Box) -> Runs:
        (x,) = it.args
        if it.op == "broadcast":
            return [np.broadcast_to(run, _shape(box)) for run in self._at(x, _within(box, x.shape))]
        if it.op == "transpose":
            return [run.transpose(it.detail) for run in self._at(x, tuple(box[at] for at in np.argsort(it.detail)))]
        if it.op == "slice":
            picks = [whole[cut.start : cut.stop] for whole, cut in zip(it.detail, box)]
            cover = tuple(range(min(each[0], each[-1]), max(each[0], each[-1]) + 1) for each in picks)
            return [run[tuple(slice(None, None, each.step) for each in picks)] for run in self._at(x, cover)]
        if it.op == "window":
            starts, places = box[it.detail], box[-1]
            covered = range(starts.start + places.start, starts.stop + places.stop - 1)
            runs = self._at(x, (*box[: it.detail], covered, *box[it.detail + 1 : -1]))
            return [np.lib.stride_tricks.sliding_window_view(run, len(places), it.detail) for run in runs]
        old, new = _reshaped_boxes(box, it.shape, x.shape)
        inside = _slices(tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(box, new)))
        return [run.reshape(_shape(new))[inside] for run in self._at(x, old)]

    def _joined(self, it: Node, box: Box) -> Runs:
        axis, parts, start = it.detail, [], 0
        for arg in it.args:
            if cut := range(max(box[axis].start - start, 0), min(box[axis].stop - start, arg.shape[axis])):
                parts.append([*map(_held, self._at(arg, (*box[:axis], cut, *box[axis + 1 :])))])
            start += arg.shape[axis]
        return [np.concatenate(each, axis) for each in _together(parts)]

    def _operand(self, it: Node, arg: Node, box: Box) -> Runs:
        runs = [*map(_held, self._at(arg, box))]
        if len(runs) == 1 or not is_float(arg.dtype) or (is_float(it.dtype) and it.op not in _STEPS):
            return runs
        shifts = [
            np.nan_to_num(run - runs[0], posinf=0, neginf=0) * _TIE_MARGIN for run in runs[1 : 1 + NOISY_RUNS // 2]
        ]
        return [runs[0], *(runs[0] + sign * shift for shift in shifts for sign in (1, -1))]

    def _mapped(self, it: Node, box: Box, has_noise: bool = True) -> Runs:
        args, dtype = [self._operand(it, arg, _within(box, arg.shape)) for arg in it.args], held_as(it.dtype)
        are_floats = is_float(it.args[0].dtype)
        if it.op == "astype" and are_floats and is_float(dtype):
            if it.dtype.itemsize >= args[0][0].itemsize:
                return [run.astype(dtype, copy=False) for run in args[0]]
            if it.dtype.itemsize > 1 and args[0][0].dtype == np.float32:
                runs = [run.astype(it.dtype, copy=False).astype(dtype, copy=False) for run in args[0]]
            else:
                runs = _by_intervals(it, args, _shape(box))
            own = ml_dtypes.finfo(it.dtype)
            return (
                self._noisy(runs, float(own.eps) / 2 * np.maximum(abs(runs[0]), float(own.tiny))) if runs[1:] else runs
            )
        if it.op == "where" or (it.op in OPERATIONS and are_floats):
            function = numpy_function(it.op, are_floats)
            runs = [np.asarray(function(*each), dtype) for each in _together(args)]
        else:
            runs = _by_intervals(it, args, _shape(box))
        error = OPERATIONS[it.op].error if has_noise and it.op in OPERATIONS and is_float(dtype) else 0
        return self._noisy(runs, 2 * error * np.finfo(dtype).eps * abs(runs[0])) if error else runs

    def _reduced(self, it: Node, box: Box) -> Runs:
        (x,), (axes, correction), dtype = it.args, it.detail, held_as(it.dtype)
        combine, rounds = _COMBINED[it.op], is_float(dtype) and it.op not in ("max", "min")
        wide = Precision.above(dtype).dtype if rounds else dtype
        totals, sizes = np.empty((1 + NOISY_RUNS, *_shape(box)), wide), np.zeros(_shape(box), wide)
        # A sum's noise covers that of its products.
        is_product = rounds and it.op in ("sum", "mean") and x.op == "multiply" and x not in self._kept
        compute, count = functools.partial(self._mapped, has_noise=False) if is_product else None, 1
        for piece in _pieces(_along(box, axes, x.shape), _PIECE):
            runs = [*map(_held, self._alone(x, piece, compute))]
            if it.op == "logsumexp":
                parts = np.stack([_log_sum_exp(run, axes, wide) for run in runs])
            else:
                parts = np.stack([combine.reduce(run, axes, wide, keepdims=True) for run in runs])
            place = tuple(
                slice(None) if axis in axes else slice(cut.start - own.start, cut.stop - own.start)
                for axis, (cut, own) in enumerate(zip(piece, box))
            )
            is_first, count = not any(piece[axis].start for axis in axes), max(count, len(runs))
            totals[:, *place] = parts if is_first else combine(totals[:, *place], parts)
            if rounds and combine is np.add:
                sizes[place] += abs(runs[0]).sum(axes, keepdims=True)
        runs, length = [*totals[:count]], x.size // it.size
        if rounds:
            sizes = {"prod": abs(runs[0]) * length, "logsumexp": abs(runs[0]) + 1}.get(it.op, sizes)
            runs = self._noisy(runs, _SUM_NOISE * np.finfo(dtype).eps * sizes)
        return [np.asarray(run / max(length - correction, 0) if it.op == "mean" else run, dtype) for run in runs]

    def _multiplied(self, it: Node, box: Box) -> Runs:
        axes, dtype = it.detail[0], held_as(it.dtype)
        factors = [[*map(_held, self._at(x, _along(_within(box, x.shape), axes, x.shape)))] for x in it.args]
        pairs, scaled = [*_together(factors)], it.op == "scaled_dot"
        runs = [summed_products(a.astype("f8"), b.astype("f8"), axes, scaled).astype(dtype) for a, b in pairs]
        sizes = summed_products(abs(pairs[0][0]), abs(pairs[0][1]), axes, scaled)
        return self._noisy(runs, _SUM_NOISE * np.finfo(dtype).eps * sizes)

    def _attended(self, it: Node, box: Box) -> Runs:
        """The noise is a share of the bound, which takes every rounding at its worst."""
        (q, k, v, scale, *masks), rows, dtype = it.args, box[-2], held_as(it.dtype)
        shared = [self._at(x, _along(_within(box, x.shape), range(len(x.shape))[-3:], x.shape)) for x in (k, v)]
        if len(box) > 2:
            heads = np.array(box[-3]) // (it.shape[-3] // k.shape[-3])
            shared = [[run[..., heads, :, :] for run in runs] for runs in shared]
        own = [self._at(x, _along(_within(box, x.shape), [len(x.shape) - 1], x.shape)) for x in (q, *masks)]
        results = []
        for keys, values, queries, *mask in _together([*shared, *own]):
            bias = as_bias(mask[0] if mask else None, it.detail, rows, k.shape[-2])
            arrays = queries, keys, values[..., box[-1].start : box[-1].stop]
            results.append(attended(arrays, bias, float(self._at(scale, ())[0]), it.dtype))
        runs = [np.broadcast_to(np.asarray(each.value, dtype), _shape(box)) for each in results]
        rounding = float(ml_dtypes.finfo(it.dtype).eps) / 2 * abs(runs[0])
        return self._noisy(runs, (np.asarray(results[0].error) / _ATTENTION_SLACK + rounding).astype(dtype))

    def _of_rows(self, it: Node, box: Box) -> Runs:
        (x,), first = it.args, it.detail if it.op == "cumsum" else it.detail[0]
        axes = first if isinstance(first, tuple) else (first,)
        rows, shape = self._operand(it, x, _along(box, axes, x.shape)), _shape(_along(box, axes, it.shape))
        inside = tuple(slice(cut.start, cut.stop) if axis in axes else slice(None) for axis, cut in enumerate(box))
        if it.op == "cumsum" and is_float(dtype := held_as(it.dtype)):
            sums = [np.cumsum(run, first, Precision.above(dtype).dtype)[inside].astype(dtype) for run in rows]
            return self._noisy(sums, _SUM_NOISE * np.finfo(dtype).eps * np.cumsum(abs(rows[0]), first)[inside])
        if it.op in ("argmax", "argmin") and len(axes) == 1:
            return [getattr(np, it.op)(run, axes[0], keepdims=True) for run in rows]
        if rows[0].size > _KEPT_SUMS:
            raise Unimplemented(f"NumPy would need too much memory for its {it.op}")
        return [run[inside] for run in _by_intervals(it, [rows], shape)]


def _by_intervals(it: Node, args: Sequence[Runs], shape: Shape) -> Runs:
    """The slow evaluator has every operation."""
    leaves = (input_node(place, arg.dtype, runs[0].shape) for place, (arg, runs) in enumerate(zip(it.args, args)))
    alone = node(it.op, it.dtype, *leaves, detail=it.detail, shape=shape)
    return [evaluate([alone], each, ())[0].value for each in _together(args)]
