"""The call that a benchdnn problem stands for."""

from typing import Any

import numpy as np

from opgen_runtime._arrays import Shape, View, make_view, shape_text
from opgen_runtime._errors import InvalidArgument, Unimplemented
from opgen_runtime._ops import Case, SameAs

from . import values
from .batch import Combination


def is_backward(problem: Combination) -> bool:
    return problem.options["dir"].startswith("BWD")


def skip_reason(problem: Combination) -> str | None:
    """Why upstream passes over the problem on any device."""
    options = problem.options
    differ = options.get("ddt") != options["sdt"] or options.get("dtag") not in ("any", options["stag"])
    if options.get("inplace") == "true" and differ:
        return "Invalid case"
    if any(op.name in values.FOREIGN_POST_OPS for op in values.post_ops(options["attr-post-ops"])):
        return "Case not supported"
    return None


def _view(shape: Shape, dtype: str, layout: str, model: View | None = None) -> View:
    """The layout is a tag, `any` to follow the model, or strides, which only logs give."""
    if layout[0].isdecimal():
        return make_view(shape, dtype, strides=values.dims(layout))
    if layout != "any":
        return make_view(shape, dtype, layout)
    if model is None:
        raise InvalidArgument("the source needs a layout, not any")
    return model.like(make_view(shape, dtype).dtype, shape)


def _operand(operand: values.Operand, dst: View) -> View:
    shape = tuple(extent if operand.mask >> axis & 1 else 1 for axis, extent in enumerate(dst.shape))
    plain = operand.tag == "any" and sum(extent != 1 for extent in shape) == 1
    return _view(shape, operand.dtype, "abx" if plain else operand.tag, dst)


def _refuse_attributes(problem: Combination, what: str) -> None:
    for name in ("attr-scales", "attr-post-ops", "attr-dropout"):
        if problem.options[name]:
            raise Unimplemented(f"{what} takes no --{name}")


def _forward_attributes(problem: Combination, dst: View, out: Any) -> dict[str, Any]:
    options, arguments = problem.options, {"out": out}
    for scale in values.scales(options["attr-scales"]):
        if scale.mask or scale.argument not in ("src", "dst"):
            raise Unimplemented("softmax takes one common scale for src and one for dst")
        arguments[f"{scale.argument}_scale"] = scale.value
    if ops := values.post_ops(options["attr-post-ops"]):
        arguments["post_ops"] = [(op.name, *op.constants, *(_operand(it, dst) for it in op.operands)) for op in ops]
    if drop := values.dropout(options["attr-dropout"]):
        probability = float(np.float32(drop.probability))
        arguments |= {"dropout": probability, "dropout_key": drop.key, "dropout_offset": drop.offset}
        if drop.tag != "undef":
            arguments |= {"dropout_mask": True, "out": (out, _view(dst.shape, "u8", drop.tag, dst))}
    return arguments


def _softmax(problem: Combination) -> Case:
    options, (shape,) = problem.options, problem.shapes
    op, in_place = "log_softmax" if options["alg"] == "LOGSOFTMAX" else "softmax", options["inplace"] == "true"
    common = {"axis": int(options["axis"]), "accumulation": options["attr-acc-mode"]}
    if not 0 <= int(options["axis"]) < len(shape):
        raise InvalidArgument(f"axis {options['axis']} is out of range for the shape {shape_text(shape)}")
    if is_backward(problem):
        y = _view(shape, options["ddt"], options["stag" if options["dtag"] == "any" else "dtag"])
        dy = _view(shape, options["ddt"], options.get("diff-dst-tag", "any"), y)
        dx = _view(shape, options["sdt"], options.get("diff-src-tag", "any"), dy)
        _refuse_attributes(problem, "softmax backward")
        out = SameAs("dy") if in_place else dx
        return Case(f"{op}_backward", {"y": y, "dy": dy, **common, "dtype": options["sdt"], "out": out})
    x = _view(shape, options["sdt"], options["stag"])
    y = _view(shape, options["ddt"], options["dtag"], x)
    common |= {"inf_as_zero": True} if options["alg"] == "SOFTMAX_INF_AS_ZERO" else {}
    attributes = _forward_attributes(problem, y, SameAs("x") if in_place else y)
    return Case(op, {"x": x, **common, "dtype": options["ddt"], **attributes})


def _prelu(problem: Combination) -> Case:
    options, (shape, weights_shape) = problem.options, problem.shapes
    (data_type, weights_type), (layout, weights_layout) = options["sdt"].split(":"), options["stag"].split(":")
    if len(weights_shape) != len(shape):
        raise InvalidArgument(f"the weights {shape_text(weights_shape)} have more axes than {shape_text(shape)}")
    x = _view(shape, data_type, layout)
    arguments = {"x": x, "weights": _view(weights_shape, weights_type, weights_layout, x)}
    _refuse_attributes(problem, "PReLU")
    if not is_backward(problem):
        return Case("prelu", arguments)
    return Case("prelu_backward", arguments | {"dy": _view(shape, data_type, options.get("diff-dst-tag", "any"), x)})


def case_of(problem: Combination) -> Case:
    """Raises what only oneDNN's descriptors rule out; the operator's own rules apply when it is planned."""
    return _softmax(problem) if problem.driver == "softmax" else _prelu(problem)
