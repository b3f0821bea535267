"""What a CPU keeps on the stack from one sweep of a row to the next."""

import numpy as np
import pytest

import opgen
from opgen._codegen.stash_nest import STASH_BYTES
from opgen_runtime._ops.cases import Case
from opgen_runtime._schedule.cpu_rules import SHORT_COLUMN
from opgen_runtime._verify.check import check_case

FULL = STASH_BYTES // 4


@pytest.mark.parametrize(
    "shapes",
    [
        [[3, length] for length in (256, 319, FULL - 1, FULL, FULL + 1, FULL + 77)],
        [[2, length, 131] for length in (2, 5, SHORT_COLUMN - 1, SHORT_COLUMN)],
    ],
    ids=["rows", "columns"],
)
def test_rows_end_before_at_and_after_the_end_of_the_stash(shapes):
    for shape in shapes:
        outcome = check_case(opgen._operators, Case.from_entry({"op": "softmax", "shape": shape, "axis": 1}), "cpu")
        assert outcome.status == "passed", (shape, outcome.message)


def test_a_stashed_value_has_the_bits_of_one_that_is_worked_out_again():
    x = np.tile(np.random.default_rng(0).standard_normal((2, FULL), np.float32), 2)
    first, second = np.split(opgen.softmax(x), 2, -1)
    np.testing.assert_array_equal(first, second)


def test_an_output_may_overwrite_an_input_that_it_needs_only_through_the_stash():
    @opgen.fuse
    def shares(x):
        total = np.exp(x).sum(-1, keepdims=True)
        return np.exp(x) / total, x / total

    x = np.random.default_rng(0).standard_normal((3, 1000), np.float32)
    wanted, other = shares(x), np.empty_like(x)
    shares(x, out=(x, other))
    np.testing.assert_array_equal((x, other), wanted)
