"""What a bundle says about its kernels, as records and as JSON."""

import json
from typing import Any, NamedTuple

from .._archive import checksum, target_stem
from .._arrays import DTYPES, View
from .._problems import POSITION, Binding, Formula, Problem, Slot, options_record
from .._program import STATUS
from .._schedule import Access, Crossing, Kernel, Schedule, Spread, Tiling, Tuples

MAX_KERNELS = 50_000
CASES = "cases.json"

Entry = dict[str, Any]


class Stored(NamedTuple):
    """A kernel of one target. `module` is a checksum; `witnesses` number the entries that verify it.

    `pins` holds the problems that the recipe fixed, by `problem_key`, each with the spread to launch it.
    """

    kernel: Kernel
    module: str
    witnesses: tuple[int, ...]
    pins: dict[str, Spread]


def kernels_member(target: object) -> str:
    return f"kernels/{target_stem(target)}.json"


def formula_key(formula: Formula) -> str:
    """Unlike the tuple, its text tells 0.0 from -0.0 and equals itself with a NaN."""
    return json.dumps(formula)


def problem_key(problem: Problem) -> str:
    """All of a problem, apart from its formula, that a choice of kernel can depend on."""
    views = [(view.strides, view.blocks, view.offset % 64) for view in problem.views]
    return checksum(json.dumps([problem.shape, problem.reduced, views]).encode())[:16]


def write_problem(problem: Problem) -> Entry:
    """The witness of a fused kernel. The formula is the kernel's, and the data is made up when it is checked."""
    places = {"strides": [it.strides for it in problem.views], "offsets": [it.offset for it in problem.views]}
    return {"problem": {"shape": problem.shape, "reduced": problem.reduced, "band": problem.band, **places}}


def read_problem(witness: Entry, formula: Formula) -> Problem:
    record, slots = _frozen(witness["problem"]), formula.slots
    views = (
        View(record["shape"], POSITION if slot.binding is None else DTYPES[slot.dtype], strides, (), offset)
        for slot, strides, offset in zip(slots, record["strides"], record["offsets"], strict=True)
    )
    bindings = map(Binding, [*range(len({slot.binding for slot in slots} - {None})), *[STATUS] * formula.checks])
    shape, reduced = record["shape"], record["reduced"]
    return Problem(formula, shape, reduced, tuple(views), tuple(bindings), (), None, False, band=record["band"])


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _frozen(it) for key, it in value.items()}
    if isinstance(value, list):  # The steps of fused formulas have many thousands of leaves, which need no call.
        return tuple([_frozen(it) if type(it) in (list, dict) else it for it in value])
    return value


def write_formula(formula: Formula) -> dict[str, Any]:
    return formula._asdict() | {"slots": [slot._asdict() for slot in formula.slots]}


def read_formula(record: dict[str, Any]) -> Formula:
    fields = _frozen(record)
    options = options_record(fields["family"], fields["op"], fields["options"])
    return Formula(**fields | {"options": options, "slots": tuple(Slot(**slot) for slot in fields["slots"])})


def write_kernel(stored: Stored, formula: int) -> dict[str, Any]:
    kernel = stored.kernel
    fields = {name: it for name, it in kernel._asdict().items() if name != "starts_early"}  # Only programs' do.
    return fields | {
        "formula": formula,
        "schedule": kernel.schedule._asdict(),
        "accesses": [access._asdict() for access in kernel.accesses],
        "module": stored.module,
        "witnesses": stored.witnesses,
        "pins": {key: spread._asdict() for key, spread in stored.pins.items()},
    }


def read_kernel(record: dict[str, Any], formula: Formula) -> Stored:
    fields = _frozen(record)
    module, witnesses, pins = fields.pop("module"), fields.pop("witnesses"), fields.pop("pins")
    schedule, accesses = Schedule(**fields["schedule"]), tuple(Access(**access) for access in fields["accesses"])
    # Formats 1 and 2 leave this out, and it then follows from the rest.
    fields.setdefault("inverts", formula.is_fused and schedule.threads > 1 and not fields["wide"])
    fields["tiling"] = Tiling.read(fields["tiling"]) if fields.get("tiling") else None
    fields["crossing"] = Crossing(*fields["crossing"]) if fields.get("crossing") else None
    fields["tuples"] = Tuples.read(fields["tuples"]) if fields.get("tuples") else None
    kernel = Kernel(**fields | {"formula": formula, "schedule": schedule, "accesses": accesses})
    return Stored(kernel, module, witnesses, {key: Spread(**spread) for key, spread in pins.items()})
