"""Copying an array to or from the layout that a program's steps expect."""

from collections.abc import Sequence

from .._arrays import View, tag_of
from .._devices import Place
from .._errors import BundleError, InvalidArgument
from .._extents import evaluator
from .commands import Commands
from .record import Relayout


def lies_as(view: View, wanted: View) -> bool:
    if view == wanted or not view.size:
        return True
    return (
        not view.offset
        and view.blocks == wanted.blocks
        and all(
            stride == step or (extent == 1 and not view.blocks)
            for extent, stride, step in zip(view.shape, view.strides, wanted.strides)
        )
    )


def relayout_extents(rank: int) -> list[str]:
    """Each axis's extent and strides, the offsets, and a bound on every index. All count elements."""
    return [f"{it}{axis}" for it in ("n", "source", "target") for axis in range(rank)] + ["source", "target", "reach"]


def unit_of(*nbytes: int) -> int:
    """The widest element that divides them all."""
    return next(unit for unit in (8, 4, 2, 1) if not any(it % unit for it in nbytes))


def add_copy(
    commands: Commands, relayouts: Sequence[Relayout], name: str, source: View, target: View, places: list[Place]
) -> None:
    """`places` are those of the source and the target. A record goes field by field, since its gaps are not written."""
    if source.blocks or target.blocks:
        tags = " and ".join(str(tag_of(it)) for it in (source, target))
        raise InvalidArgument(f"{name} does not have the layout of the export: they are {tags}; asarray converts it")
    for dtype, shift, *_ in [source.dtype.fields[it] for it in source.dtype.names or ()] or [(source.dtype, 0)]:  # type: ignore[index]
        axes = [it for it in zip(source.shape, source.strides, target.strides) if it[0] > 1]
        axes.sort(key=lambda it: -abs(it[2]))
        offsets = source.offset + shift, target.offset + shift
        widest = unit_of(dtype.itemsize, *offsets, *(stride for _, *strides in axes for stride in strides))
        for it in sorted(relayouts, reverse=True, key=lambda it: it.unit):
            parts = [(dtype.itemsize // it.unit, it.unit, it.unit)] * (dtype.itemsize > it.unit)
            if it.unit <= widest and len(loops := axes + parts) <= it.rank:
                break
        else:
            raise BundleError(f"the program is inconsistent: it cannot copy {name}")
        extents = {"source": offsets[0] // it.unit, "target": offsets[1] // it.unit}
        for axis, (extent, step, other) in enumerate([(1, 0, 0)] * (it.rank - len(loops)) + loops):
            extents |= {f"n{axis}": extent, f"source{axis}": step // it.unit, f"target{axis}": other // it.unit}
        extents["reach"] = max(source.size * dtype.itemsize, source.bounds()[1], target.bounds()[1]) // it.unit
        commands.add_steps([it.step], evaluator(extents), extents, places)
