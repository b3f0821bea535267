"""Operators that are checked and compiled from descriptors, before there is any data."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import Descriptor, View, can_share, is_array_type, strided_array, tag_of
from .._devices import get_device
from .._errors import InvalidArgument, KernelNotFound, Unimplemented, check_choice
from .._launch import Engine
from .._program import answer
from .._tensors import Array, Foreign, OpenLibrary, Tensor, as_array, view_of_array
from .axes import without_synonyms
from .cases import Case, map_leaves
from .catalogue import find_operator

# oneDNN's DNNL_ARG_ constants.
ARGUMENT_IDS = {1: "src", 17: "dst", 33: "weights", 129: "diff_src", 145: "diff_dst", 161: "diff_weights"}
_ONEDNN_NAMES = {"x": "src", "y": "dst", "dy": "diff_dst", "dx": "diff_src", "dw": "diff_weights"}
_FORWARD = ("forward_training", "forward_inference")
_ATTRIBUTES = ("src_scale", "dst_scale", "zero_points", "post_ops")


def _described(value: Any) -> Any:
    """An array stands for its descriptor, and the zero descriptor for no argument."""
    if is_array_type(type(value)):
        return Descriptor._of(view_of_array(as_array("an argument", value)))
    return None if isinstance(value, Descriptor) and not value else value


def _descriptors(tree: Any) -> list[Descriptor]:
    found: list[Descriptor] = []
    map_leaves(lambda it: found.append(it) if isinstance(it, Descriptor) else None, tree)
    return found


def _resolved(descriptor: Any, model: View | None) -> Any:
    """A descriptor's view; `any` takes the axis order and the blocks of the model."""
    if not isinstance(descriptor, Descriptor):
        return descriptor
    if descriptor._undecided and model and len(model.shape) == len(descriptor.shape):
        return model.like(descriptor.dtype, descriptor.shape)
    return descriptor._view


def _case(op: str, arguments: dict[str, Any]) -> Case:
    """The call that the descriptors describe, with every `any` decided."""
    out = arguments.pop("out", None)
    inputs = _descriptors(list(arguments.values()))
    if inputs and inputs[0]._undecided:
        raise InvalidArgument('the first input needs a layout; only the others may be "any"')
    first = inputs[0]._view if inputs else None
    if isinstance(out, Descriptor) and "dtype" in inspect.signature(find_operator(op)).parameters:
        arguments.setdefault("dtype", out.dtype)
    views = {name: map_leaves(lambda it: _resolved(it, first), value) for name, value in arguments.items()}
    if out is None:
        return Case(op, views)
    outs = out if type(out) in (list, tuple) else [out]
    if not all(it is None or isinstance(it, Descriptor) for it in outs):
        raise InvalidArgument(f"out must be a descriptor or a tuple of them, not {out!r}")
    defaults = Case(op, views).planned()[0].outputs if any(it and it._undecided for it in outs) else ()
    resolved = tuple(_resolved(it, default) for it, default in zip(outs, itertools.chain(defaults, [None] * len(outs))))
    views["out"] = resolved if outs is out else resolved[0]
    if "post_ops" in views:
        # As in oneDNN, an operand with one extent above 1 is row-major, and the others follow the output.
        def operand(it: Any) -> Any:
            is_vector = isinstance(it, Descriptor) and sum(extent != 1 for extent in it.shape) == 1
            return _resolved(it, None if is_vector else resolved[0] or first)

        views["post_ops"] = map_leaves(operand, arguments["post_ops"])
    return Case(op, views)


def _check_prelu(inputs: Sequence[Descriptor], result: View, out: Any, attributes: dict[str, Any]) -> None:
    """What oneDNN's PReLU lacks, and only the prepared one refuses."""
    for name, value in attributes.items():
        if value is not None and not (isinstance(value, list | tuple | dict) and not value):
            raise Unimplemented(f"PReLU has no attributes, such as {name}")
    given = out[0] if type(out) in (list, tuple) else out
    like = [it for it in inputs if it]
    if given and not given._undecided and like and like[-1]._view.placement() != result.placement():
        raise Unimplemented(f"a prepared PReLU writes the layout that it reads: {given} differs from {like[-1]}")


class Prepared:
    """An operator for arrays of fixed shapes, types and layouts. Make one with `prepare`.

    `kind` is the operator's name without `_backward`. `direction` is forward_training, forward_inference or
    backward. `workspace_bytes` is the memory that a call takes on `device` beside its inputs and outputs.
    """

    def __init__(self, engine: Engine, name: str, positional: Sequence[Any], keywords: dict[str, Any]) -> None:
        function = find_operator(name)
        op = function.__name__
        self.kind: str = op.removesuffix("_backward")
        directions = _FORWARD if self.kind == op else ("backward",)
        self.direction = check_choice(f"direction for {op}", keywords.pop("direction", directions[0]), directions)
        attributes = {key: keywords.pop(key) for key in _ATTRIBUTES if key in keywords and self.kind == "prelu"}
        try:
            _, *bound = (
                inspect.signature(function).bind(engine, *positional, **without_synonyms(keywords)).arguments.items()
            )
        except TypeError as error:
            raise InvalidArgument(f"{op}: {error}") from None
        arguments = {key: map_leaves(_described, value) for key, value in bound}
        asked = arguments.pop("device", None)
        self._engine, self._case = engine, _case(op, dict(arguments))
        plan = self._case.planned()[0]
        self._outputs = plan.outputs
        self._inputs: list[tuple[str, View]] = []
        self._reading = Case(op, {key: it for key, it in self._case.arguments.items() if key != "out"})
        self._reading.with_arrays(lambda key, view: self._inputs.append((key, view)))
        if self.kind == "prelu":
            read = [self.descriptor("src"), self.descriptor("diff_dst")]
            _check_prelu(read, plan.outputs[0], arguments.get("out"), attributes)
        device = get_device(engine._device if asked is None else asked)
        self.device = device.name
        try:
            self.workspace_bytes = sum(engine.commands(plan, device).arenas)
            engine.ready(plan, device, device)
        except KernelNotFound as miss:
            call: Any = self._case.bound(
                engine, self._case.with_arrays(lambda key, view: Tensor(view, None, "nowhere"))
            )
            engine._missed(miss, op, call.args[1:], call.keywords)
            raise

    def descriptor(self, argument: str | int) -> Descriptor:
        """An argument's resolved descriptor, or the zero descriptor if this direction has no such argument.

        Name it as the operator does, or as oneDNN does, or by oneDNN's id. Outputs are also out, or out0, out1, ...
        """
        views = dict(reversed(self._inputs))
        results = ("dx", "dw") if self.direction == "backward" else ("y",)
        views |= dict(zip(results, self._outputs)) | dict(zip(["out"], self._outputs))
        views |= {f"out{place}": view for place, view in enumerate(self._outputs)}
        views |= {f"in{place}": view for place, (_, view) in enumerate(self._inputs)}
        views |= {theirs: views[ours] for ours, theirs in _ONEDNN_NAMES.items() if ours in views}
        if type(argument) is int:
            name = ARGUMENT_IDS.get(argument, "")
        else:
            name = check_choice("argument", argument, dict.fromkeys([*views, *_ONEDNN_NAMES, *ARGUMENT_IDS.values()]))
        return Descriptor._of(views[name]) if name in views else Descriptor()

    def __call__(self, *arrays: Any, out: Any = None) -> Any:
        """Run on one array for each input descriptor, in their order."""
        if len(arrays) != len(self._inputs):
            names = ", ".join(name for name, _ in self._inputs)
            raise InvalidArgument(f"this {self._case.op} takes {len(self._inputs)} arrays ({names}), not {len(arrays)}")
        inputs = [_matching(name, view, array) for (name, view), array in zip(self._inputs, arrays)]
        remaining = iter(inputs)
        arguments = self._reading.with_arrays(lambda name, view: next(remaining))
        model = next((array for array in inputs if isinstance(array, Tensor)), None)
        if out is not None or "out" in self._case.arguments:
            arguments["out"] = self._outs(out, model)
        result = self._case.bound(self._engine, arguments | {"device": self.device})()
        if "out" not in arguments or not isinstance(model, Foreign):
            return result
        # Outputs that were made here may be our own tensors.
        if len(self._outputs) == 1:
            return answer(result, out, model)
        answers = (answer(it, given, model) for it, given in zip(result, out or itertools.repeat(None)))
        return getattr(result, "_make", tuple)(answers)

    def _outs(self, out: Any, model: Tensor | None) -> Any:
        several = len(self._outputs) > 1
        given = [None] * len(self._outputs) if out is None else out if several else [out]
        if not isinstance(given, list | tuple) or len(given) != len(self._outputs):
            raise InvalidArgument(f"out must be a tuple of {len(self._outputs)} arrays")
        outs, library = [], model._library if isinstance(model, Foreign) and model.device == self.device else None
        for view, array in zip(self._outputs, given):
            if array is not None:
                _matching("out", view, array)
            elif isinstance(library, OpenLibrary) and can_share(view) and not view.offset:
                array = library.allocator(view, self.device)()
            elif model is not None or view.blocks:
                array = Tensor(view, get_device(self.device).allocate(view.nbytes), self.device)
            else:
                array = strided_array(view, np.empty(view.nbytes, np.uint8))
            outs.append(array)
        return tuple(outs) if several else outs[0]

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}={Descriptor._of(view)}" for name, view in self._inputs)
        return f"<prepared {self._case.op}({inputs}) on {self.device}>"


def _matching(name: str, wanted: View, value: Any) -> Array:
    """Python numbers and lists of them take a float descriptor's type."""
    array = as_array(name, value)
    if type(value) in (int, float, list, tuple) and wanted.dtype.kind not in "biu":
        array = np.asarray(array).astype(wanted.dtype)
    view = view_of_array(array)
    if view[:2] != wanted[:2] or (view.size and view.placement() != wanted.placement()):
        tag = tag_of(wanted)  # Strides with gaps have none, and asarray cannot make them.
        hint = f"; asarray(..., layout={tag!r}) converts it" if tag and view[:2] == wanted[:2] else ""
        raise InvalidArgument(f"{name} is {Descriptor._of(view)}, but was prepared as {Descriptor._of(wanted)}{hint}")
    return array
