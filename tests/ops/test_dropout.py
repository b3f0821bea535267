import numpy as np
import pytest

import opgen
from opgen_runtime._ops.cases import Case
from opgen_runtime._ops.dropout import kept, parse_dropout, philox
from opgen_runtime._verify.check import check_case

KEY = 12345678


def test_philox_gives_the_published_answer_for_zeros():
    words = philox([np.zeros(1, np.uint64)] * 4, (0, 0))
    assert [int(word[0]) for word in words] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize(("offset", "start"), [(0, "1111111100001111"), (1238976, "1010000001010010")])
def test_the_mask_is_onednns(device, offset, start):
    x = np.zeros((2, 8), np.float32)
    y, mask = opgen.softmax(x, dropout=0.5, dropout_key=KEY, dropout_offset=offset, dropout_mask=True, device=device)
    assert mask.dtype == np.uint8
    assert "".join(map(str, mask.flat)) == start
    np.testing.assert_allclose(y, mask / 4, rtol=1e-6)
    np.testing.assert_array_equal(kept(parse_dropout(0.5, KEY, offset), x.shape), mask)


@pytest.mark.parametrize(("p", "value"), [(0, 0.125), (1, 0)])
def test_the_ends_of_the_range(p, value):
    y, mask = opgen.softmax(np.zeros((2, 8), np.float32), dropout=p, dropout_mask=True)
    assert (y == value).all()
    assert (mask == 1 - p).all()


@pytest.mark.slow_cases("vulkan", but="entry1")
@pytest.mark.parametrize(
    "entry",
    [
        {"op": "softmax", "shape": "37x1027", "dropout_mask": True, "dropout_offset": 2**40 + 1},
        {"op": "softmax", "shape": "3x19x5x3", "layout": "nChw8c", "axis": 1, "dropout_mask": True},
        {"op": "log_softmax", "shape": "70x33", "dtype": "bf16", "axis": 0, "post_ops": [["linear", 2, 1]]},
    ],
)
def test_dropout_follows_the_row_major_index_in_any_layout(device, entry):
    case = Case.from_entry({"dropout": 0.3, "dropout_key": -(2**40) - 5, **entry})
    outcome = check_case(opgen._operators, case, device)
    assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dropout": 1.5}, "from 0 to 1"),
        ({"dropout": np.nan}, "from 0 to 1"),
        ({"dropout": 0.5, "dropout_key": 2**64}, "64 bits"),
        ({"dropout": 0.5, "dropout_offset": 0.5}, "whole number"),
        ({"dropout_mask": True}, "need dropout"),
    ],
)
def test_bad_dropout_is_refused(keywords, message):
    with pytest.raises(opgen.InvalidArgument, match=message):
        opgen.softmax(np.zeros((2, 8), np.float32), **keywords)


@pytest.mark.slow_cases("vulkan", but="9001")
@pytest.mark.parametrize("length", [29, 9001])
def test_the_mask_may_take_the_place_of_the_input(device, length):
    x = np.random.default_rng(0).integers(0, 9, (4, length)).astype(np.uint8)
    keywords = {"dtype": "f32", "dropout": 0.3, "dropout_mask": True}
    tensor = opgen.asarray(x.copy(), device=device)
    y, mask = opgen.softmax(tensor, out=(None, tensor), **keywords)
    expected_y, expected_mask = opgen.softmax(x, device=device, **keywords)
    np.testing.assert_array_equal(y.numpy(), expected_y)
    np.testing.assert_array_equal(mask.numpy(), expected_mask)
