"""Formulas, kernels and recipe entries as text."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .._errors import InvalidArgument
from .._plan import Formula, Kernel

_OPTIONS_SHOWN = 60


def formula_text(formula: Formula) -> str:
    slots = ", ".join(f"{slot.name}: {slot.dtype}" for slot in formula.slots if slot.role != "position")
    options = json.dumps(formula.options, separators=(",", ":")) if any(formula.options) else ""
    shown = options if len(options) <= _OPTIONS_SHOWN else options[: _OPTIONS_SHOWN - 3] + "..."
    return f"{formula.family}.{formula.op}({slots}) {shown}".rstrip()


def schedule_text(kernel: Kernel) -> str:
    schedule = kernel.schedule
    traits = {
        "columns": schedule.column,
        "ragged": schedule.ragged,
        "solo": schedule.solo,
        "flat": schedule.flat,
        "lockstep": schedule.lockstep,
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
