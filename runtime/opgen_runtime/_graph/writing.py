"""A Graph as the text that `Written` reads."""

import collections
from collections.abc import Sequence
from typing import Any

from .._arrays import dtype_name, is_float
from .._faults import FAULTS
from .._revisions import in_force
from .nodes import PRODUCTS, REDUCERS, Node, constant_value, postorder
from .operations import COMMUTATIVE
from .promotion import is_fixed
from .recorder import input_node
from .shapes import as_slices, viewed
from .tracing import Results

# Deeper expressions get names, since Python's parser gives up at 200 brackets.
_MAX_NESTING = 12


def _number(value: Any, it: Node) -> str:
    return f"{dtype_name(it.dtype)}({float(value) if is_float(it.dtype) else value.item()!r})"


def _slice_text(part: slice, extent: int) -> str:
    if range(extent)[part] == range(extent):
        return ":"
    return f"{part.start}:{'' if part.stop is None else part.stop}" + f":{part.step}" * (part.step != 1)


def _call(it: Node, operands: Sequence[str]) -> str:
    x, kind = operands[0], dtype_name(it.dtype)
    if it.op in PRODUCTS:
        return f"sum_of_products({x}, {operands[1]}, {it.detail[0]}{', scaled=True' * (it.op == 'scaled_dot')})"
    if it.op in REDUCERS:
        axes, correction = it.detail
        axis = axes[0] if len(axes) == 1 else None if it.op.startswith("arg") else axes
        narrow = f", dtype={kind}" * (it.op in ("sum", "prod") and it.dtype.kind in "iu" and it.dtype.itemsize < 8)
        return f"{it.op}({x}, {axis}{narrow}, keepdims=True{f', ddof={correction}' * bool(correction)})"
    match it.op:
        case "astype":
            return f"{kind}({x})"
        case "positive" if it.dtype != it.args[0].dtype:
            return f"unrounded({x}, {kind})"
        case "top_k" | "top_k_indices":
            return f"top_k({x}, {it.shape[it.detail[0]]}, {it.detail[0]}, {it.detail[1]})[{int(it.op != 'top_k')}]"
        case "attention":
            q, k, v, scale, mask, *_ = *operands, "None"
            return f"attention({q}, {k}, {v}, {mask}, {it.detail}, {scale})"
        case "view":
            return f"view({x}, {kind})"
        case "broadcast" | "reshape":
            return f"{'broadcast_to' if it.op == 'broadcast' else it.op}({x}, {it.shape})"
        case "transpose":
            return f"transpose({x}, {it.detail})"
        case "slice":
            return f"{x}[{', '.join(map(_slice_text, as_slices(it.detail), it.args[0].shape))}]"
        case "window":
            return f"sliding_window_view({x}, {it.shape[-1]}, {it.detail})"
        case "concatenate":
            return f"concatenate([{', '.join(operands)}], {it.detail})"
        case "gather" if viewed(it.args[1]).op not in FAULTS and in_force("kernels check their data"):
            return f"gather({x}, {operands[1]}, {it.detail})"
        case "gather":
            return f"take_along_axis({x}, {operands[1]}, {it.detail})"
        case "scatter" | "scatter_add":
            return f"{it.op}({', '.join(operands)}, {it.detail})"
        case "is_index" | "clip_index":
            return f"{it.op}({x}, {it.detail})"
        case "cumsum":
            return f"cumsum({x}, {it.detail}, {kind})"
        case "maximum" | "minimum" if it.detail == "clip":
            return f"clip({x}, {operands[1]}, None)" if it.op == "maximum" else f"clip({x}, None, {operands[1]})"
    return f"{it.op}({', '.join(operands)})"


def _must_stay_traced(leaf: Node, value: Any, users: Sequence[Node | None]) -> bool:
    """Whether a bare number in this scalar's place would be folded, fixed, moved or duplicated."""
    user = users[0]
    if len(users) > 1 or user is None:
        return len(users) > 1
    alone = all(arg.op in ("scalar", "constant") for arg in user.args)
    return alone or (user.op in COMMUTATIVE if user.args[0] is leaf else is_fixed(user.op, value))


def _is_fixed_anyway(leaf: Node, user: Node | None) -> bool:
    is_second = user is not None and user.args[1:] == (leaf,) and user.args[0] is not leaf
    return is_second and is_fixed(user.op, constant_value(leaf))  # type: ignore[union-attr]


def write(returned: Results, scalars: Sequence[Any], inputs: Sequence[Any]) -> str:
    """Text that traces to the same graph and scalars, on inputs of the same shapes and types."""
    results = returned if isinstance(returned, tuple) else (returned,)
    roots = [part for it in results for part in (it.args if it.op == "record" else [it])]
    order = list(postorder(roots))
    users: dict[Node, list[Node | None]] = collections.defaultdict(list)
    for user, arg in [*((it, arg) for it in order for arg in it.args), *((None, it) for it in roots)]:
        users[arg].append(user)
    lines: list[str] = []
    texts: dict[Node, tuple[str, int]] = {}
    for it in order:
        depth = 0
        if it.op == "input":
            place, field = it.detail
            text = f"x{place}" if field is None else f"x{place}[{inputs[place].dtype.names[field]!r}]"
        elif it.op == "constant":
            text = _number(constant_value(it), it)
            text = text if all(_is_fixed_anyway(it, user) for user in users[it]) else f"fixed({text})"
        elif it.op == "scalar":
            text = _number(scalars[it.detail], it)
            text = f"each({text})" if _must_stay_traced(it, scalars[it.detail], users[it]) else text
        elif it.op == "iota":
            text = f"arange({it.size})"
        else:
            operands, depths = zip(*(texts[arg] for arg in it.args))
            text, depth = _call(it, operands), 1 + max(depths)
        if (len(users[it]) > 1 and it.op not in ("input", "constant")) or depth > _MAX_NESTING:
            lines.append(f"t{len(lines)} = {text}")
            text, depth = f"t{len(lines) - 1}", 0
        texts[it] = text, depth

    def record_text(it: Node) -> str:
        """A dict would lose the gaps of an input that is passed on whole."""
        first = it.args[0]
        if first.op == "input" and it is input_node(first.detail[0], inputs[first.detail[0]].dtype, it.shape):
            return f"x{first.detail[0]}"
        return f"{{{', '.join(f'{name!r}: {texts[part][0]}' for name, part in zip(it.dtype.names or (), it.args))}}}"

    written = [record_text(it) if it.op == "record" else texts[it][0] for it in results]
    return "; ".join([*lines, ", ".join(written) + "," * (isinstance(returned, tuple) and len(written) == 1)])
