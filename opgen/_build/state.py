"""Which of the buffers of a bundle's programs are one array of state."""

import itertools
from collections.abc import Mapping, Sequence

from opgen_runtime._errors import InvalidArgument
from opgen_runtime._program import StateArray

from .._export import Exported


def _are_of_one_model(a: Exported, b: Exported) -> bool:
    """Whether most of the lighter one's weights are the other's too."""
    shared = sum(it.nbytes for name, it in a.captured.items() if name in b.captured)
    return 2 * shared >= min(sum(it.nbytes for it in each.captured.values()) for each in (a, b))


def _is_same(a: Exported, name: str, b: Exported, other: str) -> bool:
    """Files lose the identity of their arrays, so between ExportedPrograms a name will do."""
    mine, theirs = a.subject.buffers[name], b.subject.buffers[other]
    if mine.memory == theirs.memory:
        return True
    is_alike = (name, mine.initial.shape) == (other, theirs.initial.shape)
    return mine.is_loaded and theirs.is_loaded and is_alike and _are_of_one_model(a, b)


def with_common_state(programs: Mapping[str, Exported]) -> dict[str, Exported]:
    """A program that only reads a buffer has taken it for a weight. If another writes it, it is exported again."""
    written = [(name, it) for program in programs.values() for name, it in program.subject.buffers.items()]
    return {name: it.reading(written) for name, it in programs.items()}


class SharedState:
    """`arrays` has them by the bundle's names, and `names` those for each program's own."""

    def __init__(self, programs: Sequence[Exported]) -> None:
        self.arrays: dict[str, StateArray] = {}
        self.names: list[dict[str, str]] = []
        owners: dict[str, tuple[Exported, str]] = {}
        for program in programs:
            self.names.append({})
            for own, array in program.state.arrays.items():
                known = (name for name, it in owners.items() if _is_same(program, own, *it))
                numbered = (f"{own} {number}" for number in itertools.count(2))
                unused = (it for it in itertools.chain([own], numbered) if it not in owners)
                self.names[-1][own] = name = next(itertools.chain(known, unused))
                owners.setdefault(name, (program, own))
                if self.arrays.setdefault(name, array) != array:
                    raise InvalidArgument(
                        f"the programs share the buffer {own}, but it had other values or another dtype= when each "
                        "was exported; export them one after the other, with no call of the model between"
                    )
