"""A scheduled graph as one Python function: a flat list of launches and torch calls."""

import collections
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ..._graph import postorder
from .checking import Checked
from .kinds import Kinds, is_host_scalar, memory_order
from .regions import Outline, Output, Provider, Region, Remembering, ViewChain, keeps_graph, reinterpret
from .rewrites import sharing_memory
from .schedule import Cut
from .steps import steps_of
from .updates import results_and_updates
from .values import hints, identity, is_static, origin, tensors_of, value_of

aten = torch.ops.aten

# torch's own bindings parse their arguments faster than `torch.ops` does.
# All of them give fresh memory.
_QUICKER = {getattr(aten, name).default: getattr(torch, name) for name in ("mm", "addmm", "bmm", "convolution")}
_NAMES_IN_TITLE = 8


class RegionCall(NamedTuple):
    """One use of a region. `arguments` are the nodes that it takes."""

    region: Region
    cut: Cut
    arguments: list[Node]


def _is_tensor(node: Node) -> bool:
    return isinstance(value_of(node), torch.Tensor)


def _keeps_memory_private(node: Node) -> bool:
    """Whether no result of this call of torch's shares an argument's memory."""
    is_builtin = getattr(node.target, "namespace", None) == "aten" and node.target is not aten._unsafe_view.default
    return is_builtin and not any(it.alias_info for it in node.target._schema.arguments)  # type: ignore[union-attr]


def _title(cut: Cut, kinds: Kinds) -> str:
    names = list(dict.fromkeys(origin(it) for it in cut.nodes if it in kinds.fused))
    listed = ", ".join(names[:_NAMES_IN_TITLE]) + ", ..." * (len(names) > _NAMES_IN_TITLE)
    return f"the region of {cut.outputs[-1].name} ({listed})"


class CompiledGraph:
    """`donated` has the inputs that may be overwritten, unless autograd keeps its graph.

    `checked_as` names the kind of graph, if its regions are to be compared with eager.
    """

    def __init__(
        self,
        module: GraphModule,
        kinds: Kinds,
        items: Sequence[Node | Cut],
        source: Provider,
        donated: Collection[Node],
        checked_as: str = "",
    ) -> None:
        self._module, self._kinds, self._source, self._donated = module, kinds, source, donated
        self.launches: list[RegionCall] = []
        self._namespace: dict[str, Any] = {"reinterpret": reinterpret, "keeps_graph": keeps_graph}
        self._shared: dict[str, Remembering] = {}
        self._names: dict[int, str] = {}
        self._lines: list[tuple[str, list[Node], Sequence[Node]]] = []  # The text, what it reads, and what it sets.
        self._viewed: set[Node] = set()
        self._checked_as, (self._results, self._updates) = checked_as, results_and_updates(module.graph)
        self._dead = self._dead_inputs(items)
        self._in_place = self._updated_in_place()
        inputs = module.graph.find_nodes(op="placeholder")
        self._lines.append((f"[{', '.join(map(_variable, inputs))}] = inputs; inputs.clear()", [], inputs))
        for item in items:
            self._launch(item) if isinstance(item, Cut) else self._call(item)
        self.text = self._text()
        self._code = compile(self.text, "<opgen compiled graph>", "exec")

    def function(self, wrap: Callable[[Region], Remembering] | None = None) -> Callable[[list], Any]:
        """It takes the inputs as a list, which it empties. `wrap` gives a stand-in for each region."""
        namespace = dict(self._namespace)
        for name, it in self._namespace.items():
            if isinstance(it, Remembering):
                it = wrap(it) if wrap and isinstance(it, Region) else it
                namespace |= {f"find_{name}": it.known.get, f"remember_{name}": it.remember}
        exec(self._code, namespace)
        return namespace["run"]

    def _dead_inputs(self, items: Sequence[Node | Cut]) -> dict[Node, Node]:
        """For memory that is the graph's own, the first output of the region that reads it last."""
        owned, last = {*self._donated, *self._updates}, dict[Node, Node | None]()
        for item in items:
            if isinstance(item, Cut):
                owned.update(item.outputs)
                last |= dict.fromkeys(item.inputs, item.outputs[0])
            else:
                bases = [*map(self._kinds.base, item.all_input_nodes)]
                last |= dict.fromkeys(bases)
                owned.difference_update(() if _keeps_memory_private(item) else bases)
                owned.update([item] * (item.target in _QUICKER))
        return {node: reader for node, reader in last.items() if reader is not None and node in owned}

    def _updated_in_place(self) -> dict[Node, tuple[Node, Node]]:
        """The new values that may take their inputs' memory, which is otherwise spent on nothing else.

        The region must be the last to read the input, and the caller must not get the value as well.
        """
        returned, places = sharing_memory(self._results), {}
        for changed, value in self._updates.items():
            reader = self._dead.pop(changed, None)
            if reader is not None and value not in returned and changed not in returned:
                places[value] = changed, reader
        return places

    def _constant(self, value: Any, stem: str = "constant") -> str:
        name = self._names.setdefault(id(value), f"{stem}_{len(self._names)}")
        self._namespace[name] = value
        return name

    def _spelt(self, value: Any) -> str:
        if isinstance(value, Node):
            self._view(value)
            return _variable(value)
        if isinstance(value, tuple | list):
            listed = "".join(f"{self._spelt(it)}, " for it in value)
            return f"({listed})" if isinstance(value, tuple) else f"[{listed}]"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._spelt(key)}: {self._spelt(it)}' for key, it in value.items())}}}"
        return repr(value) if value is None or type(value) in (int, bool, str) else self._constant(value)

    def _lookup(
        self, outline: Any, make: Callable[[], Remembering], arguments: list[Node], more: str = ""
    ) -> tuple[Any, str]:
        """The one object for equal outlines, and code that finds what it knows of the arguments.

        Strides are read, since a fake tensor's need not be those that torch's kernel gives.
        """
        parts, facts = [], list[Any]()
        for node, name in zip(arguments, map(_variable, arguments)):
            if _is_tensor(node):
                value = value_of(node)
                parts += [f"{name}.stride()", *[f"{name}.shape"] * (not is_static(value))]
                facts.append((value.dtype, value.device, is_static(value) and value.shape))
            else:
                parts.append(name)
                facts.append(type(value_of(node)))
        key = repr((outline, facts))
        shared = self._shared[key] = self._shared.get(key) or make()
        name, listed = self._constant(shared, type(shared).__name__.lower()), ", ".join(map(_variable, arguments))
        return shared, f"(find_{name}(key := ({', '.join([*parts, more])})) or remember_{name}(key, {listed}))".replace(
            "(, ", "("
        )

    def _view(self, node: Node) -> None:
        """A view is made when torch first needs it."""
        if node not in self._kinds.views or node in self._viewed:
            return
        self._viewed.add(node)
        reached = list(postorder([node], lambda it: it.all_input_nodes if it in self._kinds.views else ()))
        arguments = [it for it in reached if it not in self._kinds.views]
        steps = steps_of([it for it in reached if it in self._kinds.views], arguments)
        _, found = self._lookup(steps, lambda: ViewChain(steps), arguments)
        self._lines.append((f"{_variable(node)} = reinterpret({_variable(arguments[0])}, *{found})", arguments, [node]))

    def _call(self, node: Node) -> None:
        target: Any = node.target
        if node.op == "placeholder":
            return
        if node.op == "output":
            for changed, value in self._updates.items():
                old, new = map(self._spelt, (changed, value))
                self._lines.append((f"{new} is {old} or {old}.copy_({new})", [changed, value], []))
            self._lines.append((f"return {self._spelt(self._results)}", node.all_input_nodes, []))
            return
        if node.op == "get_attr":
            text = self._constant(operator.attrgetter(target)(self._module))
        else:
            named = [f"**{self._spelt(node.kwargs)}"] * bool(node.kwargs)
            function = _QUICKER.get(target) or (target._op if type(target) is torch._ops.OpOverload else target)
            arguments = ", ".join([*map(self._spelt, node.args), *named])
            text = f"{self._constant(function, getattr(target, '_opname', 'call'))}({arguments})"
        self._lines.append((f"{_variable(node)} = {text}", node.all_input_nodes, [node]))

    def _launch(self, cut: Cut) -> None:
        device = tensors_of(cut.outputs[0])[0].device
        arguments = sorted(cut.inputs, key=lambda it: (not _is_tensor(it), is_host_scalar(value_of(it), device)))
        tensors = [it for it in arguments if _is_tensor(it)]
        places = {node: place for place, node in enumerate([*arguments, *cut.nodes])}
        outputs = [_output(places[it], value_of(it)) for it in cut.outputs]
        sizes = {it.element_size() for node in cut.outputs for it in tensors_of(node)}
        dead = [it for it in tensors if self._dead.get(it) is cut.outputs[0] and value_of(it).element_size() in sizes]
        saved = tuple(places[it] for it in dead if it in self._donated)
        count = sum(not is_host_scalar(value_of(it), device) for it in tensors)
        in_place = ((output, *self._in_place[it]) for output, it in enumerate(cut.outputs) if it in self._in_place)
        updates = tuple((output, places[old]) for output, old, reader in in_place if reader is cut.outputs[0])
        outline = Outline(
            steps_of(cut.nodes, arguments), outputs, device, count, tuple(places[it] for it in dead), saved, updates
        )

        def make() -> Region:
            return Region(outline, self._source, [it.name for it in cut.nodes], _title(cut, self._kinds))

        region, found = self._lookup(outline, make, arguments, "keeps_graph()" * bool(saved))
        self.launches.append(RegionCall(region, cut, arguments))
        call = f"{found}({', '.join(map(_variable, tensors))})"
        if self._checked_as:
            check = self._constant(Checked(region, cut, self._checked_as), "checked")
            call = f"{check}({', '.join([found, *map(_variable, arguments)])})"
        self._lines.append((f"[{', '.join(map(_variable, cut.outputs))}] = {call}", arguments, cut.outputs))

    def _text(self) -> str:
        """Each variable is deleted after the line that reads it last."""
        last = {node: place for place, (_, read, made) in enumerate(self._lines) for node in (*read, *made)}
        spent = collections.defaultdict(list)
        for node, place in last.items():
            spent[place].append(_variable(node))
        lines = ["def run(inputs):"]
        for place, (text, _, _) in enumerate(self._lines):
            is_last = place == len(self._lines) - 1
            lines.append(f"    {text}" + f"; del {', '.join(spent[place])}" * (bool(spent[place]) and not is_last))
        return "\n".join(lines)


def _variable(node: Node) -> str:
    return f"_{node.name}"


def _output(place: int, value: torch.Tensor) -> Output:
    is_fixed = all(type(it) is int for it in identity([*value.shape, *value.stride()]))
    return Output(place, memory_order(value), hints(value.stride()) if is_fixed else None)
