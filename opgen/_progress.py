"""Progress bars."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def shown(items: Iterable[Item], total: int, doing: str, progress: bool) -> Iterable[Item]:
    """The items, counted on standard error as they are taken if `progress` is set."""
    if not progress:
        return items
    from rich import console  # Slow to import.
    from rich import progress as bars

    columns = bars.TextColumn(doing), bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn()

    def tracked() -> Iterator[Item]:
        with bars.Progress(*columns, console=console.Console(stderr=True)) as bar:
            yield from bar.track(items, total)

    return tracked()
