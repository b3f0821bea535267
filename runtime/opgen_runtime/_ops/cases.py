"""A call without its data. Recipes, suites, benchmarks and `opgen verify` all speak of cases.

A case is written as an entry, a flat table: `op`; `shape`, `dtype`, `layout` or `strides`, and `offset`
for the first input; and the operator's own arguments, where an array is a shape or a table of those
same keys, and `out_dtype` and `out_layout` stand for `dtype=` and `layout=`.
The keys of `transform` and `fuse` are described in docs/transform.md.
"""

import functools
import inspect
import json
import shlex
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arrays import View, dtype_name, make_view, parse_dtype, shape_text, tag_of, whole_numbers
from .._errors import InvalidArgument, suggestion
from .._graph import Counting, counting, discard, is_number
from .._launch import Caller, Rule, make_plan
from .._problems import Plan
from .._revisions import current_revision
from .._tensors import Array, Tensor, as_array, library_of, view_of_array
from . import function_entries as entries
from .arguments import parse_shape
from .axes import SYNONYMS, read_axis, without_synonyms, write_axis
from .catalogue import find_operator
from .definition import Definition
from .extreme import Extremes
from .function_entries import SameAs, stand_in

VIEW_KEYS = ("shape", "dtype", "layout", "strides", "byte_strides", "offset")
_RENAMED = {"dtype": "out_dtype", "layout": "out_layout", "op": "reduction"}
_FOR_EACH_AXIS = ("stride", "padding", "dilation")  # An entry writes 2x1, since a recipe's lists multiply.
_OMISSIBLE = ("weights", "bias")  # An entry writes "none" for None.


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply a function to whatever in an argument is not a plain list or tuple."""
    kind = tuple if type(tree) is Extremes else type(tree)  # An earlier result may come back as `out`.
    return kind(map_leaves(function, it) for it in tree) if kind in (list, tuple) else function(tree)


def parse_view(table: Mapping[str, Any], default: View | None = None) -> View:
    """Keys that the table lacks come from `default`; so does the layout, if nothing else is new."""
    for key in table.keys() - set(VIEW_KEYS):
        raise InvalidArgument(f"an array has no key {key!r}; {suggestion(key, VIEW_KEYS)}")
    if "shape" not in table and default is None:
        raise InvalidArgument("shape is missing")
    shape = parse_shape(table["shape"]) if "shape" in table or default is None else default.shape
    dtype = parse_dtype(table.get("dtype", default.dtype if default else "f32"))
    if "byte_strides" in table:
        in_bytes = make_view(shape, "u8", strides=parse_shape(table["byte_strides"]))
        view = in_bytes._replace(dtype=dtype)
    elif table.get("layout") == "any" and default and len(default.shape) == len(shape):
        view = default.like(dtype, make_view(shape, dtype).shape)
    else:
        strides = parse_shape(table["strides"]) if "strides" in table else None
        view = make_view(shape, dtype, None if table.get("layout") == "any" else table.get("layout"), strides)
    (offset,) = whole_numbers("offset", [table.get("offset", 0)])
    if offset < 0:
        raise InvalidArgument(f"offset must not be negative, but is {offset}")
    return view._replace(offset=view.offset + offset * dtype.itemsize)


def view_table(view: View) -> dict[str, Any]:
    size = view.dtype.itemsize
    table: dict[str, Any] = {"shape": shape_text(view.shape), "dtype": dtype_name(view.dtype)}
    if any(stride % size for stride in view.strides):
        table["byte_strides"] = "x".join(map(str, view.strides))
    elif not view.is_row_major():
        tag = tag_of(view)
        table |= {"layout": tag} if tag else {"strides": "x".join(str(stride // size) for stride in view.strides)}
    return table | ({"offset": view.bounds()[0] // size} if view.bounds()[0] else {})


def _read_input(value: Any, first: View) -> Any:
    """One of `inputs`: a number, a shape, or a table, in which `counting` gives a counting input's start."""
    table: Any = {"shape": value} if isinstance(value, str) else value
    if is_number(table) or table == {}:
        return table if is_number(table) else first
    if not isinstance(table, Mapping):
        raise InvalidArgument(f"an input is a shape, a table or a number, not {value!r}")
    rest = {key: it for key, it in table.items() if key != "counting"}
    view = parse_view({"shape": first.shape, "dtype": first.dtype, **rest}, first)
    if "counting" not in table:
        return view
    return counting(view.shape, table["counting"], view.dtype if "dtype" in table or view.dtype.kind in "iu" else None)


def _write_input(value: Any, first: View) -> Any:
    if is_number(value) or value == first:
        return value if is_number(value) else {}
    counts = isinstance(value, Counting)
    table, model = view_table(_input_view(value)), view_table(first)
    table = {key: it for key, it in table.items() if key not in ("shape", "dtype") or it != model[key]}
    return table | {"counting": int(value.start)} if counts else table or {"dtype": model["dtype"]}


def _input_view(value: View | Counting) -> View:
    return make_view(value.shape, value.dtype) if isinstance(value, Counting) else value


class Planner(Caller):
    """Takes a call as far as its plan, on tensors without memory."""

    plan: Plan
    rule: Rule
    options: Hashable
    scalars: Sequence[Any]

    def __init__(self) -> None:
        self._revision = current_revision()

    def call(
        self,
        rule: Rule,
        options: Hashable,
        inputs: Sequence[Array],
        outs: Sequence[Array | None],
        device: str | None,
        scalars: Sequence[Any] = (),
    ) -> list[Array]:
        views = tuple(None if out is None else view_of_array(out) for out in outs)
        self.plan, self.scalars = make_plan(rule, options, tuple(map(view_of_array, inputs)), views), scalars
        self.rule, self.options = rule, options
        return [Tensor(view, None, "nowhere") for view in self.plan.outputs]


class Case(NamedTuple):
    """An operator and its arguments by name, with a `View` for each array."""

    op: str
    arguments: dict[str, Any]

    @property
    def definition(self) -> Definition:
        return find_operator(self.op).definition

    @classmethod
    def from_call(cls, op: str, positional: Sequence[Any], keywords: Mapping[str, Any]) -> "Case":
        def describe(value: Any) -> Any:
            if library_of(type(value)):  # type: ignore[arg-type]
                value = as_array("an array", value)
            return view_of_array(value) if isinstance(value, np.ndarray | Tensor) else value

        bound = _signature(op).bind(*positional, **without_synonyms(keywords)).arguments
        if "inputs" in bound:
            bound = entries.with_aliases(bound) if op == "fuse" else entries.as_data(bound)
        arguments = {name: map_leaves(describe, value) for name, value in bound.items() if name != "device"}
        return cls(op, entries.fused_as_text(arguments) if op == "fuse" else arguments)

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> "Case":
        if "op" not in entry:
            raise InvalidArgument("op is missing")
        function = find_operator(entry["op"])
        op, entry = function.__name__, without_synonyms(entry)
        names = {_RENAMED.get(name, name): name for name in _signature(op).parameters if name != "device"}
        for key in entry.keys() - {"op", *VIEW_KEYS, *names}:
            raise InvalidArgument(f"{op} has no key {key!r}; {suggestion(key, [*VIEW_KEYS, *names])}")
        first = parse_view({key: entry[key] for key in VIEW_KEYS if key in entry})
        given = {names[key]: value for key, value in entry.items() if key in names}
        arrays = function.definition.arrays(first, given)

        def read(name: str, value: Any) -> Any:
            default = arrays.get(name) if isinstance(arrays.get(name), View) else first
            if isinstance(value, str) and name == "out":
                return discard if value == "discard" else SameAs(value)
            if name in _OMISSIBLE and value == "none":
                return None
            if isinstance(value, str) and name in arrays:
                value = {"shape": value}
            if isinstance(value, Mapping):
                # "any" follows the first input, whatever the default for this argument is.
                return parse_view({"shape": default.shape, "dtype": default.dtype, **value}, first)  # type: ignore[union-attr]
            return value

        inputs = given.pop("inputs", None)
        if "axis" in given:
            given["axis"] = read_axis(given["axis"])
        arguments = {name: it for name, it in arrays.items() if name not in function.definition.optional}
        arguments |= {name: map_leaves(functools.partial(read, name), given[name]) for name in given}
        if inputs is not None:
            if type(inputs) not in (list, tuple) or all(map(is_number, inputs)):
                raise InvalidArgument("inputs must be a list with at least one shape or table")
            arguments["inputs"] = tuple(_read_input(it, first) for it in inputs)
        if "function" in arguments:
            arguments = entries.without_discards(arguments | {"function": entries.read_function(given["function"])})
        return cls(op, arguments)

    def entry(self) -> dict[str, Any]:
        """The shortest entry that reads back as this case."""

        def write(value: Any) -> Any:
            if isinstance(value, View):
                return view_table(value)
            if isinstance(value, SameAs):
                return value.argument
            if isinstance(value, np.dtype | type) or type(value).__module__ == "torch":
                return dtype_name(parse_dtype(value))
            return value.item() if isinstance(value, np.generic) else value

        defaults = {name: parameter.default for name, parameter in _signature(self.op).parameters.items()}
        arguments = dict(entries.fused_as_text(self.arguments) if self.op == "fuse" else self.arguments)
        if "axis" in arguments:
            arguments["axis"], defaults["axis"] = write_axis(arguments["axis"]), write_axis(defaults["axis"])
        for name in _FOR_EACH_AXIS:
            if isinstance(arguments.get(name), tuple | list):
                arguments[name] = shape_text(arguments[name])
        for name in _OMISSIBLE:
            if name in defaults and arguments.get(name) is None and name not in self.definition.optional:
                arguments[name] = "none"
        if "function" in arguments:
            arguments = {
                "function": entries.write_function(arguments.pop("function"), arguments["inputs"]),
                **arguments,
            }
        arrays = self.definition.arrays(self.first, arguments)
        defaults |= {name: it for name, it in arrays.items() if name not in self.definition.optional}
        rest = {name: value for name, value in arguments.items() if not _same(value, defaults[name])}
        if "inputs" in rest:
            rest["inputs"] = [_write_input(it, self.first) for it in rest["inputs"]]
        entry = {"op": self.op, **view_table(self.first)}
        return entry | {_RENAMED.get(name, name): map_leaves(write, value) for name, value in rest.items()}

    @property
    def views(self) -> list[View]:
        """Those of all array arguments, in the order of `with_arrays`."""
        views: list[View] = []
        self.with_arrays(lambda name, view: views.append(view))
        return views

    @property
    def first(self) -> View:
        """The first input."""
        leaves: list[Any] = []
        for name in _signature(self.op).parameters:
            map_leaves(leaves.append, self.arguments.get(name))
        return next(_input_view(it) for it in leaves if isinstance(it, View | Counting))

    def bound(self, caller: Caller, arguments: Mapping[str, Any]) -> Callable[[], Any]:
        """The call on `arguments`, which are this case's with arrays in place of views."""
        bound = _signature(self.op).bind_partial()
        bound.arguments.update(arguments)
        if "out" in arguments:
            named = {**arguments, **_numbered(arguments.get("inputs", ()))}
            bound.arguments["out"] = map_leaves(
                lambda it: named[it.argument] if isinstance(it, SameAs) else it, arguments["out"]
            )
        return functools.partial(find_operator(self.op), caller, *bound.args, **bound.kwargs)

    def with_arrays(self, make: Callable[[str, View], Any]) -> dict[str, Any]:
        """The arguments with `make(name, view)` in place of each view."""

        def made(name: str, value: Any) -> Any:
            return map_leaves(lambda it: make(name, it) if isinstance(it, View) else it, value)

        # If `made` called itself it would be a cycle, and keep the arrays that `make` holds.
        return {
            name: tuple(map(made, _numbered(value), value)) if name == "inputs" else made(name, value)
            for name, value in self.arguments.items()
        }

    def planned(self) -> tuple[Plan, Sequence[Any]]:
        """Validate the case as the call would be. Gives its plan and its run-time scalars."""
        planner = Planner()
        self.bound(planner, self.with_arrays(lambda name, view: stand_in(view)))()
        return planner.plan, planner.scalars

    def plans(self) -> Iterator[Plan]:
        """Its plan, and then those that it falls back on where kernels are missing."""
        yield (plan := self.planned()[0])
        while plan.fallback is not None:
            yield (plan := make_plan(*plan.fallback, plan.inputs, plan.outputs))

    def flags(self) -> str:
        """The case as arguments of `opgen verify`, `emit` or `bench`."""
        entry = self.entry()
        words = [entry.pop("op")]
        for key, value in entry.items():
            if key in ("shape", "dtype", "layout", "axis"):
                words += [f"--{key}", str(value)]
            else:
                words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value)}"]
        return shlex.join(words)


def _numbered(inputs: Sequence[Any]) -> dict[str, Any]:
    """The inputs of a transform go by the names x0, x1, ..."""
    return {f"x{place}": value for place, value in enumerate(inputs)}


def _same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


@functools.cache
def _signature(op: str) -> inspect.Signature:
    """The operator's signature without its caller, and with one name for each argument."""
    signature = inspect.signature(find_operator(op))
    return signature.replace(parameters=[it for it in signature.parameters.values() if it.name not in SYNONYMS][1:])
