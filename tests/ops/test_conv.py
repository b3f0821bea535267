"""Convolution against PyTorch; its plans; inside fused functions and programs."""

import numpy as np
import pytest

import opgen
from opgen._jit import resolve_target
from opgen_runtime._ops import OPERATORS, Case


def normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(it).astype(dtype) for it in shapes]


def reference(*arguments, **keywords):
    return OPERATORS["conv"].definition.reference(*arguments, **keywords)[0].value


def plan_of(**entry):
    return Case.from_entry({"op": "conv", **entry}).planned()[0]


def test_a_small_one(device):
    x, w = np.float32([[[1, 2, 3, 4, 5], [0, 1, 0, 1, 0]]]), np.float32([[[1, 10], [100, 0]]])
    assert opgen.conv(x, w, [0.5], 2, 1, 2, device=device).tolist() == [[[20.5, 142.5, 104.5]]]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "x, w, keywords",
    [
        ((2, 6, 9, 11), (4, 3, 3, 2), {"stride": (2, 3), "padding": (1, 2), "dilation": (2, 1), "groups": 2}),
        ((3, 8, 7), (5, 3, 2, 4), {"padding": "same"}),
        ((2, 4, 20), (8, 1, 5), {"stride": 3, "groups": 4}),
    ],
)
def test_the_reference_is_pytorchs(x, w, keywords):
    torch = pytest.importorskip("torch")
    arrays = normal(x, w, w[:1], dtype=np.float64)
    theirs = (torch.conv1d if len(w) == 3 else torch.conv2d)(*map(torch.tensor, arrays), **keywords)
    np.testing.assert_allclose(reference(*arrays, **keywords).astype(float), theirs, atol=1e-13)


@pytest.mark.parametrize("layout", ["abcd", "acdb"])
@pytest.mark.parametrize("groups", [1, 64])
@pytest.mark.parametrize("padding", [0, 1])
def test_windows_are_not_stored_and_the_layout_is_kept(layout, groups, padding):
    plan = plan_of(shape="8x64x30x30", dtype="bf16", layout=layout, groups=groups, padding=padding, bias="64")
    images = [it for it in plan.temporaries if it.size > plan.inputs[1].size]
    copies = padding * (groups == 1)
    assert len(plan.problems) == 1 + copies + (groups > 1)
    assert [it.nbytes for it in images] == [8 * 64 * 32 * 32 * 2] * copies
    assert {it.order() for it in (*plan.outputs, *images)} == {plan.inputs[0].order()}


@pytest.mark.parametrize(
    "entry, message",
    [
        ({"w": "6x5x3x3"}, "but x is 2x4x5x8 f32 and w is 6x5x3x3 f32"),
        ({"w": "5x2x3x3", "groups": 2}, "a multiple of 2"),
        ({"w": "6x4"}, "3 or 4 axes"),
        ({"w": {"dtype": "f16"}}, "one type"),
        ({"w": "6x4x3x3", "dilation": 3}, "must fit"),
        ({"w": "6x4x0x3"}, "must not be empty"),
        ({"bias": "5"}, "bias is 5 f32 and w is 4x4x3x3 f32"),
        ({"stride": 0}, "at least 1"),
        ({"padding": -1}, "at least 0"),
        ({"padding": [1, 2, 3]}, "one for each of 2 axes"),
        ({"padding": "same", "stride": 2}, "a stride of 1"),
        ({"padding": "full"}, "same"),
    ],
)
def test_mismatches_are_refused(entry, message):
    with pytest.raises(opgen.InvalidArgument, match=message):
        plan_of(shape="2x4x5x8", **entry)


def test_a_recorded_call_has_no_list():
    case = Case.from_call("conv", normal((2, 4, 6, 7), (6, 4, 3, 3)), {"stride": (2, 1), "padding": [0, 1]})
    assert (case.entry()["stride"], case.entry()["padding"]) == ("2x1", "0x1")
    assert Case.from_entry(case.entry()).planned()[0].problems == case.planned()[0].problems


def block(x, w, bias):
    return np.maximum(opgen.conv(x, w, bias, padding=1) + x, 0)


def test_maps_join_its_kernel_in_a_fused_function():
    x, w, bias = arrays = normal((2, 4, 6, 7), (4, 4, 3, 3), (4,))
    assert len(Case.from_call("fuse", (block, *arrays), {}).planned()[0].problems) == 1
    np.testing.assert_allclose(opgen.fuse(block)(*arrays), np.maximum(reference(x, w, bias, 1, 1) + x, 0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 4])
def test_its_gradient(groups):
    x, w, dy = normal((2, 4, 6, 7), (4, 4 // groups, 3, 2), (2, 4, 3, 4), dtype=np.float64)
    gradients = opgen.vjp(lambda x, w: opgen.conv(x, w, None, 2, 1, 1, groups), argnums=(0, 1))(dy, x, w)
    a, b = np.cos(x * 9), np.cos(w * 9)  # It is linear in each, so any direction gives its slope.
    slopes = [float((reference(*it, None, 2, 1, 1, groups) * dy).sum()) for it in ((a, w), (x, b))]
    np.testing.assert_allclose([(gradients[0] * a).sum(), (gradients[1] * b).sum()], slopes, rtol=1e-10)


def open_program(groups):
    dims = {0: opgen.Dim("n"), 2: opgen.Dim("h", min=1, max=999), 3: opgen.Dim("w", min=1, max=999)}
    arrays, keywords = normal((2, 8, 9, 11), (16, 8 // groups, 3, 3)), {"stride": 2, "padding": 1, "groups": groups}
    return opgen.export(opgen.conv, arrays, keywords, dynamic_shapes=(dims, None)), arrays[1], keywords


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 8])
def test_a_program_runs_and_verifies(groups, command, tmp_path):
    program, w, keywords = open_program(groups)
    assert program.program_on(resolve_target("cuda:sm_90")).variants
    for x in normal((1, 8, 1, 1), (3, 8, 20, 37), (0, 8, 2, 2)):
        np.testing.assert_allclose(program(x, w), reference(x, w, **keywords), atol=1e-4)
    status, out, _ = command(f"verify {opgen.save({'conv': program}, tmp_path / 'ops.opgen', targets=['cpu'])}")
    assert status == 0 and "0 failed, 0 unsupported" in out, out


@pytest.mark.slow
def test_the_suite(command, device):
    status, out, _ = command(f"verify --suite conv --quiet --device {device}")
    assert status == 0 and "0 failed" in out, out
