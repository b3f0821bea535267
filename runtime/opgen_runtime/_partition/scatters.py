"""Where each scatter lies in memory. It writes into its first argument's array if nothing reads that afterwards."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from .._arrays import View
from .._graph import SCATTERS, Node, postorder, shapes
from .groups import Unit
from .standalone import has_whole_strides
from .strides import NoStrides, strides_over, walk_of


class StillRead(Exception):
    """These scatters would overwrite what a later kernel reads, so they must start from a copy."""


class Home(NamedTuple):
    """`owner` is an output, by its array's number, or else the last of the scatters that share a temporary.

    `overwritten` has the nodes that lie there until the scatter runs. Without any, its first argument is stored first.
    """

    owner: int | Node
    view: View
    overwritten: tuple[Node, ...]


def _beneath(x: Node, view: View) -> tuple[Node, View]:
    """What `x` shows through reshapes and transposes, and how that lies in memory if `x` lies as `view`."""
    while x.op in ("reshape", "transpose"):
        (source,) = x.args
        if x.op == "transpose":
            strides = tuple(view.strides[axis] for axis in shapes.inverse(x.detail))
        else:
            try:
                strides = strides_over(walk_of(view), source.shape)
            except NoStrides:
                break
        x, view = source, view._replace(shape=source.shape, strides=strides)
    return x, view


class Homes(dict[Node, Home]):
    """The scatters in `copying` overwrite nothing."""

    def __init__(self, copying: Collection[Node]) -> None:
        super().__init__()
        self._copying = copying

    def _chain(self, x: Node, owner: int | Node, view: View) -> tuple[dict[Node, Home], Node, View]:
        """The scatters that would share an array with `x`, from the last on, and what the first of them starts from."""
        chain: dict[Node, Home] = {}
        x, view = _beneath(x, view)
        while x.op in SCATTERS and x not in self:
            if chain:
                later = next(reversed(chain))
                chain[later] = chain[later]._replace(overwritten=(x,))
            chain[x] = Home(owner, view, ())
            if x in self._copying:
                break
            x, view = _beneath(x.args[0], view)
        return chain, x, view

    def in_output(self, result: Node, array: int, view: View, aliases: Mapping[Node, View]) -> bool:
        """Let a result's scatters write straight into its output, if they can. `aliases` has the inputs that it is."""
        if (result.shape, result.dtype) != (view.shape, view.dtype) or not has_whole_strides(view):
            return False
        chain, start, own = self._chain(result, array, view)
        if chain and aliases:
            if start not in aliases or walk_of(own).digits != walk_of(aliases[start]).digits:
                return False
            first = next(reversed(chain))
            chain[first] = chain[first]._replace(overwritten=tuple(aliases))
        self.update(chain)
        return bool(chain)

    def in_temporaries(self, values: Sequence[Node], view_of: Callable[[Node], View]) -> None:
        """For all the scatters that have no home yet."""
        for it in reversed([*postorder(values)]):
            if it.op in SCATTERS and it not in self:
                self.update(self._chain(it, it, view_of(it))[0])

    def wait_for_readers(
        self, units: Sequence[Unit], makers: Mapping[Node, Sequence[Unit]], readers: Mapping[Node, set[Unit]]
    ) -> None:
        """Make each write need the units that read what it overwrites."""
        late = []
        for it, home in self.items():
            writer, earlier = makers[it][-1], {unit for old in home.overwritten for unit in readers.get(old, ())}
            earlier = earlier.union(*(unit.needs for unit in earlier))
            if writer in earlier:
                late.append(it)
                continue
            for unit in units if earlier else ():
                if unit is writer or writer in unit.needs:
                    unit.needs |= earlier
        if late:
            raise StillRead(*late)
