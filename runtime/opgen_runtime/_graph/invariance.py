"""Whether a maximum only keeps `exp` in range. Its gradient is then exactly zero, and would cost two more sweeps."""

from collections.abc import Sequence
from typing import NamedTuple

from .._arrays import Shape, is_float
from .nodes import REDUCERS, Node


class _Effect(NamedTuple):
    """If the maximum grew by d, a value would grow by `slope * d`, or if it `scales`, by the factor `exp(slope * d)`.

    `axes` are those, counted from the end, along which the maximum varies.
    """

    scales: bool
    slope: int
    axes: Shape


class _Unknown(Exception):
    pass


def _long_axes(shape: Shape) -> Shape:
    return tuple(axis - len(shape) for axis, extent in enumerate(shape) if extent != 1)


def _combined(first: _Effect | None, second: _Effect | None, scales: bool, sign: int) -> _Effect:
    given = [it for it in (first, second) if it]
    if any((it.scales, it.axes) != (scales, given[0].axes) for it in given):
        raise _Unknown
    return given[0]._replace(slope=(first.slope if first else 0) + sign * (second.slope if second else 0))


def _effect(it: Node, effects: Sequence[_Effect | None]) -> _Effect:
    first, x = effects[0], it.args[0]
    if it.op in ("add", "subtract"):
        is_common_factor = first and first.scales and first == effects[1]
        return first if first and is_common_factor else _combined(first, effects[1], False, 1 if it.op == "add" else -1)
    if it.op in ("multiply", "divide"):
        return _combined(first, effects[1], True, 1 if it.op == "multiply" else -1)
    if first is None or any(effects[1:]):
        raise _Unknown
    if it.op in ("positive", "broadcast") or (it.op == "astype" and is_float(it.dtype)):
        return first
    if it.op == "negative":
        return first if first.scales else first._replace(slope=-first.slope)
    if it.op == ("log" if first.scales else "exp"):
        return first._replace(scales=not first.scales)
    if it.op == "reshape":
        old, new = _long_axes(x.shape), _long_axes(it.shape)
        if [x.shape[axis] for axis in old] == [it.shape[axis] for axis in new]:
            return first._replace(axes=tuple(new[old.index(axis)] for axis in first.axes))
    keeps = ("gather", "mean", "max", "min", "sum" if first.scales else "logsumexp")
    if it.op in keeps and not (it.op == "mean" and it.detail[1]):
        axes = it.detail[0] if it.op in REDUCERS else [it.detail]
        if all(axis - len(x.shape) not in first.axes for axis in axes):
            return first
    raise _Unknown


def cancels(maximum: Node, order: Sequence[Node], results: Sequence[Node]) -> bool:
    """`order` has every node after its arguments."""
    effects = {maximum: _Effect(False, 1, _long_axes(maximum.shape))}
    for it in order:
        if it is not maximum and any(arg in effects for arg in it.args):
            try:
                effect = _effect(it, [effects.get(arg) for arg in it.args])
            except _Unknown:
                return False
            effects |= {it: effect} if effect.slope else {}
    return effects.keys().isdisjoint(results)
