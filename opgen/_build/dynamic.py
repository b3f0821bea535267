"""What an entry needs beside its own kernels, to serve every other extent at the same ranks."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from opgen_runtime._arrays import DTYPES, Shape, View, dtype_name, shape_text, tag_of
from opgen_runtime._bundle import Entry
from opgen_runtime._errors import InvalidArgument, Unimplemented
from opgen_runtime._ops import Case, find_operator, parse_shape
from opgen_runtime._problems import K, Problem, traits_of

from . import ladder, patterns

_PLACEMENT = ("strides", "byte_strides", "offset")
# Extents to trace a fused function with. They divide well, and are unlike each other and what is usually fixed.
_TRIED = ((120, 168, 264, 312, 408), (168, 264, 312, 408, 120), (384,), (768,), (6,), (10,))
NEEDS_A_PROGRAM = (
    "attention, convolution and windows serve other extents only as a program; give the entry a name, and write its "
    "open extents as in 1x12x?nx64"
)


def _formulas(entry: Entry) -> list:
    return [it.formula for it in Case.from_entry(entry).planned()[0].problems]


def opened(entry: Entry) -> Entry:
    """An entry of a built-in operator with `?` for its extents."""
    case = Case.from_entry(entry)
    shape, defaults = case.first.shape, case.definition.arrays(case.first, case.arguments)
    # An extent of 1 that another input spreads over stays.
    spread = [it.shape for it in case.arguments.get("inputs", ()) if hasattr(it, "shape")]
    fixed = {at for other in spread for at in range(-min(len(shape), len(other)), 0) if shape[at] < other[at]}

    def pattern(own: Shape, start: int) -> str:
        places = range(start, start + len(own))
        free = [-len(shape) <= at < 0 and at not in fixed and shape[at] == it for at, it in zip(places, own)]
        return "x".join("?" if is_free else str(it) for is_free, it in zip(free, own)) or "()"

    def loosened(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [loosened(key, it) for it in value]
        if not isinstance(value, Mapping):
            return value
        table = {name: it for name, it in value.items() if name not in (*_PLACEMENT, "shape")}
        own = parse_shape(value["shape"]) if "shape" in value else None
        if own is None or own == getattr(defaults.get(key), "shape", None):
            return table
        return table | {"shape": pattern(own, 1 - len(shape) if key == "weights" and len(own) == 1 else -len(own))}

    written = case.entry()
    loose = {key: loosened(key, it) for key, it in written.items() if key not in _PLACEMENT}
    loose["shape"] = pattern(shape, -len(shape))
    if "inputs" in loose or "out" not in loose:
        return loose
    # An output's extents need not be the first input's, so its types are given by keywords where that is possible.
    types, wanted = [dtype_name(it.dtype) for it in case.planned()[0].outputs], _formulas(entry)
    plain = {key: it for key, it in loose.items() if key != "out"}
    for keywords in ({}, {"out_dtype": types[0]}, {"index_dtype": types[-1]}):
        with contextlib.suppress(InvalidArgument, Unimplemented):
            if _formulas(patterns.instance(plain | keywords, shape)) == wanted:
                return plain | keywords
    return loose


def is_fused(entry: Entry) -> bool:
    """Whether its plan is a Graph's, as those of some built-in operators are too."""
    if (op := find_operator(entry["op"]).__name__) in ("attention", "conv"):
        raise Unimplemented(NEEDS_A_PROGRAM)
    if op == "fuse":
        if str(entry.get("shape")).strip() == patterns.ANY:
            raise InvalidArgument("a fused function has fixed ranks, so write ? for each extent, as in ?x?")
        return True
    with contextlib.suppress(InvalidArgument, Unimplemented):
        fixed = ladder.typical(entry) if patterns.is_open(entry) else entry
        return bool(Case.from_entry(fixed).planned()[0].results)
    return False


def instances(entry: Entry) -> list[Entry]:
    """Two calls, or else one, of an entry with `?` or `*`."""
    pattern, found, errors = patterns.parse_pattern(entry["shape"].replace(patterns.ANY, "?x?")), [], []
    for extents in _TRIED:
        remaining = itertools.cycle(extents)
        fixed = patterns.instance(entry, tuple(next(remaining) if it is None else it for it in pattern))
        try:
            _formulas(fixed)
            found.append(fixed)
        except (InvalidArgument, Unimplemented) as error:
            errors.append(f"at the shape {fixed['shape']}, {error}")
    if not found:
        raise InvalidArgument(f"{errors[0]}. If the function needs certain extents, give those and add dynamic = true")
    return found[:2]


def built_in_entries(problem: Problem) -> Iterator[tuple[Entry, bool]]:
    """For a problem of a fused plan that a built-in operator has too: its entries, and whether their speed matters."""
    formula = problem.formula
    first, *_, last = [slot.dtype for slot in formula.slots] * 2
    anywhere = {"shape": patterns.ANY, "axis": patterns.ANY}
    if traits_of(formula).kind == "scan":
        yield {"op": "cumsum", **anywhere, "dtype": first, "out_dtype": last}, True
    elif traits_of(formula).kind == "top_k":
        k = problem.views[K].offset
        yield from (({"op": "top_k", **anywhere, "dtype": formula.options.dtype, "k": it}, it == k) for it in (k, 1))
    elif formula.op == "copy" and any(view.blocks for view in problem.views):
        plain = View(problem.shape, DTYPES["u8"], (0,) * len(problem.shape)).like()
        tags = [tag_of(it if it.blocks else plain) for it in problem.views]
        shape = shape_text(("?",) * len(problem.shape))  # type: ignore[arg-type]
        yield {"op": "reorder", "shape": shape, "dtype": first, "layout": tags[0], "out_layout": tags[1]}, False
    elif formula.op == "copy":
        yield {"op": "reorder", "shape": patterns.ANY, "dtype": first}, False
