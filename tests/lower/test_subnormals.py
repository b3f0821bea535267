"""Subnormal numbers survive arithmetic, as inputs and as results."""

import ctypes
import ctypes.util
import platform
import re

import ml_dtypes
import numpy as np
import pytest

import opgen
from conftest import keeps_subnormals
from opgen._jit.cache import cached_module
from opgen._jit.forms import sources
from opgen.compile import compile_module
from opgen_runtime._devices import parse_target, spirv
from opgen_runtime._devices.vulkan_limits import preservable_widths
from opgen_runtime._graph import keeping_subnormals
from opgen_runtime._ops import Case
from opgen_runtime._verify.check import check_case
from opgen_runtime._verify.compare import compare

# Of each type, an x whose exponential is in the middle of the subnormals.
LOW = {np.float32: -95, np.float64: -725}


@pytest.fixture
def device(device):
    if not keeps_subnormals(device):
        pytest.skip("the Vulkan device cannot keep subnormals")
    return device


def assert_close(got, wanted, dtype, epsilons=10):
    info, wanted = np.finfo(dtype), np.asarray(wanted, np.longdouble)
    limit = epsilons * np.longdouble(info.eps) * abs(wanted) + 2 * np.longdouble(info.smallest_subnormal)
    assert (abs(got - wanted) <= limit).all() and np.count_nonzero(wanted.astype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "length", [2, 300_001, *(pytest.param(it, marks=pytest.mark.slow) for it in (197, 1024, 9001))]
)
def test_softmax_and_its_logarithm_keep_a_subnormal_share(device, length, dtype):
    x = np.full((2, length), -np.inf, dtype)
    x[0, [0, -1]], x[1, [0, -1]] = (LOW[dtype], 0), (0, LOW[dtype])
    share = np.exp(np.longdouble(LOW[dtype]))
    y = opgen.softmax(x, device=device)
    assert_close(y[x == LOW[dtype]], share, dtype, -LOW[dtype])
    assert not y[np.isinf(x)].any()
    assert_close(opgen.log_softmax(x, device=device)[x == 0], -share, dtype, -LOW[dtype])


def logarithm_of_softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.log(powers / powers.sum(-1, keepdims=True))


@pytest.mark.parametrize(("dtype", "low"), [(np.float32, -95), (ml_dtypes.bfloat16, -90)])
def test_the_logarithm_of_a_subnormal_share_is_finite(device, dtype, low):
    x = np.array([low, 0], dtype)
    np.testing.assert_allclose(opgen.fuse(logarithm_of_softmax)(x, device=device).astype(float), [low, 0], 1e-5)
    np.testing.assert_allclose(np.log(opgen.softmax(x, device=device).astype(float)), [low, 0], 1e-3)


def test_the_soft_margin_loss_of_a_wide_margin(device):
    x, share = np.float32([95, -95]), np.exp(np.longdouble(-95))
    assert_close(opgen.soft_margin_loss(x, np.sign(x), "none", device=device), share, np.float32, 95)
    assert_close(opgen.soft_margin_loss(x, np.sign(x), "sum", device=device), 2 * share, np.float32, 95)


def arithmetic(a, b):
    return a + b, a - b, a * 0.75, a * 2.0**100, a / b, np.sqrt(abs(a)), np.floor(a), np.sign(a), a < b, a == b


@pytest.mark.parametrize("dtype", LOW)
def test_arithmetic_on_subnormals_gives_numpys_results(device, dtype):
    counts = np.random.default_rng(0).integers(1, 2 ** np.arange(1, 25).repeat(8), (2, 192))
    a, b = (counts * np.resize([1, -1, 1], counts.shape)).astype(dtype) * np.finfo(dtype).smallest_subnormal
    for got, wanted in zip(opgen.fuse(arithmetic)(a, b, device=device), arithmetic(a, b), strict=True):
        np.testing.assert_allclose(got, wanted, 2 * np.finfo(dtype).eps * (device != "cpu"))  # For a GPU's root.


def test_the_smallest_cotangent_is_not_taken_for_zero(device):
    a, b, least = np.float32([2**100]), np.float32([2**90]), np.float32([2**-149])
    assert [it.item() for it in opgen.vjp(lambda a, b: a * b)(least, a, b, device=device)] == [2**-59, 2**-49]


def test_subnormal_rows_are_normalised(device):
    x, ones = np.float32([[-3, 1, -1, 3]]) * np.float32(2**-140), np.ones(4, np.float32)
    for norm in (opgen.rms_norm, opgen.layer_norm):
        assert_close(norm(x, ones, eps=0, device=device), np.array([[-3, 1, -1, 3]]) / np.sqrt(5), np.float32)


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.libc_ver()[0] != "glibc", reason="reads x86's register")
@pytest.mark.parametrize("flushes", [False, True])
def test_a_call_leaves_the_threads_mode_as_it_found_it(flushes):
    x, maths = np.float32([[-95, 0]] * 2), ctypes.CDLL(ctypes.util.find_library("m"))
    wanted = opgen.softmax(x)
    own, before, after = ((ctypes.c_uint32 * 8)() for _ in range(3))  # A fenv_t ends with the register.
    maths.fegetenv(own), maths.fegetenv(before)
    before[7] |= 0x8040 * flushes
    maths.fesetenv(before)
    try:
        got = opgen.softmax(x)
        maths.fegetenv(after)
    finally:
        maths.fesetenv(own)
    assert after[7] >> 6 == before[7] >> 6 and got.tobytes() == wanted.tobytes() and got.all()


def test_the_verifier_refuses_a_flushed_result_where_subnormals_are_kept():
    case, x = Case.from_entry({"op": "softmax", "shape": "2x2"}), np.float32([[-95, 0]] * 2)

    def flushing(arguments):
        y = np.asarray(case.bound(opgen._operators, arguments)())
        y[y < 1e-38] = 0

    for call, status in ((None, "passed"), (flushing, "failed")):
        assert check_case(opgen._operators, case, "cpu", data=lambda *_: x, call=call).status == status
    with keeping_subnormals(False):
        assert not compare(np.float32([[0, 1]] * 2), *case.definition.reference(x, dtypes=[x.dtype])).wrong


@pytest.mark.parametrize(
    ("name", "suffix", "wanted", "unwanted"),
    [
        ("cuda:sm_90", "ptx", r"ex2\.approx\.f32", r"\.ftz"),
        ("rocm:gfx942", "rocmasm", r"denorm_mode_32 3", r"denorm_mode_(32|16_64) [012]"),
        ("cpu:aarch64", "s", r"msr\s+FPCR", r"ldmxcsr"),
    ],
)
def test_code_for_other_machines_does_not_flush(tmp_path, name, suffix, wanted, unwanted):
    entry = {"op": "transform", "shape": "64", "function": "sqrt(exp(x0)) / floor(x0)"}
    (source,) = sources(Case.from_entry(entry), "scheduled", parse_target(name))
    dumping = f"--iree-hal-dump-executable-files-to={tmp_path}"
    compile_module(source._replace(flags=(*source.flags, dumping)))
    code = next(tmp_path.glob(f"*.{suffix}")).read_text()
    assert re.search(wanted, code) and not re.search(unwanted, code)


def test_a_vulkan_module_is_made_to_ask_for_subnormals():
    case = Case.from_entry({"op": "softmax", "shape": "2x300007"})
    module = cached_module(*sources(case, "scheduled", parse_target("vulkan:amd")))
    patched = spirv.preserving_subnormals(module, [16, 32, 64])
    assert spirv.preserving_subnormals(module, []) == module and len(patched) == len(module)
    for header in (headers := [*spirv._HEADER.finditer(patched)]):
        length = int.from_bytes(patched[header.start() - 4 : header.start()], "little")
        code = patched[header.start() :][: 4 * length]
        words, at, modes = np.frombuffer(code, "<u4").tolist(), 5, []
        while at < length:
            modes += [words[at + 3]] if words[at : at + 3 : 2] == [0x40010, 4459] else []
            at += words[at] >> 16
        assert at == length and modes == [16, 32, 64] * 2
    assert headers


@pytest.mark.parametrize(
    ("independence", "able", "asked"),
    [(1, {16, 32}, [16, 32]), (0, {16, 32}, [32]), (0, {16, 64}, [16, 64]), (2, {16, 32}, []), (2, {16, 32, 64}, None)],
)
def test_a_device_is_asked_only_for_widths_that_it_can_set_apart(independence, able, asked):
    assert sorted(preservable_widths(independence, able)) == (sorted(able) if asked is None else asked)
