"""A region at run time: traced, planned and loaded once for each set of extents and strides that it meets."""

import functools
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._arrays import View, dense, never_free
from ..._devices import get_device
from ..._errors import KernelNotFound
from ..._graph import Graph, Node, Trace, Traced, evaluate, flattened, guarded, held_as, input_node
from ..._launch import make_plan
from ..._ops import Operators, announce
from ..._partition import Request, costly_tables, partition
from ..._problems import Plan
from ..._revisions import at_own_revision, revision_cache
from ..._tensors import as_array, library_named
from .aten import Declined, element_type
from .steps import AtenCall, run_steps
from .values import hint, hints

MAX_REMEMBERED = 1024
# Writing over a dead input lowers the peak of memory, but takes a second plan.
LEAST_REUSED_BYTES = 16 << 20

reinterpret = torch._C._dynamo.guards._reinterpret_tensor
_partition = revision_cache(256)(partition)  # A call is planned to compile its kernels, and again to load them.


class Remembering:
    """`known` has what `compute` gave, by a key that the generated code makes of the same arguments."""

    def __init__(self) -> None:
        self.known: dict[Any, Any] = {}
        _all.add(self)

    def compute(self, *arguments: Any) -> Any:
        raise NotImplementedError

    def remember(self, key: Any, *arguments: Any) -> Any:
        if len(self.known) >= MAX_REMEMBERED:
            self.known.pop(next(iter(self.known)), None)
        found = self.known[key] = self.compute(*arguments)
        return found


_all: weakref.WeakSet[Remembering] = weakref.WeakSet()


def _after_fork() -> None:
    for it in _all:
        never_free(it.known.copy())
        it.known.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class ViewChain(Remembering):
    """Views of views, as one shape, strides and offset."""

    def __init__(self, steps: Sequence[AtenCall]) -> None:
        super().__init__()
        self._steps = steps

    def compute(self, *arguments: Any) -> tuple:
        view = run_steps(self._steps, arguments)[-1]
        return tuple(view.shape), view.stride(), view.storage_offset() - arguments[0].storage_offset()


class Output(NamedTuple):
    """The value of a place among a region's inputs and steps. With symbolic extents only its `order` is known."""

    place: int
    order: tuple[int, ...]
    strides: tuple[int, ...] | None


class Outline(NamedTuple):
    """Regions with equal outlines are one. The inputs are `tensors`, then tensors of rank 0 on the host, then numbers.

    `dead` has the places of the tensors that nothing reads afterwards, and `saved` of those among them that autograd
    may have been asked to keep. `updates` pairs outputs with the tensors whose new values they are, and whose memory
    they may take.
    """

    steps: list[AtenCall]
    outputs: list[Output]
    device: torch.device
    tensors: int
    dead: tuple[int, ...]
    saved: tuple[int, ...]
    updates: tuple[tuple[int, int], ...]


class Provider(NamedTuple):
    """Whose kernels run. `may_miss` lets a region that lacks them run in eager."""

    operators: Operators
    may_miss: bool


class _Signature(NamedTuple):
    """All that a trace depends on: the tensors' views, the types of those of rank 0 on the host, and the numbers."""

    inputs: tuple[View, ...]
    on_host: tuple
    numbers: tuple


class _Call(NamedTuple):
    """The first of the graph's scalars are the values of the tensors on the host. The `tables` are to be stored."""

    graph: Graph
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    tables: tuple[Node, ...]


def keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def _view(shape: tuple[int, ...], dtype: Any, strides: Sequence[int]) -> View:
    return View(shape, dtype, tuple(it * dtype.itemsize for it in strides))


class Region(Remembering):
    """`names` has the name of each step's node, and `title` describes the whole."""

    def __init__(self, outline: Outline, source: Provider, names: Sequence[str], title: str) -> None:
        super().__init__()
        self.outline, self._source, self._names, self.title = outline, source, names, title
        self._revision = source.operators._revision
        self.device = library_named("torch").device_name(outline.device)
        self._planned: dict[_Signature, tuple[_Call, Plan]] = {}

    def _signature(self, arguments: Sequence[Any]) -> _Signature:
        """Of real arguments, or of fake ones as they were when torch traced the model."""
        tensors, others = arguments[: self.outline.tensors], arguments[self.outline.tensors :]
        return _Signature(
            tuple(_view(hints(it.shape), element_type(it.dtype), hints(it.stride())) for it in tensors),
            tuple(element_type(it.dtype) for it in others if isinstance(it, torch.Tensor)),
            tuple(hint(it) for it in others if not isinstance(it, torch.Tensor)),
        )

    @at_own_revision
    def _translated(self, signature: _Signature) -> tuple[Trace, list]:
        """With the inputs and each step's result."""
        (inputs, on_host, numbers), stored = signature, {it.place for it in self.outline.outputs}
        trace = Trace(Traced, [], len(inputs))
        values = [trace.wrap(input_node(place, it.dtype, it.shape)) for place, it in enumerate(inputs)]
        values += (*(trace.run_time_number(1, dtype) for dtype in on_host), *numbers)
        for step, name in zip(self.outline.steps, self._names):
            values.append(step.translate(trace, values, name))
            # The region's own readers get the rounded value too, as later ones do.
            if len(values) - 1 in stored:
                values[-1] = values[-1].astype(values[-1].dtype)
        return trace, values

    def evaluated(self, arguments: Sequence[Any], place: int) -> list[torch.Tensor]:
        """By NumPy: a step's result, how far roundings may move it, and where they may change it altogether."""
        trace, values = self._translated(signature := self._signature(arguments))
        count, on_host = len(signature.inputs), len(signature.on_host)
        arrays = [np.asarray(as_array("an input", it.detach().cpu())) for it in arguments[:count]]
        scalars = [*(it.item() for it in arguments[count : count + on_host]), *trace.scalars[on_host:]]
        scalars[:on_host] = (held_as(dtype).type(it) for dtype, it in zip(signature.on_host, scalars))
        ((value, low, high, unsure),) = evaluate([values[place].node], arrays, scalars)
        with np.errstate(all="ignore"):
            room = np.nan_to_num(np.subtract(high, low, dtype=np.float64))
        return [torch.from_numpy(np.array(it)).to(self.outline.device) for it in (value, room, unsure)]

    @at_own_revision
    def _traced(self, signature: _Signature) -> _Call:
        if signature in self._planned:
            return self._planned[signature][0]
        outline, inputs, (trace, values) = self.outline, signature.inputs, self._translated(signature)
        results = guarded([values[it.place].node for it in outline.outputs], trace.checks)
        outputs = tuple(
            dense(result.shape, result.dtype, order) if strides is None else _view(result.shape, result.dtype, strides)
            for result, (_, order, strides) in zip(results, outline.outputs)
        )
        tables = costly_tables(results, inputs) if self._source.operators._source.compiles else ()
        return _Call(Graph(results, tuple(trace.scalars), (), _nesting(len(results))), inputs, outputs, tables)

    def plan(self, arguments: Sequence[Any]) -> Plan:
        """Ahead of a call, which then uses the same trace."""
        if (signature := self._signature(arguments)) not in self._planned:
            _, inputs, outputs, _ = call = self._traced(signature)
            request, device = self._updating(call) or self._request(call), get_device(self.device)
            self._planned[signature] = (
                call,
                self._source.operators.plan_for(_partition, request, inputs, outputs, device),
            )
        return self._planned[signature][1]

    def announce(self, arguments: Sequence[Any], miss: KernelNotFound | None = None) -> None:
        announce(self._source.operators, *self._traced(self._signature(arguments))[:3], self.device, miss)

    def _request(self, call: _Call, aliases: tuple[tuple[int, int], ...] = ()) -> Request:
        # A bundle has one plan for all devices.
        gathers_freely = self.outline.device.type != "cpu" and self._source.operators._source.compiles
        return Request(call.graph.results, aliases, kept=call.tables, gathers_freely=gathers_freely)

    def _updating(self, call: _Call) -> Request | None:
        """One that writes new values over their inputs, if any lie alike and there are kernels for it."""
        pairs = tuple(it for it in self.outline.updates if _lie_alike(call.outputs[it[0]], call.inputs[it[1]]))
        if not pairs:
            return None
        request, device, operators = self._request(call, pairs), get_device(self.device), self._source.operators
        plan = operators.plan_for(_partition, request, call.inputs, call.outputs, device)
        return request if operators._source.serves(plan.problems, device.targets) else None

    def _reuses(self, call: _Call) -> Iterator[tuple[int, int]]:
        """The largest output, with each dead input that could hold it."""
        output = max(range(len(call.outputs)), key=lambda it: call.outputs[it].nbytes)
        wanted = call.outputs[output]
        for place in self.outline.dead if wanted.nbytes >= LEAST_REUSED_BYTES else ():
            view = call.inputs[place]
            is_alike = (view.dtype, view.size, view.nbytes) == (wanted.dtype, wanted.size, wanted.nbytes)
            if is_alike and not (place in self.outline.saved and keeps_graph()):
                yield output, place

    def _bound(self, call: _Call, takes_scalars: bool) -> Callable[..., list]:
        graph, inputs, outputs, _ = call

        def formulas(request: Request) -> list:
            return [it.formula for it in make_plan(_partition, request, inputs, outputs).problems]

        def bind(request: Request) -> Any:
            return self._source.operators.bind(_partition, request, inputs, outputs, self.outline.device, graph.scalars)

        def unrolled(bound: Any, general: Callable[..., list], updates: tuple = ()) -> Callable[..., list]:
            return general if takes_scalars else bound.unrolled(general, updates)

        plain = self._request(call)
        if updating := self._updating(call):
            mask, apart = get_device(self.device).alignment - 1, functools.cache(lambda: bind(plain))
            bound = bind(updating)
            return unrolled(bound, functools.partial(_update, bound, updating.aliases, mask, apart), updating.aliases)
        for output, place in self._reuses(call):
            if formulas(request := plain._replace(aliases=((output, place),))) == formulas(plain):
                shape, dtype, strides, *_ = outputs[output]
                steps = tuple(it // dtype.itemsize for it in strides)
                return functools.partial(_overwrite, bind(request), output, place, (shape, steps, 0))
        return unrolled(bound := bind(plain), bound)

    def _in_eager(self, numbers: Sequence[Any]) -> Callable[..., list]:
        def run(*tensors: torch.Tensor) -> list:
            values = run_steps(self.outline.steps, [*tensors, *numbers])
            return [_fresh(values[it.place], it) for it in self.outline.outputs]

        return run

    @at_own_revision
    def compute(self, *arguments: Any) -> Callable[..., list]:
        """A function of the tensors among the arguments."""
        signature = self._signature(arguments)
        count, numbers = len(signature.inputs), signature.numbers
        try:
            call = self._traced(signature)
            bound = self._bound(call, bool(signature.on_host))
        except Declined:  # These extents rule out what those of the first call allowed.
            return self._in_eager(numbers)
        except KernelNotFound as miss:
            if self._source.may_miss:
                return self._in_eager(numbers)
            raise KernelNotFound(
                f"{self.title} has no kernels. Run the compiled model within opgen.record(), save the recipe with "
                'dynamic=True and build the bundle again; or pass options={"missing": "eager"} to torch.compile.\n'
                f"{miss}"
            ) from None
        if not (on_host := len(signature.on_host)):
            return bound
        others = call.graph.scalars[on_host:]
        return lambda *tensors: bound(*tensors[:count], scalars=(*(it.item() for it in tensors[count:]), *others))


def _overwrite(bound: Callable[..., list], output: int, place: int, view: tuple, *tensors: Any, **named: Any) -> list:
    return bound(*tensors, given={output: reinterpret(tensors[place], *view)}, **named)


def _lie_alike(a: View, b: View) -> bool:
    strides = ((first, second) for extent, first, second in zip(a.shape, a.strides, b.strides) if extent > 1)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and all(first == second for first, second in strides)


def _update(
    bound: Callable[..., list], pairs: tuple, mask: int, apart: Callable[[], Any], *tensors: Any, **named: Any
) -> list:
    """Only aligned tensors can be given as outputs, and a write in place would leave the rest of a fresh one."""
    given = {output: tensors[place] for output, place in pairs}
    if functools.reduce(operator.or_, map(torch.Tensor.data_ptr, given.values())) & mask:
        return apart()(*tensors, **named)
    return bound(*tensors, given=given, **named)


def _nesting(count: int) -> Any:
    return flattened((None,) * count, []), (True,) * count


def _fresh(tensor: torch.Tensor, output: Output) -> torch.Tensor:
    """As a kernel would have stored it."""
    return torch.empty_permuted(tensor.shape, output.order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
