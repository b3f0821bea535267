"""Formulas, kernels and recipe entries as text."""

import collections
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import InvalidArgument
from .._problems import Formula, graph_operation
from .._schedule import Kernel

_OPTIONS_SHOWN = 60
_SOURCE_SHOWN = 160
_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "power": "**", "less": "<", "greater": ">"}


def _source(steps: Sequence[tuple], results: Sequence[int]) -> str:
    """A traced formula as an expression of its operands and its run-time numbers k0, k1, ..."""
    uses = collections.Counter([*results, *(it for step in steps for it in step[2:] if isinstance(it, int))])
    texts: list[str] = []
    lines: list[str] = []
    for number, (op, dtype, *args) in enumerate(steps):
        operands = [texts[it] for it in args if isinstance(it, int)]
        if isinstance(args[0], str):
            text = args[0] + "".join(f"[{it}]" for it in operands)
        else:
            name = dtype if op == "astype" else graph_operation(op)
            text = f"({f' {_SYMBOLS[name]} '.join(operands)})" if name in _SYMBOLS else f"{name}({', '.join(operands)})"
        if operands and (uses[number] > 1 or len(text) > _SOURCE_SHOWN):
            lines.append(f"t{len(lines)} = {text}")
            text = f"t{len(lines) - 1}"
        texts.append(text)
    return "; ".join([*lines, ", ".join(texts[it] for it in results)])


def formula_text(formula: Formula) -> str:
    slots = ", ".join(f"{slot.name}: {slot.dtype}" for slot in formula.slots if slot.role != "position")
    if hasattr(formula.options, "steps"):
        options, limit = _source(formula.options.steps, formula.options.results), _SOURCE_SHOWN
        options = f"{formula.options.reduction}({options})" if formula.op == "reduce" else options
    else:
        options = json.dumps(formula.options, separators=(",", ":")) if any(formula.options) else ""
        limit = _OPTIONS_SHOWN
    shown = options if len(options) <= limit else options[: limit - 3] + "..."
    return f"{formula.family}.{formula.op}({slots}) {shown}".rstrip()


def schedule_text(kernel: Kernel) -> str:
    schedule = kernel.schedule
    if tiling := kernel.tiling:
        tile, widths = "x".join(map(str, tiling.tile[:3])), "/".join(str(it.width) for it in tiling.vectors)
        notes = ["direct"] * (not tiling.tile.stages) + ["split"] * kernel.chunked + ["64-bit"] * kernel.wide
        return ", ".join([f"tiles of {tile} by {tiling.fragment}", f"vectors of {widths}", *notes])
    traits = {
        f"heads of {kernel.head_size}": kernel.head_size > 0,
        kernel.fragment: bool(kernel.fragment),
        "columns": schedule.column,
        "ragged": schedule.ragged,
        "solo": schedule.solo,
        "flat": schedule.flat,
        "lockstep": schedule.lockstep,
        "crosswise": schedule.crosswise,
        "windows": schedule.windows,
        "merges": schedule.merges,
        "folded": schedule.folded,
        "bounded": schedule.bounded,
        "interleaved": schedule.interleaved,
        f"clusters of {schedule.cluster}": schedule.cluster > 1,
        f"{schedule.loads} loads": schedule.loads > 0,
        f"crossing {kernel.crossing and kernel.crossing.width} at once": kernel.crossing is not None,
        f"tuples of {kernel.tuples and kernel.tuples.size}": kernel.tuples is not None,
        "any strides": all(access.lanes == "strided" for access in kernel.accesses),
        "blocked": any(access.blocks for access in kernel.accesses),
        "64-bit": kernel.wide,
    }
    sizes = f"{schedule.mode} {schedule.threads}x{schedule.unroll}x{schedule.width}"
    return ", ".join([sizes, f"{kernel.kept_rank}+{kernel.swept_rank} loops", *(it for it in traits if traits[it])])


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else toml_value(key)


def toml_value(value: Any) -> str:
    """One line of TOML. The runtime has no library that writes it."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {toml_value(it)}" for key, it in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    if isinstance(value, float):
        return repr(float(value))
    if not isinstance(value, str | int):
        raise InvalidArgument(f"a recipe cannot hold {value!r}")
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def entry_text(entry: Mapping[str, Any]) -> str:
    return "[[kernel]]\n" + "".join(f"{_key(key)} = {toml_value(value)}\n" for key, value in entry.items())
