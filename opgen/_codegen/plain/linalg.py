"""The linalg form: any problem, in any layout, for any of IREE's targets."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opgen_runtime._arrays import DTYPES, Shape

from ..._lower import Value, bits_type, combine, identity, leaves, minimum, narrow, select, substitute, widen
from ..listing import Listing, Name, Operation, literal
from ..render import render
from .ports import Port
from .statement import SUM_FAN_IN, Reduction, Statement, Tensor, boundary, element_type, tree

# IREE unrolls long reductions for minutes, and some Vulkan drivers end a long loop early.
_FAN_IN = 64
_SCAN_FAN_IN = 8


class Line(NamedTuple):
    """One call of the template macro `macro`."""

    macro: str
    results: Sequence[Tensor]
    args: Sequence[Tensor] = ()
    attr: Any = None


class Body(NamedTuple):
    """The region of a generic. `maps` list what indexes each argument and then each result: loops, or constants."""

    loops: int
    maps: Sequence[Sequence[int | str]]
    variables: Sequence[Name]
    operations: Sequence[Operation]
    yields: Sequence[Name]


def _held_as(dtype: str) -> str:
    """Types that expressions know are held as themselves, and the others as their bits."""
    return dtype if dtype[0] in "su" or dtype in ("f16", "f32", "f64") else bits_type(dtype)


def _widened(held: Value, dtype: str) -> Value:
    return held.to("f32") if held.type == "f16" else held if held.type == dtype else widen(held, dtype)


def _narrowed(value: Value, dtype: str) -> Value:
    if dtype in ("f32", "f64") or (dtype, value.type) == ("f16", "f32"):
        return value.to(dtype)
    return narrow(value, dtype, None)


def _extracted(port: Port, address: Value) -> Value:
    return Value("extract", (Value("index", (address,), "index"),), _held_as(port.element), boundary(port, True))


def _looked_up(port: Port, address: Value) -> Value:
    return _widened(_extracted(port, address), port.dtype)


class _Function:
    def __init__(self, statement: Statement, unrolled: bool) -> None:
        self.statement, self._unrolled = statement, unrolled
        self.lines: list[Line] = []
        self._count = 0
        # The tensor behind each port and reduction, and the axes that index it.
        self._tensors: dict[Port | int, tuple[Tensor, Shape]] = {}
        for port in statement.ports:
            if port.role != "output" and not port.is_table:
                self._tensors[port] = self._input(port), port.axes
        for number, reduction in enumerate(statement.reductions):
            if reduction.running:
                self._tensors[number] = self._scan(reduction), statement.axes
            else:
                self._tensors[number] = self._reduce(reduction), statement.kept
        written: dict[Port, Tensor] = {}
        for axes in dict.fromkeys(port.axes for port in statement.stores):
            ports = [port for port in statement.stores if port.axes == axes]
            values = [_narrowed(statement.stores[port], port.dtype) for port in ports]
            written |= zip(ports, self._map(axes, values, [port.dtype for port in ports]))
        self.results = [self._output(port, written[port]) for port in statement.ports if port.role == "output"]

    def _fresh(self, shape: Shape, element: str) -> Tensor:
        self._count += 1
        return Tensor(f"%t{self._count}", shape, element)

    def _add(self, macro: str, shape: Shape, *args: Tensor, attr: Any = None) -> Tensor:
        self.lines.append(Line(macro, [self._fresh(shape, args[0].element)], args, attr))
        return self.lines[-1].results[0]

    def _reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        flat = (math.prod(shape),) if tensor.shape and shape else ()
        tensor = tensor if tensor.shape == flat else self._add("collapse", flat, tensor)
        return tensor if shape == flat else self._add("expand", shape, tensor)

    def _map(self, axes: Shape, values: Sequence[Value], dtypes: Sequence[str], order: Shape = ()) -> list[Tensor]:
        """One generic over `axes`. `order` is that of the results' axes, if it is another."""
        if any(port.is_table for port in self.statement.ports):
            values = substitute(values, lambda it: _looked_up(it.attr, *it.args) if it.op == "lookup" else it)
        keys = dict.fromkeys(leaf.attr for leaf in leaves(values) if leaf.op in ("port", "reduction"))
        types = [_held_as(it.dtype) if isinstance(it, Port) else self.statement.reductions[it].term.type for it in keys]
        variables = {key: Value("variable", (), type) for key, type in zip(keys, types)}

        def resolve(leaf: Value) -> Value | None:
            if leaf.op == "port":
                return _widened(variables[leaf.attr], leaf.attr.dtype)
            if leaf.op == "axis":
                return Value("loop_index", (), leaf.type, axes.index(leaf.attr))
            return variables[leaf.attr] if leaf.op == "reduction" else None

        listing, order = Listing(None, resolve), order or axes
        names, yields = listing.define(list(variables.values()), "a"), listing.names(values)
        indexed = [self._tensors[key][1] for key in keys] + [order] * len(values)
        body = Body(len(axes), [[axes.index(axis) for axis in it] for it in indexed], names, listing.operations, yields)
        results = [self._fresh(self.statement.extents(order), element_type(dtype, True)) for dtype in dtypes]
        self.lines.append(Line("map", results, [self._tensors[key][0] for key in keys], body))
        return results

    def _addresses(self, port: Port) -> list[Value]:
        """Of each piece of an element in the port's storage, the lowest first."""
        assert port.view is not None
        unit = DTYPES[port.element].itemsize
        first = self.statement.address(port.view, unit)
        return [first + piece if piece else first for piece in range(port.view.dtype.itemsize // unit)]

    def _input(self, port: Port) -> Tensor:
        argument = boundary(port, True)
        if port.view is None:
            return self._reshape(argument, self.statement.extents(port.axes))
        value, *others = (_extracted(port, address) for address in self._addresses(port))
        for place, byte in enumerate(others, 1):
            value = value.to(bits_type(port.dtype)) | byte.to(bits_type(port.dtype)) << 8 * place
        return self._map(port.axes, [value], [port.dtype])[0]

    def _output(self, port: Port, tensor: Tensor) -> Tensor:
        if port.view is None:
            return self._reshape(tensor, port.shape)
        storage, addresses, flat = boundary(port, True), self._addresses(port), (math.prod(tensor.shape),)
        pieces = [tensor]
        if len(addresses) > 1:
            as_bits = port._replace(dtype=bits_type(port.dtype))
            self._tensors[as_bits] = tensor, port.axes
            bits = Value("port", (), as_bits.dtype, as_bits)
            bytes_ = [(bits >> 8 * place).to("u8") for place in range(len(addresses))]
            pieces = self._map(port.axes, bytes_, ["u8"] * len(addresses))
        for piece, places in zip(pieces, self._map(port.axes, addresses, [it.type for it in addresses])):
            storage = self._add("scatter", port.shape, storage, self._reshape(piece, flat), self._reshape(places, flat))
        return storage

    def _scan(self, reduction: Reduction) -> Tensor:
        """Each step combines a few elements that lie as far apart as the steps before it have reached."""
        statement, (kind, term, _), (axis,) = self.statement, reduction, self.statement.swept
        layout, at = statement.row_major(), Value("axis", (), statement.index_type, axis)
        own, (tensor,) = statement.address(layout, 1), self._map(statement.axes, [term], [term.type])
        reached, length = 1, layout.shape[axis]
        while reached < length:
            flat, terms = self._add("barrier", (layout.size,), self._reshape(tensor, (layout.size,))), []
            for back in range(0, min(length, reached * _SCAN_FAN_IN), reached):
                address = Value("index", (own - minimum(at, back) * layout.strides[axis],), "index")
                terms.append(
                    select(at >= back, Value("extract", (address,), term.type, flat), identity(kind, term.type))
                )
            (tensor,), reached = self._map(statement.axes, [combine(kind, terms)], [term.type]), reached * _SCAN_FAN_IN
        return tensor

    def _reduce(self, reduction: Reduction) -> Tensor:
        statement, (kind, term, _) = self.statement, reduction
        rows, length = statement.extents(statement.kept), math.prod(statement.extents(statement.swept))
        (tensor,) = self._map(statement.axes, [term], [term.type], statement.kept + statement.swept)
        extents = tree(length, SUM_FAN_IN if reduction.rounds or self._unrolled else _FAN_IN)
        start = literal(identity(kind, term.type))
        if math.prod(extents) > length:
            tensor = self._add("pad", (*rows, math.prod(extents)), self._reshape(tensor, (*rows, length)), attr=start)
        tensor = self._reshape(tensor, rows + extents)
        for extent in reversed(extents):
            loops, shape = range(len(tensor.shape)), tensor.shape[:-1]
            listing = Listing(None, lambda leaf: None)
            terms = [Value("variable", (), term.type) for _ in range(extent if self._unrolled else 2)]
            names, yields = listing.define(terms, "a"), listing.names([combine(kind, terms)])
            if self._unrolled:
                maps = [[*loops[:-1], str(place)] for place in range(extent)]
                body = Body(len(shape), [*maps, loops[:-1]], names, listing.operations, yields)
                tensor = self._add("map", shape, *[self._add("barrier", tensor.shape, tensor)] * extent, attr=body)
            else:
                body = Body(len(loops), [loops, loops[:-1]], names, listing.operations, yields)
                tensor = self._add("reduce", shape, tensor, attr=(body, start))
        # Fused with the map that follows, a row goes to one thread: slow to compile, and wrong on Vulkan.
        return self._add("barrier", rows, tensor)


def linalg_form(statement: Statement, launcher: str | None, unrolled: bool) -> str:
    """`unrolled` states each level of a reduction's tree as a map. IREE's Vulkan reductions keep their
    running value in the output buffer, and NVIDIA's driver gets that wrong.
    """
    function = _Function(statement, unrolled)
    return render(
        "linalg/module.mlir.j2",
        name=statement.name,
        ports=[(port, boundary(port, True)) for port in statement.ports],
        lines=function.lines,
        results=function.results,
        launcher=launcher,
    )
