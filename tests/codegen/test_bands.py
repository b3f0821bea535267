"""A CPU's maps over windows, whose taps are masked loads and permutations."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from test_tiles import noise

import opgen
from opgen._jit import Compiler
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._launch import Choice
from opgen_runtime._ops import Case, Operators
from opgen_runtime._schedule import default_kernel, default_spread, geometry_of, why_invalid


class InBands(Compiler):
    """Whether or not the rules would, and with several workgroups."""

    def __init__(self, arch):
        super().__init__()
        self.target = parse_target(f"cpu:{arch}")

    def choose(self, problem, geometry, targets):
        kernel = default_kernel(problem.formula, geometry, self.target)
        kernel = kernel._replace(schedule=kernel.schedule._replace(windows=True, unroll=1))
        assert why_invalid(kernel, geometry, self.target) is None
        return Choice(kernel, default_spread(kernel, geometry, self.target)._replace(splits=3), self.target)


@pytest.fixture(params=["x86-64-v4", pytest.param("x86-64-v3", marks=pytest.mark.slow)])
def in_bands(request):
    if sys.platform != "linux" or parse_target(f"cpu:{request.param}") not in get_device("cpu").targets:
        pytest.skip(f"needs Linux on {request.param}")
    return Operators(InBands(request.param), "cpu")


def fenced(x, at_end):
    """A copy that touches a page which may not be read."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, size + mmap.PAGESIZE):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), mmap.PAGESIZE, 0) == 0
    copy = memory[mmap.PAGESIZE + (size - x.nbytes) * at_end :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def padded(x):
    return np.pad(x, ((0, 0), (2, 1), (19, 3)), constant_values=7)


def reflected(x):
    return np.pad(x, ((0, 0), (0, 0), (1, 1)), "reflect")[..., 1:] + 1


def pooled(x):
    windows = sliding_window_view(np.pad(x, ((0, 0), (1, 0), (1, 0))), (2, 2), (1, 2))[:, ::2, ::2]
    return np.maximum(np.maximum(windows[..., 0, 0], windows[..., 1, 1]), windows[..., 0, 1])


def doubled(x):
    return x[..., np.arange(2 * x.shape[-1]) // 2]


def backwards_and_far_apart(x):
    return x[:, 1:, ::-1][..., : -(-x.shape[-1] // 5)] + x[:, :-1, ::5]


def sheared(x):
    """Its places change from line to line."""
    return np.take_along_axis(x, (np.arange(x.size).reshape(x.shape) // 3) % x.shape[-1], -1)


FUNCTIONS = [padded, pooled, reflected, doubled, backwards_and_far_apart, sheared]


def check(operators, function, dtype):
    for shape in ((3, 9, 14), (2, 40, 33), (2, 35, 300), (2, 3, 2)):
        x = noise(shape, dtype) + np.array(2**40 if dtype == "i8" else 0, dtype)
        for at_end in (False, True):
            out = fenced(np.zeros_like(wanted := function(x), order="C"), at_end)
            assert np.array_equal(operators.fuse(function)(fenced(x, at_end), out=out), wanted), shape


@pytest.mark.slow_cases(but="pooled")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_taps_are_right_and_stay_in_their_array(in_bands, function):
    check(in_bands, function, "f4")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u1", "f2", "i8"])
def test_lanes_of_every_size_are_permuted(in_bands, dtype):
    check(in_bands, pooled, dtype)


@pytest.mark.no_compile
@pytest.mark.parametrize(
    "target, layout, dtype, expected",
    [
        ("x86-64-v4", "abcd", "bf16", True),
        ("x86-64-v3", "abcd", "f32", True),
        ("x86-64-v3", "abcd", "bf16", False),
        ("x86-64-v2", "abcd", "f32", False),
        ("x86-64-v4", "acdb", "f32", False),
    ],
)
def test_bands_are_for_chips_with_masks_and_lanes_with_places_of_their_own(target, layout, dtype, expected):
    entry = {"op": "conv", "shape": "2x32x20x20", "layout": layout, "dtype": dtype, "groups": 32, "padding": 1}
    problem = Case.from_entry(entry).planned()[0].problems[-1]
    kernel = default_kernel(problem.formula, geometry_of(problem), parse_target(f"cpu:{target}"))
    assert kernel.schedule.windows == expected


@pytest.mark.slow
def test_a_program_with_open_extents():
    dims = {0: opgen.Dim("n"), 1: opgen.Dim("h", min=2, max=999), 2: opgen.Dim("w", min=2, max=999)}
    program = opgen.export(pooled, (noise((4, 30, 40), "f4"),), dynamic_shapes=(dims,))
    for shape in ((1, 2, 2), (3, 21, 67), (2, 300, 4), (0, 4, 4)):
        assert np.array_equal(program(x := noise(shape, "f4")), pooled(x))
