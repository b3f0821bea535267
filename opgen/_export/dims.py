"""`Dim`, and what `dynamic_shapes` says of each input."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from opgen_runtime._arrays import View, dense
from opgen_runtime._errors import InvalidArgument, suggestion
from opgen_runtime._program import Axis, Input, Nesting, array_numbers

Limits = tuple[int, int | None]


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


class Dim:
    """An extent that stays open, from `min` to `max`. Axes with the same name are equal.

    `2 * dim` and `dim + 1` declare an axis that follows from it.
    """

    def __init__(self, name: str, *, min: int | None = None, max: int | None = None) -> None:
        if not isinstance(name, str) or not name.isidentifier():
            raise InvalidArgument(f"the name of a Dim must be an identifier, not {name!r}")
        low = 0 if min is None else min
        if not _is_whole(low) or low < 0 or not (max is None or (_is_whole(max) and max >= low)):
            raise InvalidArgument(f"the Dim {name} needs whole numbers with 0 <= min <= max, not {min!r} and {max!r}")
        self.name, self.min, self.max = name, int(low), max if max is None else int(max)
        self._axis = Axis(name)

    def _derived(self, factor: Any, offset: Any) -> "Dim":
        if not _is_whole(factor) or not _is_whole(offset) or factor < 1:
            raise InvalidArgument(f"the Dim {self.name} takes only a positive whole factor, and a whole offset")
        derived = Dim(self.name, min=self.min, max=self.max)
        derived._axis = Axis(self.name, self._axis.factor * int(factor), self._axis.offset * int(factor) + int(offset))
        return derived

    def __mul__(self, factor: int) -> "Dim":
        return self._derived(factor, 0)

    def __add__(self, offset: int) -> "Dim":
        return self._derived(1, offset)

    def __sub__(self, offset: int) -> "Dim":
        return self._derived(1, -offset)

    __rmul__, __radd__ = __mul__, __add__

    def __repr__(self) -> str:
        return f"Dim({self._axis}, min={self.min}, max={self.max})"


def _from_torch(dim: Any) -> Dim:
    root = getattr(dim, "root", dim)
    own = Dim(root.__name__, min=int(root.min), max=int(root.max) if root.max < 2**62 else None)
    return own if root is dim else own * (dim.fn(1) - dim.fn(0)) + dim.fn(0)


class Declarations:
    """Gathers the extents' ranges and their values in the example. `guessed` has those that torch's hints opened.

    No open axis has fewer than `least` elements.
    """

    def __init__(self, least: int = 0) -> None:
        self._least = least
        self.limits: dict[str, Limits] = {}
        self.example: dict[str, int] = {}
        self.guessed: list[str] = []

    def _hinted(self, hint: Any, extent: int) -> Dim | None:
        """Those of equal extents are one, since the function usually needs that."""
        if str(getattr(hint, "type", hint)).endswith("STATIC"):
            return None
        name = next((it for it in self.guessed if self.example[it] == extent), f"extent{len(self.guessed)}")
        self.guessed += [name] * (name not in self.guessed)
        return Dim(name, min=getattr(hint, "min", None), max=getattr(hint, "max", None))

    def _axis(self, where: str, spec: Any, extent: int) -> int | Axis:
        if type(spec).__module__.startswith("torch."):
            spec = _from_torch(spec) if hasattr(spec, "__name__") else self._hinted(spec, extent)
        if spec is None or (_is_whole(spec) and spec == extent):
            return extent
        if not isinstance(spec, Dim):
            raise InvalidArgument(f"{where} has the extent {extent}; dynamic_shapes needs a Dim or None, not {spec!r}")
        name, factor, offset = spec._axis
        value, left_over = divmod(extent - offset, factor)
        low = max(spec.min, -((offset - self._least) // factor))
        if left_over or value < low or (spec.max is not None and value > spec.max):
            raise InvalidArgument(f"{where} has the extent {extent} in the example, which {spec} does not allow")
        if self.example.setdefault(name, value) != value:
            raise InvalidArgument(
                f"{where} makes {name} {value} in the example, and an earlier axis {self.example[name]}"
            )
        earlier = self.limits.get(name, (low, spec.max))
        if earlier[1] != spec.max:
            raise InvalidArgument(f"two Dims are named {name}, with the limits {earlier[1]} and {spec.max}")
        self.limits[name] = max(low, earlier[0]), spec.max
        return spec._axis

    def inputs(self, views: Mapping[str, View], specs: Mapping[int, Any]) -> tuple[Input, ...]:
        return tuple(self._input(name, it, specs.get(number)) for number, (name, it) in enumerate(views.items()))

    def _input(self, name: str, view: View, spec: Any) -> Input:
        """An example without gaps gives the input its order of axes."""
        rank = len(view.shape)
        if isinstance(spec, tuple | list) and len(spec) == rank:
            spec = dict(enumerate(spec))
        if not isinstance(spec := {} if spec is None else spec, Mapping):
            raise InvalidArgument(
                f"dynamic_shapes of {name} must be a dict by axis, or have {rank} entries, not {spec!r}"
            )
        for axis in spec:
            if not _is_whole(axis) or not -rank <= axis < rank:
                raise InvalidArgument(f"dynamic_shapes names the axis {axis!r} of {name}, which has {rank} axes")
        by_axis = {axis % rank: it for axis, it in spec.items()}
        shape = tuple(self._axis(f"axis {n} of {name}", by_axis.get(n), it) for n, it in enumerate(view.shape))
        is_dense = view.placement() == view.like().placement() and view.size > 0
        order = view.order() if is_dense else dense(view.shape, view.dtype).order()
        return Input(name, view.dtype, shape, order, view.blocks)


def specs_by_input(
    dynamic_shapes: Any, parameters: Sequence[tuple[str, Nesting]], stars: Mapping[str, list[str]]
) -> dict[int, Any]:
    """`stars` has the names of the arguments that a parameter such as `*inputs` took."""
    specs: dict[int, Any] = {}

    def spread(nesting: Nesting, spec: Any, path: str) -> None:
        kind, detail, members = nesting
        if kind == "array":
            specs[detail] = spec
        elif spec is not None and kind == "dict" and isinstance(spec, Mapping) and spec.keys() <= set(detail):
            for key, it in zip(detail, members):
                spread(it, spec.get(key), f"{path}[{key!r}]")
        elif spec is not None:
            if kind in ("dict", "fixed") or not isinstance(spec, tuple | list) or len(spec) != len(members):
                raise InvalidArgument(f"dynamic_shapes of {path} must nest as that argument does, or be None")
            for place, (it, own) in enumerate(zip(members, spec)):
                spread(it, own, f"{path}[{place}]")

    nestings = dict(parameters)
    nestings |= {star: ["tuple", None, [nestings[it] for it in names]] for star, names in stars.items()}
    if isinstance(dynamic_shapes, tuple | list):
        with_arrays = [name for name, it in parameters if [*array_numbers(it)]]
        names = with_arrays if len(dynamic_shapes) == len(with_arrays) else [name for name, _ in parameters]
        if not len(with_arrays) <= len(dynamic_shapes) <= len(names):
            raise InvalidArgument(
                f"dynamic_shapes needs an entry for each of {', '.join(names)}, not {len(dynamic_shapes)}"
            )
        dynamic_shapes = dict(zip(names, dynamic_shapes))
    if not isinstance(dynamic_shapes := {} if dynamic_shapes is None else dynamic_shapes, Mapping):
        raise InvalidArgument(f"dynamic_shapes is a dict by name or a tuple by position, not {dynamic_shapes!r}")
    for name, spec in dynamic_shapes.items():
        if name not in nestings:
            raise InvalidArgument(f"dynamic_shapes names {name!r}, which is no argument; {suggestion(name, nestings)}")
        spread(nestings[name], spec, name)
    return specs
