"""Small launches of every kind of GPU kernel, on arrays that end with their last element."""

import functools
import itertools
from typing import NamedTuple
from unittest import mock

import numpy as np

from opgen._jit.alternatives import candidates
from opgen._jit.compiler import Compiler
from opgen._tune.tuner import Forcing
from opgen_runtime._faults import STATUS_BYTES
from opgen_runtime._graph import clip_index, shapes
from opgen_runtime._launch import Choice, Scheduled
from opgen_runtime._ops import Case
from opgen_runtime._program import STATUS
from opgen_runtime._schedule import (
    default_kernel,
    default_spread,
    geometry_of,
    gpu_column_rules,
    gpu_map_rules,
    row_slots,
    uses_table,
    why_invalid,
)

# Limits on the launches that are not the default of their problem.
MAX_TURNS, MAX_THREADS, MAX_OTHERS = 6, 2**14, 4

ROWS = ["300x197", "2049x33", "2x3", "67x256", "5x1031", "3x4096", "2x9001"]
LONG_ROWS = ["2x40003", "2x40000"]
COLUMNS = ["45x9x14", "1x2x3", "3x7x64", "3x70x161", "2x700x12", "2x150x256", "1x2001x33"]

PRODUCTS = [
    ("x0 @ x1.T", "72x200", "136x200"),
    ("x0.T @ x1", "200x8", "200x136"),
    ("x0 @ x1", "2x37x53", "2x53x71"),
    ("x0 @ x1.T", "17x600", "20x600"),
    ("x0 @ x1.T", "9x600", "41x600"),
    ("x0 @ x1", "3x601", "601x72"),
]


def gathered(table, places):
    return table[places].sum(-1), table[places] * 2


def extreme(x):
    return x.max(2), x.argmax(2)


def crossed(a, b):
    return a + b.transpose(0, 2, 1), a.transpose(0, 2, 1) * b


def turned(x):
    pairs = (x - x.max(-1, keepdims=True)).reshape(len(x), -1, 2)
    return pairs[..., ::-1], x.reshape(len(x), -1, 4).transpose(0, 2, 1)


def stencil(x):
    return x[1:-1, :-2] + x[1:-1, 2:] + x[2:, 1:-1] + x[:-2, 1:-1]


def pooled(x):
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=-np.inf)
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2].max((-2, -1))


def bags(table, indices, counts):
    """With positions as the back end makes them; `np.arange` would give an array."""
    trace, places = table.trace, clip_index(indices[..., None], len(table))
    rows = trace.wrap(shapes.gather(table[:, None].node, places.node, 0))
    is_inside = trace.wrap(shapes.positions((1, indices.shape[1], 1), 1)) < counts[:, None, None].astype(np.int64)
    return np.where(is_inside, rows, trace.wrap(shapes.constant(0, table.dtype))).sum(1)


def scaled(x):
    return x * x[:1] + x[1:2]


def unpacked(x, packed, scales):
    integers = np.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape[:2], -1).astype(x.dtype)
    return x @ ((integers - 8) * scales).astype(x.dtype).reshape(len(packed), -1).T


def _scattering(name, dtype, shape, places, values):
    """The noise is made into indices of which most are in range."""
    function = f"{name}(x0, x1.astype(s64) % {int(shape.partition('x')[0]) + 2} - 1, x2, 0)"
    inputs = [{}, {"shape": places, "dtype": "u8"}, values]
    return {"op": "fuse", "function": function, "dtype": dtype, "shape": shape, "inputs": inputs}


def _each(shapes, *entries, **options):
    return [entry | options | {"shape": shape} for entry, shape in itertools.product(entries, shapes)]


def _ops(names, dtype="f32"):
    return [{"op": name, "dtype": dtype} for name in names.split()]


ENTRIES = [
    *_each(ROWS + LONG_ROWS, *_ops("softmax", "bf16"), *_ops("log_softmax_backward argmax cumsum")),
    *_each(ROWS, *_ops("layer_norm rms_norm_backward cross_entropy", "bf16"), *_ops("layer_norm layer_norm_backward")),
    *_each(ROWS, *_ops("rms_norm", "f64"), *_ops("max", "s8"), *_ops("cross_entropy_backward")),
    *_each(ROWS, {"op": "softmax", "dtype": "f16", "out_dtype": "f32"}, {"op": "log_softmax", "offset": 1}),
    *_each(COLUMNS, *_ops("softmax", "f16"), *_ops("softmax_backward argmin cumsum"), axis=1),
    *_each(["3x40x2x11", "2x36x2x19"], {"op": "fuse", "function": f"{__name__}:extreme", "layout": "nhwc"}),
    *(
        {"op": "fuse", "function": f"{__name__}:crossed", "dtype": dtype, "shape": first, "inputs": [{}, second]}
        for first, second in (("2x131x133", "2x133x131"), ("2x136x128", "2x128x136"), ("3x5x2400", "3x2400x5"))
        for dtype in ("f32", "bf16")
    ),
    *_each(["37x128", "3x4160"], {"op": "fuse", "function": f"{__name__}:turned", "dtype": "bf16"}),
    *_each(["40x20", "1000x36"], {"op": "softmax", "axis": 0, "out": {"layout": "ba"}}),
    *_each(["3x515x5", "1x543x19"], *_ops("softmax", "f16"), *_ops("argmin"), axis=1, offset=1),
    *_each(["17x24", "33x1028"], {"op": "fuse", "function": f"{__name__}:scaled"}),
    *_each(
        ["50x32", "50x5"],
        {
            "op": "fuse",
            "function": f"{__name__}:bags",
            "inputs": [{}, {"shape": "21x29", "dtype": "s32"}, {"shape": "21", "dtype": "s8"}],
        },
    ),
    *_each(["5x131", "4x1027"], {"op": "fuse", "function": f"{__name__}:stencil"}),
    *_each(["5x3x7x7", "9x67x7x9", "3x16x8x8"], *_ops("prelu prelu_backward", "bf16")),
    *_each(["9x3x11x13", "9x67x7x9"], *_ops("prelu prelu_backward"), layout="nhwc"),
    *_each(["1", "35", "4096", "70001"], *_ops("soft_margin_loss"), {"op": "transform", "function": "x0 + 5"}),
    *_each(["129x33", *ROWS[3:], *LONG_ROWS], *({"op": "top_k", "k": k} for k in (2, 30))),
    *_each(["5x1031", "2x40003"], {"op": "top_k", "k": 600, "dtype": "f64"}),
    *_each(COLUMNS[2:], {"op": "top_k", "k": 3, "axis": 1}),
    *_each(
        ["50x33", "50x256"],
        {"op": "fuse", "function": f"{__name__}:gathered", "inputs": [{}, {"shape": "301", "dtype": "s32"}]},
    ),
    *(
        {"op": "fuse", "function": function, "dtype": dtype, "shape": first, "inputs": [{}, second]}
        for function, first, second in PRODUCTS
        for dtype in ("f32", "bf16")
    ),
    *_each(
        ["1x4x37x40", "2x4x1x40"],
        {"op": "attention", "k": "1x2x70x40", "is_causal": True},
        {"op": "attention", "k": "1x1x700x40", "mask": "1x700"},
        {"op": "attention", "k": {"shape": "1x2x70x40", "offset": 1}},
        dtype="bf16",
    ),
    *_each(["1x4x1x64", "1x2x37x64"], {"op": "attention", "k": "1x1x300x64", "mask": "1x300"}, dtype="bf16"),
    *(
        {"op": "fuse", "function": function, "dtype": "bf16", "shape": f"{m}x{k}", "inputs": [{}, second]}
        for m, n, k in ((136, 264, 392), (5, 72, 1096))
        for function, second in (("x0 @ x1.T", f"{n}x{k}"), ("x0 @ x1", f"{k}x{n}"))
    ),
    *_each(
        ["1x1152", "11x1152", "40x1152"],
        {
            "op": "fuse",
            "function": f"{__name__}:unpacked",
            "inputs": [{}, {"shape": "136x576", "dtype": "u8"}, "136x9x1"],
        },
        dtype="bf16",
    ),
    *(
        {"op": "conv", "shape": "2x16x7x9", "dtype": "bf16", "padding": 1, "layout": layout, **it}
        for layout in ("nchw", "nhwc")
        for it in ({"w": {"shape": "24x16x3x3", "layout": layout}, "stride": 2}, {"groups": 16})
    ),
    *_each(["2x16x9x12"], *({"op": "fuse", "function": f"{__name__}:pooled", "layout": it} for it in ("nchw", "nhwc"))),
    *(
        _scattering(name, dtype, *shapes)
        for name, dtype in (("scatter", "bf16"), *(("scatter_add", it) for it in ("f32", "bf16", "s32")))
        for shapes in (("20x64", "70x1", "70x64"), ("20x37", "11x1", "11x37"), ("9x40", "5x40", "5x40"))
    ),
]


class Trial(NamedTuple):
    """One launch. `arrays` has the size of each of the problem's bindings."""

    name: str
    scheduled: Scheduled
    scalars: tuple
    arrays: list[int]

    def arguments(self):
        """The bytes of each binding, and the numbers of `main`. The arrays are noise, so most indices are bad."""
        (kernel, _, target), launch = self.scheduled.choice, self.scheduled.launch
        random, words = np.random.default_rng(0), self.scheduled.words(self.scalars)
        buffers = [random.integers(0, 256, size, np.uint8) for size in self.arrays]
        buffers += [np.zeros(STATUS_BYTES, np.uint8)] * kernel.formula.checks
        buffers += [np.zeros(launch.workspace_bytes, np.uint8)] * (kernel.schedule.mode == "split")
        if uses_table(kernel, target):
            return [*buffers, np.array(words, np.int32).view(np.uint8)], launch.counts
        return buffers, launch.counts + words


def _kind(kernel, is_default):
    """Kernels that differ only in the other numbers of their schedules have the same loops and barriers."""
    formula, it = kernel.formula, kernel.schedule
    sizes = {"threads": 0, "width": 0, "unroll": 0, "cluster": it.cluster > 1, "loads": 0}
    # Each of these formulas uses memory its own way.
    is_subtle = it.mode in ("staged", "tiled") or formula.tallies or formula.family in ("top_k", "attention")
    is_subtle = is_subtle or (is_default and formula.is_fused)
    kind = formula if is_subtle else (formula.family, formula.revisits)
    attention = kernel.fragment, kernel.head_size and it.threads  # A few queries take a single subgroup.
    tiling = kernel.tiling and (kernel.tiling if is_default else (kernel.tiling.fragment, kernel.tiling.tile))
    return kind, it._replace(**sizes), tiling, attention, kernel.crossing, kernel.tuples


@functools.cache
def _problems():
    found = []
    for entry in ENTRIES:
        plan, scalars = (case := Case.from_entry(entry)).planned()
        views = plan.inputs + plan.outputs + plan.temporaries
        for problem in plan.problems:
            arrays = [it.packed_bytes or views[it.array].bounds()[1] for it in problem.bindings if it.array != STATUS]
            found.append((case.flags(), problem, geometry_of(problem), tuple(scalars), arrays))
    return found


def _is_brief(choice, geometry):
    schedule, (team, splits) = choice.kernel.schedule, choice.spread
    threads = team * splits * schedule.cluster
    is_short = row_slots(geometry, schedule) <= MAX_TURNS * threads * schedule.unroll
    return is_short and geometry.rows * threads <= MAX_THREADS


def _trials(kernel, target, choices):
    """Each problem whose default it is, and a few others that it fits, with spreads that the tuner tries."""
    usual, others = [], []
    if target.kind == "vulkan" and kernel.formula.accumulates and kernel.formula.slots[-1].dtype != "s32":
        return []  # It has no atomic sums of floats.
    for (flags, problem, geometry, scalars, arrays), own in zip(_problems(), choices):
        if kernel.formula == problem.formula and not why_invalid(kernel, geometry, target):
            plain = Choice(kernel, default_spread(kernel, geometry, target), target)
            for choice in dict.fromkeys([plain, *(it for it in own if it.kernel == kernel)]):
                if choice == own[0] or kernel.tiling or _is_brief(choice, geometry):
                    scheduled = Scheduled(problem, Forcing(Compiler(), geometry, choice), [target])
                    trial = Trial(f"{flags}: {kernel.schedule}, {choice.spread}", scheduled, scalars, arrays)
                    (usual if choice == own[0] else others).append(trial)
    return usual + others[:: len(others) // MAX_OTHERS + 1]


def _choices(formula, geometry, target):
    """The tuner's, and a fold or bands where only the size speaks against them."""
    with (
        mock.patch.multiple(gpu_column_rules, _FEWEST_MERGED_BYTES=0, _SHORTEST_FOLDED=0),
        mock.patch.multiple(gpu_map_rules, _SMALLEST_BANDED=0),
    ):
        as_if_large = default_kernel(formula, geometry, target)
    is_special = as_if_large.schedule.folded or as_if_large.schedule.windows
    special = [Choice(as_if_large, default_spread(as_if_large, geometry, target), target)] if is_special else []
    return [*candidates(formula, geometry, target), *special]


@functools.cache
def trials_by_kernel(target):
    """One kernel of each kind that the rules or the tuner may choose, and its launches."""
    choices = [_choices(problem.formula, geometry, target) for _, problem, geometry, *_ in _problems()]
    defaults, found = dict.fromkeys(it[0].kernel for it in choices), {}
    for kernel in (*defaults, *(it.kernel for it in itertools.chain(*choices))):
        if (kind := _kind(kernel, kernel in defaults)) not in found and (trials := _trials(kernel, target, choices)):
            found[kind] = kernel, trials
    return dict(found.values())
