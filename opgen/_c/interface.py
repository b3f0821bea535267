"""A program as its C function has it: the parameters' names and types, and how the arrays lie in memory."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opgen_runtime._archive import StoredProgram
from opgen_runtime._arrays import Shape, View, dense, dtype_name
from opgen_runtime._commands import result_names
from opgen_runtime._devices import Target
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._extents import Expression, Number, evaluator
from opgen_runtime._program import Axis, Variant, best_among, range_text

from .text import identifier, parameter_names

# What follows the prefix in the names that every bundle has.
_OWN_NAMES = (
    *("t", "open", "close", "error", "verify", "reset", "synchronize", "set_threads", "device_name"),
    *("array_allocate", "array_free", "array_upload", "array_download"),
)
_C_TYPES = {
    "f32": "float",
    "f64": "double",
    "bool": "bool",
    **{f"{sign}{bits}": f"{kind}{bits}_t" for sign, kind in (("s", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)},
}
_SYMBOLS = {"add": "+", "multiply": "*", "floor_divide": "/"}
_DEEPEST_SHOWN, _MOST_POINTS = 3, 256


class Array(NamedTuple):
    """`shape` has the text of each extent. The axes lie in this `order`, the slowest first."""

    name: str
    dtype: np.dtype
    shape: tuple[str, ...]
    order: Shape
    blocks: tuple[tuple[int, int], ...]

    @property
    def c_type(self) -> str:
        return _C_TYPES.get(dtype_name(self.dtype), "void")

    @property
    def alignment(self) -> int:
        return 1 if self.dtype.names else self.dtype.itemsize

    @property
    def is_row_major(self) -> bool:
        return not self.blocks and self.order == tuple(range(len(self.order)))

    def view(self, shape: Shape) -> View:
        return dense(shape, self.dtype, self.order, self.blocks)

    @property
    def description(self) -> str:
        kind, fields = dtype_name(self.dtype), self.dtype.fields
        if fields:
            parts = (f"{dtype_name(dtype)} {identifier(name)} at {at}" for name, (dtype, at, *_) in fields.items())
            kind = f"{{{', '.join(parts)}; {self.dtype.itemsize} bytes}}"
        layout = [f"its axes lie in the order {', '.join(map(str, self.order))}"] * (not self.is_row_major)
        layout += [f"then a block of {size} along axis {axis}" for axis, size in self.blocks]
        return ", ".join([f"{kind}[{', '.join(self.shape)}]", *layout])


def _number_text(it: Number, names: Mapping[str, str], depth: int = 0) -> str:
    if not isinstance(it, Expression) or it.op == "extent":
        return names[it.operands[0]] if isinstance(it, Expression) else str(it)
    if depth == _DEEPEST_SHOWN or it.op not in (*_SYMBOLS, "minimum", "maximum"):
        return "?"
    a, b = (_number_text(each, names, depth + 1) for each in it.operands)
    if "?" in (a, b) or it.op not in _SYMBOLS:
        return "?" if "?" in (a, b) else f"{it.op[:3]}({a}, {b})"
    text = f"{a} {_SYMBOLS[it.op]} {b}".replace("+ -", "- ")
    return f"({text})" if depth else text


def _sample_outputs(stored: StoredProgram, target: Target) -> list[tuple[dict[str, int], list[View]]]:
    """At the stored cases, which reach each variant, and near the ends of the ranges."""
    ranges = stored.signature.extents
    values = ({min(low + it, high or low + it) for it in (0, 1, 2, 37, 10**6)} for low, high in ranges.values())
    grid = itertools.islice(itertools.product(*(sorted(it, reverse=True) for it in values)), _MOST_POINTS)
    found = []
    for point in (*(it.extents for it in stored.cases.cases), *(dict(zip(ranges, it)) for it in grid)):
        if isinstance(variant := best_among(stored.program_on(target).variants, value := evaluator(point)), Variant):
            views = [
                it._replace(shape=(*map(value, it.shape),), strides=(*map(value, it.strides),))
                for it in variant.outputs
            ]
            found.append((point, views))
    return found


class Function:
    """Its arrays are row-major, unless they are blocked or it `keeps_layouts` as the steps have them."""

    def __init__(self, stored: StoredProgram, target: Target, keeps_layouts: bool) -> None:
        self.stored, signature = stored, stored.signature
        self.name = identifier(stored.name)
        self.name += "_" * (self.name in _OWN_NAMES)
        if not self.name or self.name.partition("_")[0] == "og":
            raise InvalidArgument(f"the name of the program {stored.name!r} gives none that C can have; rename it")
        axes = (axis for it in signature.inputs for axis in it.shape if isinstance(axis, Axis))
        extents = [*dict.fromkeys(it.extent for it in axes)]
        results = {number: name for name, number in reversed(result_names(signature.results))}
        wanted = [(it, "extent") for it in extents] + [(it.name, "input") for it in signature.inputs]
        wanted += [(results[number], "output") for number in range(len(results))]
        names = iter(parameter_names(wanted, ("handle", "stream")))
        # By the signature's names, the parameters', in their order.
        self.extents = dict(zip(extents, names))
        self._keeps_layouts = keeps_layouts
        self.inputs = [
            self._array(next(names), it.dtype, [*map(self._axis_text, it.shape)], it.order, it.blocks)
            for it in signature.inputs
        ]
        variants = [it for it in stored.program_on(target).variants if isinstance(it, Variant)]
        if not variants:
            raise InvalidArgument(f"{stored.name} refuses every call on {target}; choose others with --target")
        samples = _sample_outputs(stored, target)
        self.outputs = [
            self._output(name, [it.outputs[number] for it in variants], [(at, it[number]) for at, it in samples])
            for number, name in enumerate(names)
        ]

    def _axis_text(self, axis: int | Axis) -> str:
        return str(axis._replace(extent=self.extents[axis.extent]) if isinstance(axis, Axis) else axis)

    def _array(self, name: str, dtype: np.dtype, shape: Sequence[str], order: Shape, blocks: tuple) -> Array:
        is_kept = self._keeps_layouts or blocks
        return Array(name, dtype, tuple(shape), order if is_kept else tuple(range(len(shape))), blocks)

    def _output(self, name: str, views: Sequence[View], samples: Sequence[tuple[dict[str, int], View]]) -> Array:
        def text(axis: int) -> str:
            choices = dict.fromkeys(it.shape[axis] for it in views)
            fitting = (it for it in choices if all(evaluator(at)(it) == view.shape[axis] for at, view in samples))
            return next((_number_text(it, self.extents) for it in fitting), "?")

        shape = [*map(text, range(len(views[0].shape)))]
        fullest = max(
            (it for _, it in samples), key=lambda it: (it.size > 0, sum(n > 1 for n in it.shape)), default=None
        )
        order, blocks = (fullest.order(), fullest.blocks) if fullest else (tuple(range(len(shape))), views[0].blocks)
        return self._array(name, views[0].dtype, shape, order, blocks)

    @property
    def arrays(self) -> list[Array]:
        return [*self.inputs, *self.outputs]

    @property
    def ranges(self) -> list[str]:
        return [range_text(own, self.stored.signature.extents[name]) for name, own in self.extents.items()]


def check_distinct(functions: Sequence[Function]) -> None:
    owners: dict[str, str] = {}
    for it in functions:
        for name in (it.name, f"{it.name.rstrip('_')}_shapes"):
            if (owner := owners.setdefault(name, it.stored.name)) != it.stored.name:
                raise InvalidArgument(
                    f"the programs {owner!r} and {it.stored.name!r} would both have a function that ends in _{name}; "
                    "rename one, or choose with --program"
                )
