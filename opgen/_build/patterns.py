"""Entries with `?` and `*`, and the entries of fixed shape that they stand for."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from opgen_runtime._arrays import Shape, shape_text
from opgen_runtime._bundle import Entry
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._ops import parse_shape

ANY = "*"
MAX_RANK = 12

# An extent, or None for one given at run time.
Pattern = tuple[int | None, ...]

_SHAPE = re.compile(r"\s*(\?|[0-9]{1,19})(\s*[xX,]\s*(\?|[0-9]{1,19}))*\s*")
_NO_SHAPES = ("strides", "byte_strides", "function", "axis", "stride", "padding", "dilation")


def parse_pattern(shape: Any) -> Pattern:
    if not isinstance(shape, str) or "?" not in shape:
        return parse_shape(shape)
    if not _SHAPE.fullmatch(shape):
        raise InvalidArgument(f"the shape {shape!r} must be whole numbers or ? joined by x, as in ?x1000")
    parts = re.split("[xX,]", shape)
    if len(parts) > MAX_RANK:
        raise InvalidArgument(f"a shape with ? has at most {MAX_RANK} axes, not {len(parts)}")
    return tuple(None if "?" in part else int(part) for part in parts)


def _is_shape(text: str) -> bool:
    return text == ANY or bool(_SHAPE.fullmatch(text))


def map_shapes(value: Any, change: Callable[[str], str], is_shape: Callable[[str], bool] = _is_shape) -> Any:
    if isinstance(value, Mapping):
        return {key: it if key in _NO_SHAPES else map_shapes(it, change, is_shape) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [map_shapes(it, change, is_shape) for it in value]
    return change(value) if isinstance(value, str) and is_shape(value) else value


def other_shapes(entry: Entry) -> list[str]:
    """The shapes of the arrays beside the first."""
    found: list[str] = []

    def note(text: str) -> str:
        found.append(text)
        return text

    map_shapes({key: it for key, it in entry.items() if key not in ("shape", "axis")}, note)
    return found


def is_open(entry: Entry) -> bool:
    """Whether the entry leaves extents to run time."""
    shape = entry.get("shape")
    return isinstance(shape, str) and (shape.strip() == ANY or "?" in shape)


def instance(entry: Entry, shape: Shape, axis: int = 0, varying: Sequence[int] = ()) -> Entry:
    """The entry for a first input of this shape. `axis` stands in for `*`; a `*` array runs along `varying`."""

    def fix(text: str) -> str:
        if text == ANY:
            return shape_text(tuple(extent if n in varying else 1 for n, extent in enumerate(shape)))
        pattern = parse_pattern(text)
        if None in pattern and len(pattern) > len(shape):
            raise InvalidArgument(f"the shape {text} has more axes than the first input")
        # As in NumPy, shapes line up at the end, but one-dimensional weights run along axis 1.
        along_channels = len(pattern) == 1 < len(shape) and text in other_shapes({"it": entry.get("weights")})
        start = 1 if along_channels else len(shape) - len(pattern)
        return shape_text(tuple(shape[start + n] if it is None else it for n, it in enumerate(pattern)))

    fixed = entry | {"shape": shape_text(shape)} | ({"axis": axis} if entry.get("axis") == ANY else {})
    return map_shapes(fixed, fix)


def fixed_entries(entry: Entry) -> list[Entry]:
    """An entry of fixed shape, once for each axis or broadcast that a `*` stands for."""
    loose = entry.get("axis") == ANY or any(it == ANY or "?" in it for it in other_shapes(entry))
    if not loose or "shape" not in entry:
        return [entry]
    shape = parse_shape(entry["shape"])
    if len(shape) > MAX_RANK:
        raise InvalidArgument(f"an entry with * has at most {MAX_RANK} axes, not {len(shape)}")
    axes = range(len(shape) or 1) if entry.get("axis") == ANY else [0]
    masks = broadcasts(len(shape)) if ANY in other_shapes(entry) else [()]
    return [instance(entry, shape, axis, mask) for axis in axes for mask in masks]


def broadcasts(rank: int) -> list[Shape]:
    """Every set of axes that an operand may run along."""
    return [tuple(axis for axis in range(rank) if bits >> axis & 1) for bits in range(2**rank)]


def shrinking(entry: Entry) -> Iterator[Entry]:
    """Ever smaller entries, whose extents keep their remainders by 64 and so their alignment."""
    while (largest := max(parse_shape(entry.get("shape", ())), default=0)) > 4:
        half = largest // 2 if largest < 128 else largest // 128 * 64 + largest % 64

        def shrink(text: str, largest: int = largest, half: int = half) -> str:
            return shape_text(tuple(half if it == largest else it for it in parse_shape(text)))

        entry = map_shapes(entry, shrink)
        yield entry
