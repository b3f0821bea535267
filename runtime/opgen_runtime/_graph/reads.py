"""What a function's code can read from outside itself, found in its bytecode."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

_IN_TARGET = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_ATTR", "BINARY_SUBSCR", "COPY", "DUP_TOP", "DUP_TOP_TWO")


class Reads(NamedTuple):
    """Of the code and all that is nested in it."""

    global_names: frozenset[str]
    cells: frozenset[str]
    attributes: frozenset[str]
    imports: bool


def _only_writes(following: Sequence[dis.Instruction]) -> bool:
    """Whether the name just loaded is a log or a counter, as in `name.append(x)` and `name[0] += 1`."""
    for place, step in enumerate(following):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval == "append":
            return True
        if step.opname == "INPLACE_ADD" or (step.opname, step.argrepr) == ("BINARY_OP", "+="):
            return place > 0 and following[place - 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        if step.opname not in _IN_TARGET and (step.opname, step.argrepr) != ("BINARY_OP", "[]"):
            return False
    return False


@functools.lru_cache(maxsize=2**10)
def reads_of(code: CodeType) -> Reads:
    steps = list(dis.get_instructions(code))
    global_names, cells, attributes, imports = set[str](), set[str](), set[str](), False
    for place, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") or (step.opname.startswith("LOAD") and "DEREF" in step.opname):
            if not _only_writes(steps[place + 1 : place + 12]):
                (cells if "DEREF" in step.opname else global_names).add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(step.argval)
        # A class pattern reads attributes that the bytecode does not name.
        imports |= step.opname in ("IMPORT_NAME", "MATCH_CLASS")
    for inner in map(reads_of, (it for it in code.co_consts if isinstance(it, CodeType))):
        global_names |= inner.global_names
        cells |= inner.cells
        attributes |= inner.attributes
        imports |= inner.imports
    return Reads(frozenset(global_names), frozenset(cells), frozenset(attributes), imports)
