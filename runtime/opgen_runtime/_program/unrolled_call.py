"""A bound call with a few launches, as one straight Python function.

Between torch's calls the interpreter's caches are cold, so each frame and loop of the general path costs about a
microsecond. A model that waits for its host makes hundreds of such calls a step.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from .._arrays import DTYPES, dense
from .._devices import Device, Launcher
from .._extents import round_up
from .._tensors import OpenLibrary
from .commands import Commands, Wanted
from .record import STATUS

_SOURCE = """\
def call({tensors}):
    {addresses}
    if ({either}) & {mask}:
        return general({tensors})
    try:
        turn.pop()
    except IndexError:
        return general({tensors})
    try:
        if {obstacle}:
            return general({tensors})
        {body}
        return [{results}]
    finally:
        {afterwards}
        turn.append(None)
"""


def unrolled_call(
    commands: Commands,
    modules: Mapping[Wanted, Any],
    launcher: Launcher,
    library: OpenLibrary,
    device: Device,
    scalars: Sequence[Any],
    general: Callable[..., list],
    updates: Sequence[tuple[int, int]] = (),
) -> Callable[..., list]:
    """A function of the input tensors. It leaves whatever is unusual to `general`, and so does a second thread.

    `updates` pairs outputs with the inputs whose memory they take.
    """
    listed, tables = commands.listed(launcher, modules, scalars)
    if not (launches := launcher.unrolled(listed)):
        return general
    names: dict[str, Any] = launches.names | {"address": library.address, "general": general, "turn": [None]}
    names |= {"constant": launcher.constant, "tables": tables}
    inputs, given = range(commands.inputs), dict(updates)

    def allocated(memory: int, view: Any) -> str:
        names[f"allocate{memory}"] = library.allocator(view, device.name)
        return f"m{memory} = address(t{memory} := allocate{memory}())"

    def output(number: int, memory: int) -> str:
        if number in given:
            return f"t{memory} = t{given[number]}; m{memory} = m{given[number]}"
        return allocated(memory, commands.outputs[number])

    def other(name: Hashable, memory: int) -> str:
        if name == STATUS:
            return f"m{memory} = {launches.status()}"
        if isinstance(name, int):
            return allocated(memory, dense((round_up(commands.arenas[name], device.alignment),), DTYPES["u8"]))
        return f"m{memory} = constant(tables)"

    outputs = range(len(inputs), len(inputs) + len(commands.outputs))
    body = [*(output(*it) for it in enumerate(outputs)), *(other(*it) for it in commands.others.items())]
    source = _SOURCE.format(
        tensors=", ".join(f"t{it}" for it in inputs),
        addresses="; ".join(f"m{it} = address(t{it})" for it in inputs),
        either=" | ".join(["0", *(f"m{it}" for it in inputs)]),
        mask=device.alignment - 1,
        obstacle=launches.obstacle,
        body="\n        ".join([*body, *launches.lines]),
        results=", ".join(f"t{it}" for it in outputs),
        afterwards=launches.afterwards,
    )
    exec(compile(source, "<opgen call>", "exec"), names)
    return names.pop("call")
