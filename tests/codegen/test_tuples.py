"""Operands whose elements take turns in memory."""

import ml_dtypes
import numpy as np
import pytest
from test_tiles import EACH_DEVICES_RULES, centred_rows, noise, operators_on

import opgen
import opgen_runtime
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._ops import Case
from opgen_runtime._schedule import default_kernel, geometry_of, why_invalid


def rotated(x, cos, sin):
    first, second = x[..., 0::2], x[..., 1::2]
    return np.stack([first * cos - second * sin, first * sin + second * cos], -1).reshape(x.shape)


def centred_and_rotated(x, cos, sin):
    """Sums of small whole numbers are exact in any order."""
    return rotated(x - x.sum(-1, keepdims=True), cos, sin).transpose(1, 0, 2)


def swapped(x):
    return x.reshape(*x.shape[:-1], -1, 2)[..., ::-1].reshape(x.shape) - x


def planes_to_pixels(x, shift):
    return x.transpose(0, 2, 1) + shift


def pixels_to_planes(x):
    return x.transpose(0, 2, 1)


def brightness(x):
    return x[..., 0] + x[..., 1] * 2 + x[..., 2]


def rotation_arguments(length, dtype):
    return noise((3, 5, length), dtype) % 4, *(noise((5, length // 2), dtype, seed) % 3 for seed in (1, 2))


def check(operators, kernels, function, *arrays):
    wanted = function(*(it.astype(np.float32) if it.dtype.kind not in "iu" else it for it in arrays))
    found = operators.fuse(function)(*arrays, out=np.empty(wanted.shape, arrays[0].dtype))
    assert np.array_equal(found, wanted.astype(found.dtype)), (function.__name__, arrays[0].shape)
    assert kernels[-1].tuples, (function.__name__, arrays[0].shape)


@pytest.mark.slow_cases(but="bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int16"])
def test_pairs_are_rotated_beside_a_reduction(device, dtype):
    operators, kernels = operators_on(device)
    for length in (128, 72, *[38] * (device == "cpu")):
        x, cos, sin = rotation_arguments(length, getattr(ml_dtypes, dtype, dtype))
        check(operators, kernels, rotated, x, cos, sin)
        if dtype != "int16":
            check(operators, kernels, centred_and_rotated, x, cos, sin)


@pytest.mark.slow
@pytest.mark.parametrize(("device", "rules"), EACH_DEVICES_RULES, indirect=["device"])
def test_tuples_of_every_size_and_type_under_each_targets_rules(device, rules):
    operators, kernels = operators_on(device, rules)
    pixels = 1056 + 5 * (device == "cpu")
    for size, dtype in ((2, "u1"), (3, "u1"), (4, "u2"), (3, "f2"), (3, "f4"), (2, "f8"), (4, "i4")):
        check(operators, kernels, planes_to_pixels, noise((3, size, pixels), dtype), noise(size, dtype))
        check(operators, kernels, pixels_to_planes, noise((3, pixels, size), dtype))
    check(operators, kernels, brightness, noise((pixels, 3), "i2"))
    check(operators, kernels, swapped, noise((7, 2 * pixels), "f4"))
    operators, kernels = operators_on(device)  # How large a team can be depends on the device's subgroups.
    for length in (16, 4000, 40_000):
        check(operators, kernels, centred_and_rotated, *rotation_arguments(length, "f4"))


@pytest.mark.slow
def test_pairs_are_rotated_in_place(device):
    operators, kernels = operators_on(device)
    x, cos, sin = rotation_arguments(200, "f4")
    tensor = opgen.asarray(x.copy(), device)
    operators.fuse(rotated)(tensor, cos, sin, out=tensor)
    assert np.array_equal(tensor.numpy(), rotated(x, cos, sin)) and kernels[0].tuples


@pytest.mark.slow
def test_an_index_is_checked_in_every_part_of_a_tuple(device):
    operators, kernels = operators_on(device)
    x, table, at = noise((3, 2, 64), "f4"), noise(5, "f4"), np.array([1, 4], np.int32)

    def shifted(x, table, at):
        return x.transpose(0, 2, 1) + table[at]

    assert np.array_equal(operators.fuse(shifted)(x, table, at), shifted(x, table, at)) and kernels[-1].tuples
    with pytest.raises(IndexError):
        operators.fuse(shifted)(x, table, at + 1)


def only_kernel(function, target, *arrays):
    (problem,) = Case.from_call("fuse", (function, *arrays), {}).planned()[0].problems
    return default_kernel(problem.formula, geometry_of(problem), target), geometry_of(problem)


@pytest.mark.no_compile
@pytest.mark.parametrize("name", ["cpu:x86-64-v3", "cuda:sm_90"])
def test_a_tuple_is_read_whole_only_if_it_is_in_the_array(name):
    target, x = parse_target(name), np.zeros(1024, np.float32)
    assert only_kernel(lambda x: x[::2] * 2, target, x[:-1])[0].tuples is None
    kernel, _ = only_kernel(lambda x: x[::2] * x[1::2], target, x)
    assert kernel.tuples
    for other in (lambda x: x[:-2:2] * x[2::2], lambda x: x[2::2] * x[1:-1:2], lambda x: x[:-4:4] * x[1:-3:4]):
        assert why_invalid(kernel, only_kernel(other, target, x)[1], target)


@pytest.mark.slow
def test_a_program_and_a_bundle_keep_their_tuples(device, tmp_path):
    x, cos, sin = rotation_arguments(64, "f4")
    target, rows = get_device(device).targets[0], opgen.Dim("rows", min=1, max=100_000)
    program = opgen.export(centred_and_rotated, (x, cos, sin), dynamic_shapes=({0: rows}, None, None))
    steps = [it for variant in program.program_on(target).variants for it in variant.steps]
    assert any("tuples" in getattr(it, "description", "") for step in steps for it in step.alternatives)
    opgen.save({"rotate": program}, tmp_path / "program.opgen", targets=[str(target)])
    with opgen.record() as calls:
        opgen.fuse(centred_and_rotated)(x, cos, sin)
    calls.save(tmp_path / "recipe.toml", [str(target)])
    opgen.build(tmp_path / "recipe.toml", tmp_path / "kernels.opgen")
    play = opgen_runtime.load(tmp_path / "program.opgen", device).programs["rotate"]
    looked_up = opgen_runtime.load(tmp_path / "kernels.opgen", device).fuse(centred_and_rotated)
    for count in (3, 700):
        x = noise((count, 5, 64), "f4") % 4
        assert all(np.array_equal(it(x, cos, sin), centred_and_rotated(x, cos, sin)) for it in (play, looked_up))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_bundle_verifies_its_kernels_with_tuples_and_crossed_operands(tmp_path, command, dynamic):
    with opgen.record() as calls:
        opgen.fuse(rotated)(*rotation_arguments(64, "f4"))
        opgen.fuse(pixels_to_planes)(noise((2, 1056, 3), "f4"))
        if not dynamic:
            opgen.fuse(brightness)(noise((1056, 3), "f4"))
            opgen.fuse(centred_and_rotated)(*rotation_arguments(64, "f4"))
            opgen.fuse(centred_rows)(noise((3, 40, 32), "f4"), noise(32, "f4"))
            opgen.reorder(noise((2, 3, 16, 16), "f4"), "nhwc")
    calls.save(tmp_path / "recipe.toml", ["cpu"], dynamic=dynamic)
    opgen.build(tmp_path / "recipe.toml", tmp_path / "ops.opgen")
    assert "tuples of 3" in command(f"inspect {tmp_path / 'ops.opgen'}")[1]
    status, output, _ = command(f"verify {tmp_path / 'ops.opgen'}")
    assert status == 0, output
