"""The options of formulas, as records. Files hold them as lists, so the order of the fields is part of the formats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

# (operation, type, *arguments), with the numbers of earlier steps as arguments. The first argument is a name for an
# `input`, `position`, `lookup` or `scalar`, and text for a `constant`.
FormulaStep = tuple[Any, ...]


def graph_operation(op: str) -> str:
    """The Graph's operation of which a kernel's is a quicker form."""
    return op.removeprefix("quick_").removesuffix("_by").removesuffix("_nonpositive")


class FusedOptions(NamedTuple):
    """`results` has the step of each output y0, y1, ..., and `passes` the reducing steps of each sweep of a row.

    `followers` has (step, kind, step followed).
    """

    steps: tuple[FormulaStep, ...]
    results: tuple[int, ...]
    passes: tuple[tuple[int, ...], ...]
    followers: tuple[tuple[int, str, int], ...]


class TransformOptions(NamedTuple):
    steps: tuple[FormulaStep, ...]
    results: tuple[int, ...]


class TransformReduceOptions(NamedTuple):
    steps: tuple[FormulaStep, ...]
    results: tuple[int, ...]
    reduction: str


class SoftmaxOptions(NamedTuple):
    inf_as_zero: bool
    post_ops: tuple[str, ...]


class ExtremeOptions(NamedTuple):
    largest: bool


class TopKOptions(NamedTuple):
    """The operands hold bits, and `dtype` says how they are ordered."""

    dtype: str


class AttentionOptions(NamedTuple):
    is_causal: bool


_RECORDS: dict[str, type] = {
    "fused.run": FusedOptions,
    "transform.each": TransformOptions,
    "transform.reduce": TransformReduceOptions,
    "softmax.softmax": SoftmaxOptions,
    "softmax.log_softmax": SoftmaxOptions,
    "extreme.extreme": ExtremeOptions,
    "top_k.top_k": TopKOptions,
    "attention.run": AttentionOptions,
}


def options_record(family: str, op: str, values: Sequence[Any]) -> Any:
    """From what a file holds."""
    record = _RECORDS.get(f"{family}.{op}")
    return record(*values) if record else tuple(values)
