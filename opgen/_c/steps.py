"""A program's variants for one target, as rows of the tables."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from opgen_runtime._arrays import View
from opgen_runtime._devices import Target
from opgen_runtime._errors import BundleError
from opgen_runtime._extents import Number
from opgen_runtime._graph import fields
from opgen_runtime._program import STATUS, Alternative, Axis, Refusal, Step, Transfer, Variant, unit_of

from .interface import Array, Function
from .kernels import Kernels, flags_of
from .numbers import Numbers
from .tables import NONE, Row, Span, Tables
from .text import literal

Read = Callable[[Number], Number]

_CODES = {"InvalidArgument": "OPGEN_INVALID_ARGUMENT", "Unimplemented": "OPGEN_UNIMPLEMENTED"}
_NO_STEPS = ((0, 0), (0, 0))
# As in runtime.h.
_MOST_BINDINGS = _MOST_CONSTANTS = 64


class StepWriter:
    """`residents` has the row of each weight and each array of state."""

    def __init__(
        self,
        function: Function,
        target: Target,
        tables: Tables,
        numbers: Numbers,
        kernels: Kernels,
        residents: Mapping[str, int],
    ) -> None:
        self._function, self._target, self._program = function, target, function.stored.program_on(target)
        self._tables, self._numbers, self._kernels, self._residents = tables, numbers, kernels, residents
        self._extents = {name: numbers.extent(place) for place, name in enumerate(function.extents)}
        self._read = numbers.reader(self._extents)
        self._choices: dict[tuple[int, Read], Span] = {}
        self.most_arrays = 0

    def _condition(self, it: Alternative | Variant | Refusal, read: Read) -> Row:
        refusal = (_CODES[it.error], literal(it.message)) if isinstance(it, Refusal) else (0, 0)
        return self._numbers.place(read(it.guard)), self._numbers.place(read(it.preferred)), *refusal

    def _alternative(self, it: Alternative | Refusal, read: Read) -> Row:
        if isinstance(it, Refusal):
            return self._condition(it, read), 0, 0, (0, 0), (0, 0), NONE
        counts, words = (self._numbers.span(map(read, each)) for each in (it.counts, it.words))
        workspace = NONE if it.workspace_bytes is None else self._numbers.place(read(it.workspace_bytes))
        return (
            self._condition(it, read),
            self._kernels.first_of(it, self._target),
            flags_of(it),
            counts,
            words,
            workspace,
        )

    def _operation(self, step: Step | Transfer, read: Read) -> int:
        numbers = self._numbers
        if isinstance(step, Transfer):
            copy = numbers.span(map(read, (step.start, step.at, step.nbytes)))
            return self._tables["operations"].place(((0, 0), copy, 2, 0, False))
        words = [word for it in step.scalars for word in numbers.words(it._replace(value=read(it.value)))]
        for it in (it for it in step.alternatives if isinstance(it, Alternative)):
            bindings = len(step.bindings) + it.uses_table + (it.workspace_bytes is not None)
            constants = 1 + (len(it.words) + len(words)) * (not it.uses_table)
            if bindings > _MOST_BINDINGS or constants > _MOST_CONSTANTS or len(it.counts) < 2:
                raise BundleError(f"the program is inconsistent: no kernel takes the arguments of {step.name}")
        if (key := (id(step.alternatives), read)) not in self._choices:
            self._choices[key] = self._tables["alternatives"].span(
                self._alternative(it, read) for it in step.alternatives
            )
        own = self._tables["lists"].span(words), len(step.bindings), numbers.place(read(step.elements)), step.is_light
        return self._tables["operations"].place((self._choices[key], *own))

    def _steps(self, steps: Sequence[tuple[Step | Transfer, Read]], places: Mapping[int, int]) -> Row:
        arrays = (it.bindings if isinstance(it, Step) else (it.source, it.target) for it, _ in steps)
        operations = [self._operation(*it) for it in steps]
        return self._tables["lists"].span(operations), self._tables["lists"].span(
            places[n] for it in arrays for n in it
        )

    def _digits(self, view: View) -> list[Number]:
        """How many strides each axis takes."""
        apply = self._numbers.apply
        return [
            extent
            if (block := view.block(axis)) == 1
            else apply("floor_divide", apply("add", extent, block - 1), block)
            for axis, extent in enumerate(view.shape)
        ]

    def _dense(self, view: View, order: Iterable[int]) -> tuple[View, Number]:
        """With its bytes."""
        digits, strides = self._digits(view), {}
        stride = self._numbers.product([view.dtype.itemsize, *(size for _, size in view.blocks)])
        for axis in reversed([*order]):
            strides[axis], stride = stride, self._numbers.product([stride, digits[axis]])
        return view._replace(strides=tuple(strides[axis] for axis in range(len(digits)))), stride

    def _copies(self, source: View, target: View, order: Sequence[int], nbytes: Number) -> Row:
        """A record goes field by field. Only the stored kernels for bytes are sure to suit any of those."""
        numbers, steps = self._numbers, []
        for dtype, shift in fields(source.dtype):
            unit = unit_of(dtype.itemsize, shift, source.dtype.itemsize)
            relayouts = [it for it in self._program.relayouts if it.unit <= unit]
            for it in sorted(relayouts, reverse=True, key=lambda it: it.unit):
                parts = [(dtype.itemsize // it.unit, it.unit, it.unit)] * (dtype.itemsize > it.unit)
                loops = [(source.shape[axis], source.strides[axis], target.strides[axis]) for axis in order] + parts
                if len(loops) <= it.rank:
                    break
            else:
                raise BundleError("the program is inconsistent: it cannot copy an array to another layout")
            in_units = functools.partial(lambda unit, n: numbers.apply("floor_divide", n, unit), it.unit)
            extents = {"source": shift // it.unit, "target": shift // it.unit, "reach": in_units(nbytes)}
            for axis, (extent, step, other) in enumerate([(1, 0, 0)] * (it.rank - len(loops)) + loops):
                extents |= {f"n{axis}": extent, f"source{axis}": in_units(step), f"target{axis}": in_units(other)}
            steps.append((it.step, numbers.reader(extents)))
        return self._steps(steps, {0: 0, 1: 1})

    def _passage(self, array: Array, own: View, own_order: Sequence[int] | None) -> Row:
        """An input's view has no strides yet, but an order."""
        numbers, (given, nbytes) = self._numbers, self._dense(own._replace(blocks=array.blocks), array.order)
        own = own if own_order is None else self._dense(own, own_order)[0]
        digits = self._digits(own)
        unlike = (
            numbers.product([numbers.apply("less_equal", 2, extent), numbers.differ(a, b)])
            for extent, a, b in zip(digits, own.strides, given.strides)
        )
        differs = numbers.sum(unlike) if own.blocks == given.blocks else 1
        own_bytes, copies = nbytes, _NO_STEPS
        if differs != 0 and not own.blocks and not given.blocks:
            reaches = (numbers.product([numbers.sum([n, -1]), stride]) for n, stride in zip(digits, own.strides))
            own_bytes = numbers.apply("maximum", nbytes, numbers.sum([*reaches, own.dtype.itemsize]))
            ends = (own, given, array.order) if own_order is None else (given, own, own_order)
            copies = self._copies(*ends, own_bytes)
        return numbers.span(own.shape), *map(numbers.place, (nbytes, differs, own_bytes)), copies

    @functools.cached_property
    def _input_passages(self) -> list[Row]:
        def extent(axis: int | Axis) -> Number:
            if not isinstance(axis, Axis):
                return axis
            return self._numbers.sum([self._numbers.product([self._extents[axis.extent], axis.factor]), axis.offset])

        return [
            self._passage(array, View(tuple(map(extent, it.shape)), it.dtype, (), it.blocks), it.order)
            for array, it in zip(self._function.inputs, self._function.stored.signature.inputs)
        ]

    def _variant(self, it: Variant | Refusal) -> Row:
        read, tables = self._read, self._tables
        if isinstance(it, Refusal):
            return self._condition(it, read), (0, 0), (0, 0), (0, 0), _NO_STEPS
        views = (
            view._replace(shape=(*map(read, view.shape),), strides=(*map(read, view.strides),)) for view in it.outputs
        )
        passages = self._input_passages + [self._passage(*each, None) for each in zip(self._function.outputs, views)]
        # The record has the weights before the outputs.
        inputs, given, lasting = len(self._function.inputs), len(passages), len(passages) + len(it.weights)
        order = [
            *range(inputs),
            *range(given, lasting),
            *range(inputs, given),
            *range(lasting, lasting + len(it.buffers)),
        ]
        self.most_arrays = max(self.most_arrays, len(order))
        return (
            self._condition(it, read),
            tables["passages"].span(passages),
            tables["lists"].span(self._residents[name] for name in it.weights),
            self._numbers.span(map(read, it.buffers)),
            self._steps([(step, read) for step in it.steps], dict(enumerate(order)) | {STATUS: NONE}),
        )

    def variants(self) -> Span:
        return self._tables["variants"].span([*map(self._variant, self._program.variants)])
