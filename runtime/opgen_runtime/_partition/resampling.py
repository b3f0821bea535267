"""Lines that are resampled, and then read at several places. Each is stored, since its lanes are loaded one by one."""

import collections
from collections.abc import Callable, Sequence

from .._graph import VIEWS, Node, postorder
from .orders import Orders


def resampled_lines(
    values: Sequence[Node], is_loaded: Callable[[Node], bool], orders: Orders, gathers_freely: bool
) -> set[Node]:
    """As in upsampling, whose second half then runs on whole vectors. Where lanes are cheap, two reads are too few."""
    across = (it for it in postorder(values) if it.op == "pick" and it.detail < len(it.shape) - 1)
    stored = set()
    for lines, reads in collections.Counter(it.args[0] for it in across).items():
        if reads > 1 + gathers_freely and lines.op not in VIEWS and not is_loaded(lines):
            last, own = len(lines.shape) - 1, [*postorder([lines], lambda it: () if is_loaded(it) else it.args)]
            is_along_memory = (orders.of(lines) or [last])[-1] == last
            if is_along_memory and sum(it.op == "pick" and it.detail == last for it in own) > 1:
                stored.add(lines)
    return stored
