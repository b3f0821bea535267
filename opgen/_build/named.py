"""A recipe's entries that have a `name`, and so become programs. Their `?` are the programs' extents."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

from opgen_runtime._arrays import View, shape_text
from opgen_runtime._bundle import Entry
from opgen_runtime._errors import InvalidArgument, OpgenError, suggestion
from opgen_runtime._extents import Point
from opgen_runtime._graph import Counting, Written
from opgen_runtime._ops import Case, map_leaves, stand_in
from opgen_runtime._program import Axis, typical_extents

from .._export import Dim, Exported
from .._jit import operators
from . import patterns
from .exporting import export

_EXTENT = r"[0-9]{1,19}|(?:([1-9][0-9]{0,8})\s*\*\s*)?\?([A-Za-z_][A-Za-z0-9_]{0,63}?)??"
# A name ends at the first x that another extent follows.
_PART = re.compile(rf"\s*({_EXTENT})\s*(?:[xX,]\s*(?=[0-9?])|$)")
_EXAMPLE_EXTENT = 4096

Pattern = tuple[int | Axis, ...]


def _pattern(text: str) -> Pattern:
    """A `?` without a name has the name ""."""
    parts: list[int | Axis] = []
    at = 0
    while at < len(text):
        if not (match := _PART.match(text, at)) or len(parts) == patterns.MAX_RANK:
            raise InvalidArgument(
                f"the shape {text!r} must be up to {patterns.MAX_RANK} whole numbers, ? or ?name joined by x, "
                "as in ?rows x 1000"
            )
        parts.append(Axis(match[3] or "", int(match[2] or 1)) if "?" in match[1] else int(match[1]))
        at = match.end()
    return tuple(parts)


def _is_open(text: str) -> bool:
    if text.strip() == patterns.ANY:
        raise InvalidArgument("a program has one rank and one broadcast, so write its shapes with ? in place of *")
    return "?" in text


class _Shapes:
    """`names` has the entry's extents. One without a name of its own is axis0, axis1, ..., after the first input's."""

    def __init__(self, entry: Entry) -> None:
        first = entry.get("shape", "")
        self._entry, self.names = entry, dict[str, None]()
        own = _pattern(first) if isinstance(first, str) and _is_open(first) else ()
        self._first = [
            it._replace(extent=f"axis{n}") if isinstance(it, Axis) and not it.extent else it for n, it in enumerate(own)
        ]
        self.at({})

    def at(self, point: Point) -> Entry:
        """The entry with fixed shapes. A `?` without a name in another array is lined up as in any entry."""

        def text_of(pattern: Any) -> str:
            self.names |= dict.fromkeys(it.extent for it in pattern if isinstance(it, Axis) and it.extent)
            return "x".join(
                str(it if isinstance(it, int) else it.factor * point.get(it.extent, 1) if it.extent else "?")
                for it in pattern
            )

        def fixed(text: str) -> str:
            if any(isinstance(it, Axis) and it.factor > 1 and not it.extent for it in _pattern(text)):
                raise InvalidArgument(f"in {text!r}, a multiple needs a name, as in 2*?pairs")
            return text_of(_pattern(text))

        entry = self._entry | ({"shape": text_of(self._first)} if self._first else {})
        (found,) = patterns.fixed_entries(patterns.map_shapes(entry, fixed, _is_open))
        return found


def _dim(name: str, limits: Any) -> Dim:
    if isinstance(limits, list | tuple) and len(limits) == 2:
        limits = dict(zip(("min", "max"), limits))
    if not isinstance(limits, Mapping) or not limits.keys() <= {"min", "max"}:
        raise InvalidArgument(f"the extent {name} needs [least, most], or a table with min or max, not {limits!r}")
    return Dim(name, **limits)


def _dims(names: Mapping[str, None], table: Any) -> dict[str, Dim]:
    if not isinstance(table, Mapping):
        raise InvalidArgument(f"extents is a table such as {{ rows = [1, 100000] }}, not {table!r}")
    for name in table.keys() - names.keys():
        advice = suggestion(name, names) if names else "write ?name in one"
        raise InvalidArgument(f"extents has {name!r}, which is in none of the entry's shapes; {advice}")
    return {name: _dim(name, table.get(name, {})) for name in names}


def _specs(shapes: _Shapes, dims: Mapping[str, Dim], example: Point) -> list[dict[int, Dim]]:
    """For each array, the axes that grow with an extent. So those that the operator fills in by default follow too."""
    case = Case.from_entry(shapes.at(example))
    specs: list[dict[int, Dim]] = [{} for _ in case.views]
    for name, dim in dims.items():
        grown = Case.from_entry(shapes.at({**example, name: example[name] + 1}))
        counted = ([it for it in each.arguments.get("inputs", ()) if type(it) is Counting] for each in (case, grown))
        if next(counted) != next(counted):
            raise InvalidArgument("a counting input of a program has a fixed shape; use fuse with arange instead")
        for spec, before, after in zip(specs, case.views, grown.views):
            spec |= {axis: dim * (b - a) for axis, (a, b) in enumerate(zip(before.shape, after.shape)) if a != b}
    return specs


def export_entry(entry: Entry, variants: Mapping[str, int]) -> Exported:
    """`entry` has no lists that multiply, and no name."""
    if entry.get("axis") == patterns.ANY:
        raise InvalidArgument("a program has one axis, so write it in place of *")
    if "out" in entry:
        raise InvalidArgument("out belongs to a call of the program; out_dtype and out_layout describe its result")
    shapes = _Shapes({key: it for key, it in entry.items() if key != "extents"})
    dims = _dims(shapes.names, entry.get("extents", {}))
    ranges = {
        name: (it.min, max(it.min, min(_EXAMPLE_EXTENT, _EXAMPLE_EXTENT if it.max is None else it.max)))
        for name, it in dims.items()
    }
    example = typical_extents(ranges, lambda point: Case.from_entry(shapes.at(point)).first.size)
    case, specs = Case.from_entry(shapes.at(example)), iter(_specs(shapes, dims, example))
    given: dict[int, dict[int, Dim]] = {}

    def array(name: str, view: View) -> Any:
        given[id(tensor := stand_in(view))] = next(specs)
        return tensor

    call: Any = case.bound(operators, case.with_arrays(array))
    function, *arguments = call.args[1:] if case.op == "fuse" else (getattr(operators, case.op), *call.args[1:])
    if isinstance(function, Written):
        names = (inspect.Parameter(f"x{n}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in range(len(arguments)))
        function.__signature__ = inspect.Signature([*names])  # type: ignore[attr-defined]
    dynamic = [map_leaves(lambda it: given.get(id(it)), it) for it in (*arguments, *call.keywords.values())]
    try:
        return export(function, arguments, call.keywords, dynamic_shapes=dynamic, variants=variants)
    except Exception as error:
        if isinstance(error, OpgenError | MemoryError | RecursionError):
            raise
        where = f"at the shape {shape_text(case.first.shape)}"
        raise InvalidArgument(f"{where} the function raised {type(error).__name__}: {error}") from None
