"""Sharing memory and keeping order with torch, CuPy and JAX on a real CUDA device."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opgen
from isolation import with_jax
from opgen_runtime._devices import get_device

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA device")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

SHAPE = (256, 1024)
# About a quarter of a millisecond: long enough for any work that does not wait to overtake the stream.
DELAY_CYCLES = 500_000
# A round's input is its number, negated, and the weight is a half: every result is exact and tells the round.
HALF = np.float32(0.5)


def softmax_data():
    x = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    return x, np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def wrong_in_rounds(numbers):
    """torch, opgen and torch again on a stream of their own, with fresh outputs and with `out=`."""
    with torch.cuda.stream(torch.cuda.Stream()):
        out, wrong = torch.zeros(SHAPE, device="cuda"), torch.zeros((), dtype=torch.int64, device="cuda")
        for number in numbers:
            torch.cuda._sleep(DELAY_CYCLES)
            x = torch.full(SHAPE, -float(number), device="cuda")
            y = opgen.prelu(x, HALF, out=out if number % 2 else None)
            x.zero_()
            if number % 3 == 0:  # The next call must then wait for this reading of `out`.
                torch.cuda._sleep(DELAY_CYCLES)
            wrong += (y != -number / 2).sum()
        return wrong.item()


def test_a_thousand_rounds_on_another_stream():
    assert wrong_in_rounds(range(1, 1001)) == 0


def test_eight_threads_with_a_stream_each():
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(wrong_in_rounds, [range(start, 801, 8) for start in range(1, 9)])) == [0] * 8


def test_a_long_kernel_ends_before_torch_reads():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.empty(2**28, device="cuda")
        for number in range(1, 21):
            assert opgen.prelu(x.fill_(-number), HALF)[-1].item() == -number / 2


def test_lent_memory_is_not_reused_while_torch_reads_it():
    x = opgen.asarray(np.full(SHAPE, -1, np.float32), device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")
        for _ in range(100):
            y = torch.from_dlpack(opgen.prelu(x, HALF))
            torch.cuda._sleep(4 * DELAY_CYCLES)
            wrong += (y != -0.5).sum()
            del y
            opgen.prelu(x, np.float32(3))
        assert wrong.item() == 0


def test_borrowed_memory_is_not_reused_while_we_read_it():
    busy = opgen.empty((2**28,), device="cuda")
    for number in range(1, 21):
        x = opgen.asarray(torch.full(SHAPE, -float(number), device="cuda"))
        for _ in range(3):
            opgen.prelu(busy, HALF, out=busy)
        y = opgen.prelu(x, HALF)
        del x
        torch.full(SHAPE, 7.0, device="cuda")
        assert (y.numpy() == -number / 2).all()


def test_the_cpu_and_cuda_do_not_mix():
    with pytest.raises(opgen.InvalidArgument, match="different devices, cpu and cuda:0"):
        opgen.prelu(torch.ones(3, device="cuda"), torch.ones(1))


def test_device_memory_is_flat():
    x, tensor = torch.ones(SHAPE, device="cuda"), opgen.asarray(np.ones(SHAPE, np.float32), device="cuda")
    allocator, held = get_device("cuda").queue._allocator, []
    for count in (512, 5000):
        for number in range(count):
            opgen.prelu(x[: 1 + number % 256], HALF)
            torch.from_dlpack(opgen.prelu(opgen.asarray(x), HALF))
            opgen.prelu(tensor[: 1 + number % 256], HALF)
        tensor.wait()
        ours = allocator.statistics["device_bytes_allocated"] - allocator.statistics["device_bytes_freed"]
        held.append((ours, torch.cuda.memory_allocated()))
    assert held[1][0] <= held[0][0] and held[1][1] <= held[0][1]


def test_cupy_arrays_make_the_round_trip():
    cupy, (values, expected) = pytest.importorskip("cupy"), softmax_data()
    x = cupy.asarray(values)
    for view in (x, x[1:, 3::2], x.T):
        back = cupy.from_dlpack(opgen.asarray(view))
        assert (back.data.ptr, back.shape, back.strides) == (view.data.ptr, view.shape, view.strides)
    y = opgen.softmax(x[::-1])
    assert isinstance(y, cupy.ndarray)
    np.testing.assert_allclose(y.get(), expected[::-1], rtol=3e-6)
    assert opgen.softmax(x, out=x) is x
    np.testing.assert_allclose(x.get(), expected, rtol=3e-6)


def test_cupy_rounds_on_another_stream():
    cupy, stream = pytest.importorskip("cupy"), torch.cuda.Stream()
    with torch.cuda.stream(stream), cupy.cuda.ExternalStream(stream.cuda_stream):
        x, results = cupy.empty(SHAPE, np.float32), []
        for number in range(1, 201):
            torch.cuda._sleep(DELAY_CYCLES)
            x.fill(-number)
            y = opgen.prelu(x, HALF)
            torch.cuda._sleep(DELAY_CYCLES)
            results.append((y == -number / 2).all())
            del y
        assert all(map(bool, results))


def test_jax_arrays_make_the_round_trip():
    with_jax(round_trip_of_jax_arrays)


def round_trip_of_jax_arrays():
    jax, (values, expected) = pytest.importorskip("jax"), softmax_data()
    x = jax.numpy.asarray(values)
    tensor = opgen.asarray(x)
    assert tensor.device == "cuda:0"
    assert jax.numpy.from_dlpack(tensor).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    y = opgen.softmax(x)
    assert isinstance(y, jax.Array) and y.devices() == x.devices()
    np.testing.assert_allclose(y, expected, rtol=3e-6)
    big = jax.numpy.ones(2**26)
    for number in range(1, 21):
        assert float(opgen.prelu(big * -float(number), HALF)[-1]) == -number / 2
    with pytest.raises(opgen.InvalidArgument, match="read-only"):
        opgen.softmax(x, out=x)
