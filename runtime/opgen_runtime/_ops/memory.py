"""Making tensors, and converting between layouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import DTYPES, View, bits_dtype, check_dtype, host_bytes, make_view, view_of
from .._devices import get_device
from .._errors import InvalidArgument
from .._graph import Expected
from .._launch import Caller, Engine
from .._problems import Operand, Plan, problem
from .._tensors import Foreign, Tensor, as_array, as_output, to_device
from .arguments import optional_text, output_view
from .definition import Definition, alike, operator
from .samples import any_bits


def _plan(layout: str | None, inputs: tuple[View, ...], outs: tuple[View | None, ...]) -> Plan:
    (x,), (out,) = inputs, outs
    check_dtype("x", x.dtype, DTYPES)
    y, bits = output_view(out, x.like(), layout), bits_dtype(x.dtype)
    source = Operand("source", "input", x._replace(dtype=bits), 0)
    target = Operand("target", "output", y._replace(dtype=bits), 1)
    return Plan((y,), (problem("memory.copy", x.shape, [source, target], light=True),))


@operator(
    Definition(
        arrays=alike("x"),
        reference=lambda x, **others: [Expected(x)],
        data=lambda name, view, arguments, random: any_bits(view, random),
        examples=[{"shape": "2x19x3x5", "layout": "nhwc", "dtype": "bf16", "out_layout": "nChw16c"}],
    )
)
def reorder(caller: Caller, x: Any, layout: str | None = None, *, out: Any = None, device: str | None = None) -> Any:
    """Copy `x` into another layout, or into `out`, on the device."""
    inputs = (as_array("x", x),)
    return caller.call(_plan, optional_text("layout", layout), inputs, (as_output(out),), device)[0]


def asarray(engine: Engine, x: Any, device: str | None = None, layout: str | None = None) -> Tensor:
    """A tensor with the values of `x`. Without `layout` it keeps the strides, and on the CPU the memory."""
    array = as_array("x", x)
    if isinstance(array, Foreign):
        array = array.settled()
    home = get_device(device if device is not None else array.device if isinstance(array, Tensor) else engine._device)
    wanted = None if layout in (None, "any") else make_view(array.shape, array.dtype, layout)
    if isinstance(array, np.ndarray) and not array.flags.writeable and not home.is_gpu:
        array = Tensor(view_of(array), host_bytes(array).copy(), home.name)  # Any tensor may serve as out=.
    tensor = to_device(array, home)
    if wanted is None or wanted.placement() == tensor._view.placement():
        return tensor
    return reorder(engine, tensor, layout)


def empty(
    engine: Engine,
    shape: Sequence[int],
    dtype: Any = "f32",
    device: str | None = None,
    layout: str | None = None,
    *,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """A tensor of unset values, to pass as `out=`. `strides` count elements."""
    view, home = (make_view(shape, dtype, layout, strides), get_device(engine._device if device is None else device))
    if view.dtype.hasobject or view.dtype.kind in "USmM":
        raise InvalidArgument(f"a tensor holds numbers, not {view.dtype}")
    return Tensor(view, home.allocate(view.nbytes), home.name)
