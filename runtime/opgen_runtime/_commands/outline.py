"""What `inspect` shows of a program, and the extents at which it and `bench` take one. No planner is needed."""

import contextlib
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._archive import BundleFile, Programs, StoredProgram, usable_targets
from .._arrays import dtype_name, size_text
from .._devices import Target, get_device, parse_target
from .._errors import DeviceError, InvalidArgument, suggestion
from .._extents import Expression, Number, evaluator
from .._program import (
    Alternative,
    Commands,
    Nesting,
    Program,
    Refusal,
    Step,
    Transfer,
    Variant,
    best_among,
    extents_text,
    input_text,
    input_view,
    kernel_numbers,
    range_text,
    typical_extents,
)
from .arguments import check_reports, write_json

_SYMBOLS = {"add": "+", "multiply": "*", "floor_divide": "//", "less_equal": "<=", "equal": "=="}
_DEPTH_SHOWN = 4


def result_names(nesting: Nesting, path: str = "") -> list[tuple[str, int]]:
    """Each with its output's number: `y`, `y0`, or a key or a field, with dots between the levels."""
    kind, detail, members = nesting
    if kind == "array":
        return [(path or "y", detail)]
    keys = {"dict": detail, "namedtuple": (detail or ())[1:]}.get(kind) or [
        f"{'y' * (not path)}{n}" for n in range(len(members))
    ]
    return [found for key, it in zip(keys, members) for found in result_names(it, f"{path}{path and '.'}{key}")]


def _number_text(it: Number, depth: int = 0) -> str:
    if not isinstance(it, Expression) or it.op == "extent":
        return str(it.operands[0] if isinstance(it, Expression) else it)
    if depth == _DEPTH_SHOWN:
        return "..."
    operands = [_number_text(each, depth + 1) for each in it.operands]
    if it.op not in _SYMBOLS:
        return f"{it.op}({', '.join(operands)})"
    text = f" {_SYMBOLS[it.op]} ".join(operands).replace("+ -", "- ")
    return f"({text})" if depth else text


def extents_for(stored: StoredProgram, program: Program, settings: Sequence[str] | None) -> dict[str, int]:
    """Those that NAME=VALUE gives, and typical ones for the rest."""
    ranges = dict(stored.signature.extents)
    for setting in settings or ():
        name, _, text = map(str.strip, setting.partition("="))
        if name not in ranges:
            advice = suggestion(name, ranges) if ranges else "its shapes are fixed"
            raise InvalidArgument(f"{stored.name} has no extent {name!r}; {advice}")
        low, high = limits = stored.signature.extents[name]
        if not text.isdecimal() or len(text) > 18 or not low <= int(text) <= (math.inf if high is None else high):
            raise InvalidArgument(f"--extent takes NAME=VALUE, with {range_text(name, limits)}, not {setting!r}")
        ranges[name] = int(text), int(text)

    def size(point: dict[str, int]) -> float:
        variant = best_among(program.variants, value := evaluator(point))
        steps = [value(it.elements) for it in getattr(variant, "steps", ()) if isinstance(it, Step)]
        return max([0, *steps, *(input_view(it, point).size for it in stored.signature.inputs)])

    return typical_extents(ranges, size)


def planned_at(stored: StoredProgram, target: Target, extents: Mapping[str, int]) -> tuple[Variant, Commands]:
    """The variant that a call takes, and its commands. It needs no device."""
    views = tuple(input_view(it, extents) for it in stored.signature.inputs)
    outs = (None,) * len({number for _, number in result_names(stored.signature.results)})
    commands = stored.plan_for(None, (), views, outs, types.SimpleNamespace(targets=[target], threads=1))  # type: ignore[arg-type]
    return best_among(stored.program_on(target).variants, evaluator(extents)), commands  # type: ignore[return-value]


def weight_bytes(stored: StoredProgram, variant: Variant) -> int:
    return sum(stored.state.weights.sizes.get(name, 0) for name in variant.weights)


def _shown_target(file: BundleFile, asked: str | None) -> Target:
    """By default the one that this machine's CPU runs, or else the first."""
    if asked is None:
        with contextlib.suppress(DeviceError):
            return usable_targets(file, get_device("cpu").targets)[0]
    for it in file.targets:
        if asked in (None, it.kind) or (":" in asked and it == parse_target(asked)):  # type: ignore[arg-type, operator]
            return it
    raise InvalidArgument(f"{file.path} has no target {asked}; it has {', '.join(map(str, file.targets))}")


def _signature(stored: StoredProgram, variant: Variant) -> dict[str, Any]:
    def result_text(number: int) -> str:
        view = variant.outputs[number]
        return f"{dtype_name(view.dtype)}[{', '.join(map(_number_text, view.shape))}]"

    signature = stored.signature
    return {
        "name": stored.name,
        "inputs": {it.name: input_text(it) for it in signature.inputs},
        "fixed": {name: it[1] for name, it in signature.parameters if it[0] == "fixed" and it[1]},
        "results": {name: result_text(number) for name, number in result_names(signature.results)},
        "ranges": signature.extents,
    }


def signature_line(it: Mapping[str, Any]) -> str:
    inputs, results = ([f"{name}: {text}" for name, text in it[key].items()] for key in ("inputs", "results"))
    arguments = ", ".join(inputs + [f"{name}={text}" for name, text in it["fixed"].items()])
    ranges = "".join(f"; {range_text(*each)}" for each in it["ranges"].items())
    return f"{it['name']}({arguments}) -> {', '.join(results)}{ranges}"


def signatures(file: BundleFile) -> list[dict[str, Any]]:
    """Of all its programs."""
    found = []
    for stored in Programs(file, "cpu").values() if file.targets else ():
        variants = stored.program_on(file.targets[0]).variants
        found += [_signature(stored, it) for it in variants if isinstance(it, Variant)][:1]
    return found


def _outline(stored: StoredProgram, target: Target, settings: Sequence[str] | None) -> dict[str, Any]:
    program = stored.program_on(target)
    extents, kernels = extents_for(stored, program, settings), kernel_numbers(program)
    (variant, commands), value = planned_at(stored, target, extents), evaluator(extents)

    def step(it: Step | Transfer) -> dict[str, Any]:
        if isinstance(it, Transfer):
            return {"name": "copy", "bytes": value(it.nbytes)}
        chosen: Any = best_among(it.alternatives, value)
        return {
            "name": it.name,
            "origin": it.origin,
            "arrays": [names[number] for number in it.bindings],
            "elements": value(it.elements),
            "workgroups": [*map(value, chosen.counts[:-1])],
            "kernel": kernels[chosen.module][0],
            "alternatives": [kernels[each.module][0] for each in it.alternatives if isinstance(each, Alternative)],
        }

    def described(it: Variant | Refusal) -> dict[str, Any]:
        what = {"refusal": it.message} if isinstance(it, Refusal) else {"steps": len(it.steps)}
        return {"guard": "always" if it.guard == 1 else f"where {_number_text(it.guard)}", **what}

    results = {number: name for name, number in reversed(result_names(stored.signature.results))}
    names = [it.name for it in stored.signature.inputs] + [
        it if it in stored.signature.state else f"weight{n}" for n, it in enumerate(variant.weights)
    ]
    names += [*map(results.get, sorted(results)), *(f"buffer{n}" for n in range(len(variant.buffers))), "status"]  # type: ignore[list-item]
    return _signature(stored, variant) | {
        "target": str(target),
        "variants": [*map(described, program.variants)],
        "kernels": [
            {"step": it.name, "schedule": own.description, "bytes": stored.file.module_sizes(str(module))[0]}
            for module, (_, it, own) in kernels.items()
        ],
        "cases": [it.extents for it in stored.cases.cases],
        "extents": extents,
        "variant": next(number for number, it in enumerate(program.variants) if it is variant),
        "steps": [*map(step, variant.steps)],
        "memory": {
            "inputs": sum(input_view(it, extents).nbytes for it in stored.signature.inputs),
            "results": sum(it.nbytes for it in commands.outputs),
            "weights": weight_bytes(stored, variant),
            **(
                {"state": sum(stored.state.arrays[it].nbytes for it in state)}
                if (state := stored.signature.state)
                else {}
            ),
            "arena": sum(commands.arenas),
        },
    }


def _lines(it: Mapping[str, Any]) -> Iterator[str]:
    yield signature_line(it)
    yield f"stored cases: {len(it['cases'])}"
    yield f"variants for {it['target']}:"
    for number, each in enumerate(it["variants"]):
        what = (
            f"refuses: {each['refusal']}" if "refusal" in each else f"{each['steps']} step{'s' * (each['steps'] != 1)}"
        )
        yield f"  variant{number:<3} {each['guard']}: {what}"
    yield "kernels:"
    for number, each in enumerate(it["kernels"]):
        yield f"  kernel{number:<4} {size_text(each['bytes']):>9}  {each['step']}; {each['schedule']}"
    yield f"steps of variant{it['variant']} at {extents_text(it['extents'])}:"
    for number, each in enumerate(it["steps"]):
        if "bytes" in each:
            yield f"  {number:<4} copy of {size_text(each['bytes'])}"
            continue
        work = f"{each['elements']:,} elements in {' and '.join(map('{:,}'.format, each['workgroups']))} workgroup"
        work += "s" * (each["workgroups"] != [1])
        others = f" of {len(each['alternatives'])} alternatives" * (len(each["alternatives"]) > 1)
        yield f"  {number:<4} {each['name']}({', '.join(each['arrays'])}): {work}, by kernel{each['kernel']}{others}"
        yield from [f"       in {each['origin']}"] * bool(each["origin"])
    yield "memory: " + ", ".join(f"{name} {size_text(nbytes)}" for name, nbytes in it["memory"].items())


def inspect_program(
    path: str | Path,
    name: str,
    target: str | None = None,
    extents: Sequence[str] | None = None,
    json_file: Path | None = None,
) -> int:
    check_reports(path, [json_file])
    file = BundleFile(path)
    outline = _outline(Programs(file, "cpu")[name], _shown_target(file, target), extents)
    print("\n".join(_lines(outline)))
    write_json(json_file, outline)
    return 0
