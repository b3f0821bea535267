"""What a function's code can read from outside itself, found in its bytecode."""

import dis
import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
# What follows a call that is a statement, or that stands before `or`.
_DROPS = ("POP_TOP", "JUMP_IF_TRUE_OR_POP", "POP_JUMP_IF_TRUE")
_LOOK_AHEAD = 40


class Reads(NamedTuple):
    """Of the code and all that is nested in it."""

    global_names: frozenset[str]
    cells: frozenset[str]
    attributes: frozenset[str]
    imports: bool


def _has_no_result(call: Sequence[dis.Instruction]) -> bool:
    """`call` follows the loading of an `append`. Unlike a list's, that of a cache of keys returns something."""
    depth = 2
    for place, step in enumerate(call):
        if "JUMP" in step.opname:
            return False
        depth += dis.stack_effect(step.opcode, step.arg)
        if step.opname == "CALL" and depth == 1:
            following = next((it.opname for it in call[place + 1 :] if it.opname not in ("COPY", "TO_BOOL")), None)
            return following in _DROPS or all(it.opname in (*_CONSTANTS, "PRECALL") for it in call[:place])
    return False


def _only_writes(following: Sequence[dis.Instruction]) -> bool:
    """Whether the name just loaded is a log or a counter, as in `name.append(x)` and `name[0] += 1`.

    `depth` counts the stack from that name up. In `y[name] += 1` a step reaches below it, and the name is read.
    """
    depth = 1
    for place, step in enumerate(following):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval == "append":
                return depth == 1 and _has_no_result(following[place + 1 :])
        elif (step.opname, step.argrepr) == ("BINARY_OP", "+="):
            return place > 0 and following[place - 1].opname in _CONSTANTS
        elif step.opname in _CONSTANTS or (step.opname == "COPY" and step.argval <= depth):
            depth += 1
        elif depth > 1 and (step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")):
            depth -= 1
        else:
            return False
    return False


@functools.lru_cache(maxsize=2**10)
def reads_of(code: CodeType) -> Reads:
    steps = list(dis.get_instructions(code))
    global_names, cells, attributes, imports = set[str](), set[str](), set[str](), False
    for place, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") or (step.opname.startswith("LOAD") and "DEREF" in step.opname):
            if not _only_writes(steps[place + 1 : place + _LOOK_AHEAD]):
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
