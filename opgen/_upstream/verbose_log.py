"""The softmax and PReLU problems in the lines that oneDNN prints under ONEDNN_VERBOSE."""

import re
from typing import NamedTuple

from opgen_runtime._arrays import DTYPES
from opgen_runtime._errors import InvalidArgument, Unimplemented

from .batch import Combination, parse_problem
from .options import DRIVER_OPTIONS, defaults
from .words import quoted

# A program's own output may stand right before it.
MARK = re.compile(r"(?:onednn|onednn_graph|dnnl|mkldnn)_verbose,")
# The version, the time, the component and the engine are each missing from some logs.
_START = r"(?:v[0-9]+,)?+(?:[0-9.]+,)?+(?:(?:primitive|graph|ukernel|common),)?+"
_REMARK = re.compile(_START + r"(?:(?:info|error|warn|debuginfo)\b|(?:\w+:)?(?:check|dispatch|debug)\b|compile\b)")
_EVENT = re.compile(_START + r"(?:exec|create|create_nested)(?::\w+)?,(?:(?:cpu|gpu|any)[^,]*,)?+(\w+),[^,]*,?(.*)")
# What is left of one of our lines when other output has cut off its start.
_REMNANT = re.compile(r"(?:softmax|softmax_v2|prelu),[^,\s]*,(?:forward|backward)\w*,")
_SHAPE = re.compile(r"[0-9][0-9x:]*|mb[0-9]\w*")
_TENSOR = re.compile(rf"([a-z_]+?)[:_]({'|'.join(DTYPES)}):\w*:blocked:(\w+):(?:([0-9x]*):)?f.*")
_DRIVERS = {"softmax": "softmax", "softmax_v2": "softmax", "logsoftmax": "softmax", "prelu": "prelu"}
_WITHOUT_EFFECT = ("attr-scratchpad", "attr-fpmath", "attr-deterministic", "attr-acc-mode", "attr-acc")


class Event(NamedTuple):
    """An execution or a creation. `fields` run from the propagation kind to the shape."""

    primitive: str
    fields: tuple[str, ...]

    @property
    def is_ours(self) -> bool:
        return self.primitive in _DRIVERS


def _event(text: str) -> Event:
    if not (match := _EVENT.match(text)):
        raise InvalidArgument(f"cannot read the oneDNN line {quoted(text)}; mend it or delete it")
    event = Event(match[1], tuple(fields := match[2].split(",")))
    if not event.is_ours:
        return event
    if len(fields) > 4 and _SHAPE.fullmatch(fields[3]):  # Old logs have no field for attributes.
        fields.insert(2, "")
    if len(fields) < 6:  # Without the time that follows it, the shape may be cut short.
        raise InvalidArgument(f"the line of a {event.primitive} primitive ends before its shape and time")
    return event._replace(fields=tuple(fields[:5]))


def events_of(line: str) -> list[Event]:
    """Threads may put several on one line. Headers and diagnostics are none."""
    before, *texts = MARK.split(line.strip())
    if _REMNANT.search(before):
        raise InvalidArgument("this is the end of a oneDNN line whose start is missing; join the two or delete it")
    return [_event(text) for text in texts if not _REMARK.match(text)]


def _tensors(text: str) -> dict[str, tuple[str, str]]:
    """The type and the layout of each: its strides where it is not dense, else its tag."""
    tensors = {}
    for word in text.split():
        if match := _TENSOR.fullmatch(word):
            name, dtype, tag, strides = match.groups()
            if strides and not tag.isalpha():
                raise Unimplemented(f"the tensor {quoted(word)} has both blocks and gaps")
            tensors[name] = dtype, strides or tag
        elif "undef" not in word:
            raise InvalidArgument(
                f"the tensor {quoted(word)} must have the form name:type:flags:blocked:tag:strides:f0"
            )
    return tensors


def _attributes(text: str) -> dict[str, str]:
    """Numbers that the log leaves out are run-time values to a kernel, so any will do."""
    options = {}
    for word in text.split():
        name, _, value = word.partition(":")
        if name == "attr-scales":
            options[name] = "+".join(":".join(part.split(":")[:2]) for part in value.split("+"))
        elif name == "attr-post-ops":
            options[name] = value
        elif name == "attr-dropout":
            options[name] = f"0.5:0:{value.partition(':')[0] or 'any'}"
        elif name not in _WITHOUT_EFFECT:
            raise Unimplemented(f"the attribute {quoted(name)} is not offered")
    return options


def problem_of(event: Event) -> Combination:
    driver, (kind, tensor_text, attributes, auxiliary, shape) = _DRIVERS[event.primitive], event.fields
    if driver == "softmax" and "axis:" not in auxiliary:
        raise InvalidArgument("the line does not give the softmax's axis, as the oldest logs do not; write a recipe")
    tensors, table, backward = _tensors(tensor_text), DRIVER_OPTIONS[driver], kind.startswith("backward")

    def tensor(*names: str) -> tuple[str, str]:
        """The first name is today's."""
        for name in filter(tensors.__contains__, names):
            return tensors[name]
        raise InvalidArgument(f"the line has no tensor {names[0]}")

    options = defaults(table) | _attributes(attributes)
    if backward:
        options |= {"dir": "BWD_D", "diff-dst-tag": tensor("diff_dst", "diff")[1]}
    if driver == "prelu":
        data, weights = tensor("data", "src"), tensor("wei")
        options |= {"sdt": f"{data[0]}:{weights[0]}", "stag": f"{data[1]}:{weights[1]}"}
    else:
        source = tensor("diff_src", "src", "diff") if backward else tensor("src", "data")
        (options["sdt"], options["stag"]), (options["ddt"], options["dtag"]) = source, tensor("dst", "data")
        said = {"alg": event.primitive.removesuffix("_v2"), **dict(it.partition(":")[::2] for it in auxiliary.split())}
        options |= {name: table[name].read(said[name]) for name in ("alg", "axis")}
        options["diff-src-tag"] = source[1]
    return Combination(driver, parse_problem(driver, shape)[0], options)
