"""From an ExportedProgram to a graph without writes, of operators that have translations.

torch's `run_decompositions` will not do: it fails where a cache is a buffer and a constant at once, as in transformers.
"""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree

from opgen_runtime._errors import InvalidArgument, Unimplemented
from opgen_runtime._extents import Point
from opgen_runtime._program import Axis, Input, input_shape
from opgen_runtime.torch._backend import decompositions, hint, hints, is_mutating, is_supported, value_of

from .arrays import may_overlap, memory_of
from .data_dependence import either, stand_in
from .decompositions import DECOMPOSITIONS
from .experts import as_experts
from .sources import Limits, is_open, lifted_tensors, tracing_with_torch, user_inputs
from .translations import TRANSLATIONS
from .whole_operators import KEPT_WHOLE, WRITES

aten = torch.ops.aten

_BLOCKS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
_BATCH_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_functional.default)
# With `dtype=`, a buffer of so many axes that the model writes is taken for a cache.
_CACHE_RANK = 3


@dataclasses.dataclass
class AtenGraph:
    """`constants` and `buffers` have the values of leaves, and `updates` the new value of each buffer that changes.

    It is right where the `guards` hold, which are sympy's expressions of the `symbols`. Those stand for the extents.
    """

    graph: Graph
    inputs: list[Node]
    constants: dict[Node, torch.Tensor]
    buffers: dict[Node, tuple[str, torch.Tensor]]
    updates: dict[Node, Node]
    symbols: dict[str, Any]
    guards: list[Any]

    @property
    def results(self) -> list[Node]:
        return self.graph.output_node().args[0][0]  # type: ignore[index, return-value]

    def prune(self) -> None:
        """Drop what nothing needs. The output node keeps track of the updates while nodes are replaced."""
        self.graph.eliminate_dead_code(lambda it: it.op != "call_function" or "assert" in str(it.target))
        self.constants = {node: it for node, it in self.constants.items() if node.users}
        self.updates = dict(zip(self.updates, self.graph.output_node().args[0][1]))  # type: ignore[index, arg-type]


def _place_of(node: Node) -> str:
    """The innermost module, and the model's own innermost line."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [it for it in frames if not it[0].startswith("<")]
    own = [it for it in frames if not re.search(r"[/\\](torch|kernels)[/\\]", it[0])] or frames
    return ", ".join([*paths[-1:], *(f"{os.path.basename(file)} line {line}" for file, line in own[-1:])])


def _on_cpu(value: Any) -> Any:
    return torch.device("cpu") if isinstance(value, torch.device) else value


class _Retracing(Interpreter):
    """Notes on each new node where it comes from. A cache may have a narrower type than it was traced with.

    The `opened` operators are taken apart before writes are removed, since their parts write.
    """

    def __init__(self, module: GraphModule, places: dict[Node, Node], opened: Set[Any]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback, self._places, self._opened = False, places, opened

    def _with_traced_types(self, node: Node) -> Any:
        schema = getattr(node.target, "_schema", None)
        is_write = schema and (schema.is_mutable or getattr(node.target, "overloadpacket", None) in WRITES)
        is_view = not schema or any(it.alias_info for it in schema.returns)
        first = self.env.get(node.args[0]) if node.args and isinstance(node.args[0], Node) else None

        def typed(it: Node) -> Any:
            value, traced = self.env[it], it.meta.get("val")
            if not isinstance(traced, torch.Tensor) or not value.is_floating_point():
                return value
            if is_write and first.dtype != node.args[0].meta["val"].dtype:  # type: ignore[union-attr]
                return value.to(first.dtype)  # type: ignore[union-attr]
            return value if is_view and not is_write else value.to(traced.dtype)  # type: ignore[union-attr]

        return torch.fx.node.map_arg((node.args, node.kwargs), typed)

    def fetch_args_kwargs_from_env(self, n: Node) -> Any:
        args, kwargs = torch.fx.node.map_aggregate(self._with_traced_types(n), _on_cpu)  # type: ignore[misc]
        return args, dict(kwargs)

    def call_function(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if target is aten._assert_tensor_metadata.default:
            return None
        if getattr(target, "__name__", "") in _BLOCKS:
            args = tuple(self._block(it) if isinstance(it, GraphModule) else it for it in args)
            if target.__name__ == _BLOCKS[0]:
                return args[1](*args[2:])
            with torch.autocast("cpu", *args[1:4]):
                return args[4](*args[5:])
        if target is torch.ops.higher_order.cond:
            holds, *branches, operands = args
            return either(torch.as_tensor(holds), *(self._block(it)(*operands) for it in branches))
        if target is torch.sym_ite and isinstance(args[0], torch.Tensor):
            return torch.where(args[0].bool(), *args[1:])
        if target is aten._assert_scalar.default and isinstance(args[0], torch.Tensor):
            return aten._assert_async.msg(*args)
        if target in self._opened:
            with torch._C.DisableTorchFunction():  # That would call the whole operator again.
                return target.decompose(*args, **kwargs)
        if (product := as_experts(target, args, kwargs)) is not None:
            return product
        if target in KEPT_WHOLE and not torch.is_autocast_enabled("cpu"):
            return KEPT_WHOLE[target](*args, **kwargs)
        return (aten.reshape.default if target is aten.view.default else target)(*args, **kwargs)

    def _block(self, module: GraphModule) -> Callable[..., Any]:
        return _Retracing(module, self._places, self._opened).run

    def run_node(self, n: Node) -> Any:
        if n.target in _BATCH_NORMS and n.args[5] and n.args[3] is not None:
            raise Unimplemented(f"the batch norm in {_place_of(n)} is in training mode; call eval() on the model")
        if n.target is aten.as_strided.default and hints(self.env[n.args[0]].stride()) != hints(
            value_of(n.args[0]).stride()
        ):
            raise Unimplemented(f"as_strided in {_place_of(n)} needs its tensor's strides; make that contiguous first")
        if (result := stand_in(n, self.env)) is None:
            result = super().run_node(n)
        for made in reversed(get_proxy_mode().tracer.graph.nodes):
            if made in self._places:
                break
            self._places[made] = n
        return result


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    every = {**core_aten_decompositions(), **decompositions(), **DECOMPOSITIONS}
    return {target: it for target, it in every.items() if target not in TRANSLATIONS}


def _fake_inputs(
    program: ExportedProgram, inputs: Sequence[Input], limits: Limits, point: Point, mode: FakeTensorMode
) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """With a symbol for each extent, unless the program has fixed it."""
    shapes, extents = mode.shape_env, {}
    for name, (low, high) in limits.items():
        symbol = shapes.create_symbol(
            point[name], ConstantSource(name), DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
        )
        extents[name] = shapes.create_symintnode(symbol, hint=point[name])
        torch._check(extents[name] >= low)
        torch._check(high is None or extents[name] <= high)
    fakes, traced = [], (it for it in user_inputs(program) if isinstance(it, torch.Tensor))
    for declared, like in zip(inputs, traced, strict=True):
        axes = zip(declared.shape, input_shape(declared, extents), input_shape(declared, point), like.shape)
        shape = [symbolic if isinstance(axis, Axis) and is_open(own) else fixed for axis, symbolic, fixed, own in axes]
        with mode:
            fakes.append(torch.empty(shape, dtype=like.dtype))
    return fakes, {name: it.node._expr for name, it in extents.items()}


def used_tensors(program: ExportedProgram) -> dict[Node, tuple[str, torch.Tensor]]:
    """One that the model reaches in several ways has one name, at best a buffer's."""
    tensors, first, used = lifted_tensors(program), dict[tuple, tuple[str, torch.Tensor]](), {}
    for spec, node in zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")):
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            tensor = tensors[spec.target].detach()
            used[node] = first.setdefault(memory_of(tensors[spec.target]), (spec.target, tensor))
        elif spec.kind is not InputKind.USER_INPUT:
            raise Unimplemented(f"the model holds {spec.target or 'an effect'}, which is no tensor")
    written = {spec.target for spec in program.graph_signature.output_specs}
    return {node: it for node, it in used.items() if node.users or it[0] in written}


def _traced(
    program: ExportedProgram,
    fakes: Sequence[torch.Tensor],
    lifted: Mapping[str, torch.Tensor],
    opened: Set[Any] = frozenset(),
) -> GraphModule:
    """Its inputs are the program's tensors, and then the `lifted` ones. It ends by copying into those that change."""
    names, places = {node: name for node, (name, _) in used_tensors(program).items()}, dict[Node, Node]()
    placeholders = list(zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")))

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        remaining, by_name, given = iter(tensors), dict(zip(lifted, tensors[len(fakes) :])), dict[str, Any]()
        for spec, node in placeholders:
            value = node.meta["val"] if spec.kind is InputKind.USER_INPUT else None
            is_tensor = isinstance(value, torch.Tensor)
            given[spec.target or node.name] = next(remaining) if is_tensor else by_name.get(names.get(node), value)  # type: ignore[arg-type]
        values, results = _Retracing(program.graph_module, places, opened).run(*given.values()), []
        for spec, value in zip(program.graph_signature.output_specs, values):
            if spec.kind is not OutputKind.USER_OUTPUT:
                given[spec.target].copy_(value)
            elif isinstance(value, str):
                raise Unimplemented(f"the model returns the text {value!r}, but a program's results are arrays")
            elif value is not None:
                results.append(value if isinstance(value, torch.Tensor) else torch.full((), value))
        return results

    module = make_fx(torch.func.functionalize(run), _decompositions(), "symbolic")(*fakes, *lifted.values())
    writing = {source.target for node, source in places.items() if is_mutating(node)}
    if more := {it for it in writing if isinstance(it, OpOverload) and it._can_decompose()} - opened:
        return _traced(program, fakes, lifted, opened | more)
    for node, source in places.items():
        node.meta |= {"place": _place_of(source), "original_aten": source.target}
    return module


def _check_apart(written: Mapping[str, torch.Tensor], every: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in written.items():
        for other in (it for it in every if it != name and may_overlap(tensor, every[it])):
            raise Unimplemented(f"the model writes into {name}, which shares part of its memory with {other}")


def lowered(
    program: ExportedProgram,
    inputs: Sequence[Input],
    limits: Limits,
    point: Point,
    dtype: torch.dtype | None,
    is_state: Callable[[str, torch.Tensor], bool],
) -> AtenGraph:
    """For the extents at a point, and at best for all. `is_state` tells the tensors that other programs write."""
    tensors = dict(used_tensors(program).values())
    for name in (name for name, it in tensors.items() if it.is_meta):
        raise InvalidArgument(f"{name} is on the meta device, where it has no values; load all of the model's weights")
    state = {name for name, it in tensors.items() if is_state(name, it)}

    def type_of(name: str) -> torch.dtype:
        is_cache = name in state and tensors[name].is_floating_point() and tensors[name].dim() >= _CACHE_RANK
        return dtype if dtype and is_cache else tensors[name].dtype

    while True:
        with tracing_with_torch():
            mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
            fakes, symbols = _fake_inputs(program, inputs, limits, point, mode)
            types = {name: type_of(name) for name in tensors}
            with mode:
                lifted = {
                    name: torch.empty_strided(it.shape, it.stride(), dtype=types[name]) for name, it in tensors.items()
                }
            module = _traced(program, fakes, lifted)
        leaves = module.graph.find_nodes(op="placeholder")
        names = dict(zip(leaves[len(fakes) :], tensors))
        copies = module.graph.find_nodes(op="call_function", target=aten.copy_.default)
        for leaf in {it.args[0] for it in copies} & set(leaves[: len(fakes)]):
            name = inputs[leaves.index(leaf)].name
            raise Unimplemented(f"the model writes into its argument {name}; make that a buffer, or write into a copy")
        state |= {names[it.args[0]] for it in copies if it.args[0] in names}
        if all(type_of(name) == it for name, it in types.items()):
            break
    _check_apart({name: tensors[name] for name in state}, tensors)
    for name in (it for it in state if not is_supported(tensors[it].dtype)):
        raise Unimplemented(f"the model writes into {name}, whose type {tensors[name].dtype} state cannot have")
    results = (value_of(it).dtype for it in module.graph.output_node().all_input_nodes)
    for unsupported in itertools.filterfalse(is_supported, results):
        raise Unimplemented(f"the model has a result of the type {unsupported}, which a program's results cannot have")
    updates = {it.args[0]: it.args[1] for it in copies if it.args[0] in names}
    output = module.graph.output_node()
    output.args = ((pytree.tree_leaves(output.args[0]), [*updates.values()]),)
    for it in copies:
        if it.args[0] in names:
            it.replace_all_uses_with(it.args[1])
            module.graph.erase_node(it)
    constants = {it: getattr(module, it.target) for it in module.graph.find_nodes(op="get_attr")}
    constants = {node: it for node, it in constants.items() if isinstance(it, torch.Tensor)}  # Not a branch's graph.
    constants |= {node: tensors[name].cpu() for node, name in names.items() if name not in state}
    buffers = {node: (name, tensors[name]) for node, name in names.items() if name in state}
    guards = [it.expr for it in mode.shape_env.guards]
    for node in module.graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if hint(value_of(node)) is not None:  # It is worked out from its expression, and needs no tensor.
            node.args = ()
    graph = AtenGraph(module.graph, leaves[: len(fakes)], constants, buffers, updates, symbols, guards)
    graph.prune()
    return graph
