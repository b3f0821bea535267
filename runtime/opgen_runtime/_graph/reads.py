"""What a function's code can read from outside itself, found in its bytecode."""

import dis
import functools
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
# What follows a call that is a statement, or that stands before `or`.
_DROPS = ("POP_TOP", "JUMP_IF_TRUE_OR_POP", "POP_JUMP_IF_TRUE")
_LOOK_AHEAD = 40


class Reads(NamedTuple):
    """Of the code and all that is nested in it.

    `logs` are globals and cells whose `append` is called, and `assigned` those that get new values. `passed` has the
    names that are loaded for more than a call or an attribute. `features` may hold "import" and "is".
    """

    global_names: frozenset[str]
    cells: frozenset[str]
    attributes: frozenset[str]
    logs: frozenset[str]
    assigned: frozenset[str]
    passed: frozenset[str]
    features: frozenset[str]


def _has_no_result(call: Sequence[dis.Instruction], is_log: bool) -> bool:
    """`call` follows the loading of an `append`. Unlike a list's, that of a cache of keys returns something.

    The guard will look whether a log is a list, so there constant arguments are enough.
    """
    depth = 2
    for place, step in enumerate(call):
        if "JUMP" in step.opname:
            return False
        depth += dis.stack_effect(step.opcode, step.arg)
        if step.opname == "CALL" and depth == 1:
            following = next((it.opname for it in call[place + 1 :] if it.opname not in ("COPY", "TO_BOOL")), None)
            return following in _DROPS or (is_log and all(it.opname in (*_CONSTANTS, "PRECALL") for it in call[:place]))
    return False


def _only_writes(following: Sequence[dis.Instruction]) -> bool:
    """Whether the name just loaded is a log or a counter, as in `name.append(x)` and `name[0] += 1`.

    `depth` counts the stack from that name up. In `y[name] += 1` a step reaches below it, and the name is read.
    """
    depth = 1
    for place, step in enumerate(following):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if step.argval == "append":
                return depth == 1 and _has_no_result(following[place + 1 :], is_log=place == 0)
        elif (step.opname, step.argrepr) == ("BINARY_OP", "+="):
            return place > 0 and following[place - 1].opname in _CONSTANTS
        elif step.opname in _CONSTANTS or (step.opname == "COPY" and step.argval <= depth):
            depth += 1
        elif depth > 1 and (step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")):
            depth -= 1
        else:
            return False
    return False


def _is_called(steps: Sequence[dis.Instruction], place: int) -> bool:
    """Whether what this step loads is called at once. A NULL then lies beside it on the stack."""
    if steps[place].opname == "LOAD_METHOD" or "NULL|self" in steps[place].argrepr:
        return True
    if sys.version_info >= (3, 13):
        return "NULL" in steps[place].argrepr.split() or steps[place + 1].opname == "PUSH_NULL"
    while steps[place].opname == "LOAD_ATTR":
        place -= 1
    return "NULL" in steps[place].argrepr.split() or steps[place - 1].opname == "PUSH_NULL"


def _uses(code: CodeType) -> Iterator[tuple[str, str]]:
    """Each name with the field of `Reads` that it belongs in."""
    steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        action, _, home = step.opname.partition("_")
        following = steps[place + 1 : place + _LOOK_AHEAD]
        is_variable = home.endswith(("GLOBAL", "GLOBALS", "DEREF")) or step.opname == "LOAD_NAME"
        if is_variable and action != "LOAD":
            yield "assigned", step.argval
        elif is_variable and not _only_writes(following):
            yield "cells" if "DEREF" in home else "global_names", step.argval
        elif is_variable and following[0].argval == "append":
            yield "logs", step.argval
        elif step.opname in _ATTRIBUTES:
            yield "attributes", step.argval
        # A class pattern reads attributes that the bytecode does not name.
        elif step.opname in ("IMPORT_NAME", "MATCH_CLASS"):
            yield "features", "import"
        elif step.opname == "IS_OP" and steps[place - 1].opname not in _CONSTANTS:
            yield "features", "is"
        is_load = (is_variable and action == "LOAD") or step.opname in _ATTRIBUTES
        if is_load and following[0].opname not in _ATTRIBUTES and not _is_called(steps, place):
            yield "passed", step.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _uses(inner)


@functools.lru_cache(maxsize=2**10)
def reads_of(code: CodeType) -> Reads:
    uses = set(_uses(code))
    return Reads._make(frozenset(name for kind, name in uses if kind == field) for field in Reads._fields)
