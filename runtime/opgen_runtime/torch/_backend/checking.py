"""Comparing a region's results with eager's, on the real inputs of each call.

Eager's own roundings may be what differs. So the region is then run again in f64, and last on the NumPy evaluator,
which knows the elements that hang on a rounding.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._errors import OpgenError
from .regions import Region
from .schedule import Cut
from .steps import AtenCall
from .values import name_of, origin

aten = torch.ops.aten

# Of an element's size plus the mean size of all.
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# These have steps, as comparisons do, so their operands are rounded.
_STEPPED = re.compile(r"floor.*|ceil|trunc|round|remainder|fmod|a?max|a?min|topk|.*max_pool.d(_with_indices)?")
_MOST_PLACES = 8


def place_of(node: Node) -> str:
    """Its module and the innermost line of the model's own source, as far as torch knows them."""
    modules = [*(node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}).values()]
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [it for it in frames if not re.search(r"[/\\]torch[/\\]", it[0])] or frames
    place = ":".join(own[-1]) if own else "an unknown line"
    if not modules:
        return place
    path, kind = modules[-1]
    path = re.sub(r"(?:\._modules)?\['([^']*)'\]", r".\1", re.sub(r"^[LG]\['[^']*'\]", "", path)).lstrip(".")
    return f"{place} in the module {f'{path} ' * bool(path)}({getattr(kind, '__name__', kind)})"


def _run(step: AtenCall, values: Sequence[Any]) -> Any:
    """Where torch leaves a choice, as opgen makes it."""
    if step.target in (aten.view.default, aten._unsafe_view.default):
        return step._replace(target=torch.reshape).run(values)
    return step._replace(target=_top_k).run(values) if step.target is aten.topk.default else step.run(values)


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    return [it.narrow(dim, 0, k) for it in x.sort(dim=dim, descending=largest, stable=True)]


def _wide(value: Any, like: Any = None) -> Any:
    """In f64, after it is rounded to the type of `like`."""
    if isinstance(value, list | tuple):
        return [_wide(it) for it in value]
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return value
    return (value if like is None else value.to(like.dtype)).double()


class _Rounded(Sequence):
    """Wide values, each rounded as eager's is."""

    def __init__(self, wide: Sequence[Any], eager: Sequence[Any]) -> None:
        self._wide, self._eager = wide, eager

    def __getitem__(self, place: Any) -> Any:
        return _wide(self._wide[place], self._eager[place])

    def __len__(self) -> int:
        return len(self._wide)


def _in_f64(region: Region, eager: Sequence[Any]) -> list:
    """The inputs and each step's result, rounded only where a kernel rounds them too."""
    steps, stored = region.outline.steps, {it.place for it in region.outline.outputs}
    values = [*map(_wide, eager[: -len(steps)])]
    for step in steps:
        name, own = name_of(step.target), eager[len(values)]
        has_steps = _STEPPED.fullmatch(name) or "rounding_mode" in step.kwargs or not step.dtypes[0].is_floating_point
        if getattr(step.kwargs.get("dtype"), "is_floating_point", False):
            step = step._replace(kwargs=step.kwargs | {"dtype": torch.float64})
        result = _run(step, _Rounded(values, eager) if has_steps else values)
        is_rounded = len(values) in stored or (name in ("_to_copy", "copy", "convert_element_type") and step.is_written)
        values.append(_wide(result, own if is_rounded else None))
    return values


def _differs(found: Tensor, wanted: Tensor, room: Any = 0) -> Tensor:
    if not found.is_floating_point():
        return found != wanted
    ours, theirs, tolerance = found.double(), wanted.double(), _TOLERANCES[found.dtype]
    sizes = theirs.abs().nan_to_num(0, 0)
    limits = tolerance * (sizes + sizes.mean() + torch.finfo(found.dtype).tiny) + room
    return ~(((ours - theirs).abs() <= limits) | (found == wanted.to(found.dtype)) | (ours.isnan() & theirs.isnan()))


class Checked:
    """One use of a region. Equal layers share the region, but each has its own place in the source."""

    def __init__(self, region: Region, cut: Cut, kind: str) -> None:
        self._region, self._cut, self._kind = region, cut, kind

    def __call__(self, launch: Callable[..., list], *arguments: Any) -> list:
        outline = self._region.outline
        # The kernels may overwrite an input, and eager's views would show that.
        spent = {*outline.dead, *(place for _, place in outline.updates)}
        eager = [it.clone() if place in spent else it for place, it in enumerate(arguments)]
        for step in outline.steps:
            eager.append(_run(step, eager))
        results = launch(*(it for it in arguments if isinstance(it, Tensor)))
        found = {it.place: result for it, result in zip(outline.outputs, results)}
        if any(_differs(result, eager[place]).any() for place, result in found.items()):
            self._judge(found, eager, len(arguments))
        return results

    def _judge(self, found: dict[int, Tensor], eager: list, inputs: int) -> None:
        wide = _in_f64(self._region, eager)

        def wrong(value: Tensor, place: int, room: Any = 0) -> Tensor:
            return _differs(value, eager[place], room) & _differs(value, wide[place], room)

        if not (suspects := [place for place, result in found.items() if wrong(result, place).any()]):
            return

        def faults(places: Sequence[int], values: dict[int, Tensor]) -> Iterator[tuple[int, Tensor, Tensor]]:
            """Where `values` has none, the evaluator's own value is judged."""
            for place in places:
                own, room, unsure = self._region.evaluated(eager[:inputs], place)
                value = values.get(place, own.to(eager[place].dtype))
                if (mask := wrong(value, place, 2 * room) & ~unsure).any():
                    yield place, value, mask

        if first := next(faults(suspects, found), None):
            earlier = [it for it in range(inputs, first[0]) if isinstance(eager[it], Tensor)]
            place, value, mask = next(faults(earlier, {}), first)
            raise OpgenError(self._message(self._cut.nodes[place - inputs], value, eager[place], mask))

    def _message(self, node: Node, found: Tensor, wanted: Tensor, wrong: Tensor) -> str:
        at = tuple(wrong.nonzero()[0].tolist())
        others = [*dict.fromkeys(place_of(it) for it in self._cut.nodes if place_of(it) != place_of(node))]
        listed = "".join(f"\n  {it}" for it in others[:_MOST_PLACES]) + "\n  ..." * (len(others) > _MOST_PLACES)
        return (
            f"{origin(node)} at {place_of(node)} differs from eager in {int(wrong.sum()):,} of {wrong.numel():,} "
            f"elements: at {list(at)} it is {found[at].item()}, and eager has {wanted[at].item()}. It is in "
            f"{self._region.title} of the {self._kind} graph" + (f", which also covers{listed}" if others else ".")
        )
