"""benchdnn's options, with their defaults and their spellings."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opgen_runtime._devices import canonical_name
from opgen_runtime._errors import InvalidArgument, check_choice, suggestion

from . import values
from .perf_template import check_template
from .words import quoted

MODES = ("C", "P", "F", "B", "R", "I", "L")
_ALGORITHMS = {
    "SOFTMAX": "SOFTMAX",
    "SOFTMAX_ACCURATE": "SOFTMAX",
    "LOGSOFTMAX": "LOGSOFTMAX",
    "SOFTMAX_LOG": "LOGSOFTMAX",
    "SOFTMAX_INF_AS_ZERO": "SOFTMAX_INF_AS_ZERO",
    "SOFTMAX_ACCURATE_INF_AS_ZERO": "SOFTMAX_INF_AS_ZERO",
}


class Option(NamedTuple):
    """`read` checks one value and gives it in the spelling of result lines."""

    default: str
    read: Callable[[str], str]


def _one_of(what: str, *names: str) -> Callable[[str], str]:
    """Ignores case."""
    spellings = {name.lower(): name for name in names}
    return lambda text: spellings[check_choice(what, text.lower(), spellings)]


def _as_written(parse: Callable[[str], object]) -> Callable[[str], str]:
    def read(text: str) -> str:
        parse(text)
        return text

    return read


def _boolean(text: str) -> str:
    return str(values.boolean(text)).lower()


def _whole(text: str) -> str:
    return str(values.whole(text))


def _type_pair(text: str) -> str:
    return ":".join(map(values.type_name, values.fields(text, "DATA[:WEIGHTS]", 1, text)))


def _tag_pair(text: str) -> str:
    return ":".join(map(values.tag, values.fields(text, "SRC:WEIGHTS", 2)))


def _engine(text: str) -> str:
    if not re.fullmatch(r"cpu(:0)?|gpu(:[0-9]{1,4})?", text):
        raise InvalidArgument(f"{quoted(text)} must be cpu, gpu or gpu:N")
    return text


_algorithm = _one_of("algorithm", *_ALGORITHMS)

ATTRIBUTES = {
    "attr-scales": Option("", _as_written(values.scales)),
    "attr-post-ops": Option("", _as_written(values.post_ops)),
    "attr-scratchpad": Option("library", _one_of("scratchpad mode", "library", "user")),
    "attr-acc-mode": Option("strict", _one_of("accumulation mode", "strict", "relaxed", "any", "f32", "f16", "s32")),
    "attr-dropout": Option("", _as_written(values.dropout)),
}
# Lists multiply in this order, the first outermost.
DRIVER_OPTIONS = {
    "softmax": {
        "dir": Option("FWD_D", _one_of("direction", "FWD_D", "FWD_I", "BWD_D")),
        "sdt": Option("f32", values.type_name),
        "ddt": Option("f32", values.type_name),
        "stag": Option("abx", values.tag),
        "dtag": Option("any", values.tag),
        "alg": Option("SOFTMAX", lambda text: _ALGORITHMS[_algorithm(text)]),
        "axis": Option("1", lambda text: str(values.whole(text, -(2**31), 2**31))),
        "mb": Option("0", _whole),
        **ATTRIBUTES,
        "inplace": Option("false", _boolean),
    },
    "prelu": {
        "dir": Option("FWD_D", _one_of("direction", "FWD_D", "FWD_I", "BWD_DW")),
        "sdt": Option("f32:f32", _type_pair),
        "stag": Option("abx:any", _tag_pair),
        **ATTRIBUTES,
    },
}
# These take one value, and `--reset` restores them.
FILTERS = {"match": Option("", _as_written(values.basic_regex)), "skip-impl": Option("", str)}
GLOBAL_OPTIONS = {
    "mode": Option("C", _one_of("mode", *MODES)),
    "engine": Option("cpu", _engine),
    "device": Option("", _as_written(canonical_name)),
    "verbose": Option("0", _whole),
    "start": Option("0", _whole),
    "canonical": Option("false", _boolean),
    "max-ms-per-prb": Option("3000", _as_written(values.real)),
    "fix-times-per-prb": Option("0", _whole),
    "perf-template": Option("def", check_template),
    "allow-enum-tags-only": Option("true", _boolean),
}


def defaults(table: Mapping[str, Option]) -> dict[str, Any]:
    return {name: option.default for name, option in table.items()}


def spelled(table: Mapping[str, Option], settings: Mapping[str, str], canonical: bool = False) -> list[str]:
    """The options that differ from their defaults, or all that have a value."""
    return [
        f"--{name}={settings[name]}"
        for name, option in table.items()
        if settings[name] != option.default or (canonical and settings[name])
    ]


def unknown_option(name: str, driver: str | None) -> InvalidArgument:
    if driver is None and any(name in table for table in DRIVER_OPTIONS.values()):
        return InvalidArgument(f"--softmax or --prelu must come before --{name}")
    known = [*DRIVER_OPTIONS.get(driver or "", ()), *FILTERS, *GLOBAL_OPTIONS, *DRIVER_OPTIONS, "reset", "batch"]
    return InvalidArgument(
        f"unknown option {quoted('--' + name)}; {suggestion('--' + name, ('--' + it for it in known))}"
    )
