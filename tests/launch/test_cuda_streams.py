"""Launching on torch's and CuPy's own streams, on a real CUDA device."""

import functools
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opgen
import opgen_runtime
from chains import through_iree
from opgen_runtime._arrays import DTYPES, dense, frozen
from opgen_runtime._devices import get_device, launches
from opgen_runtime._launch import make_plan
from opgen_runtime._program.library_call import launcher_for
from opgen_runtime._tensors import Tensor, library_named, view_of_array
from opgen_runtime._verify.suites import suite_checks

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no CUDA device")

LONG_ROWS = (2, 300007)  # A split reduction: two dispatches and a workspace.
SUITES = ("quick", "types", "softmax", "prelu", "soft-margin-loss", "reduce-extreme", "transform", "top-k", "cumsum")


def randn(*shape):
    return torch.randn(shape, device="cuda")


class Twice(type(opgen._operators)):
    """Runs each call on tensors through IREE, and on copies of their whole buffers through torch's stream."""

    compared = 0

    def call(self, rule, options, inputs, outs, device, scalars=()):
        if not all(type(it) is Tensor and it.device == "cuda:0" for it in (*inputs, *outs)):
            return super().call(rule, options, inputs, outs, device, scalars)

        def whole(memory):
            return torch.from_dlpack(Tensor(dense((memory.buffer.byte_length(),), DTYPES["u8"]), memory, "cuda:0"))

        copies = {it._memory: whole(it._memory).clone() for it in (*inputs, *outs)}
        torch.cuda.synchronize()
        results = super().call(rule, options, inputs, outs, device, scalars)
        plan = make_plan(rule, options, tuple(map(view_of_array, inputs)), tuple(map(view_of_array, outs)))
        launcher = launcher_for(library_named("torch"), gpu := get_device("cuda:0"))
        run = self.ready(plan, gpu, launcher)
        run([copies[it._memory].data_ptr() for it in (*inputs, *outs)], scalars)
        assert all(torch.equal(whole(memory), copy) for memory, copy in copies.items())
        self.compared += 1
        return results


@pytest.mark.parametrize("part", range(4))
@pytest.mark.parametrize("suite", SUITES)
def test_the_suites_give_the_same_bits_through_both_launchers(suite, part):
    """OPGEN_TEST_SAMPLE is how many checks of each suite run, evenly spread among those of under 256 MiB."""
    checks = [it for it in suite_checks(suite, "cuda") if it.nbytes < 2**28]
    operators = Twice(opgen._operators._source)
    chosen = checks[:: max(1, len(checks) // int(os.environ.get("OPGEN_TEST_SAMPLE", "24")))][part::4]
    with through_iree("cuda"):
        outcomes = [check.run(operators, "cuda:0", 0) for check in chosen]
    assert [it for it in outcomes if it.status == "failed"] == []
    assert operators.compared > 0
    print(f"{suite}: {len(chosen)} of {len(checks)} checks, {operators.compared} calls compared")


def test_a_thousand_mixed_calls_on_two_streams_never_synchronise():
    streams, weights = [torch.cuda.Stream(), torch.cuda.Stream()], randn(1024)

    def rounds(count):
        for number in range(count):
            with torch.cuda.stream(streams[number % 2]):
                torch.cuda._sleep(100_000)
                # No input outlives its call, so torch hands its memory to the next.
                y = opgen.prelu(torch.full((64, 1024), -number - 1.0, device="cuda"), 0.5)
                wrong = (y != (-number - 1) / 2).sum()
                wrong += (opgen.max(torch.full(LONG_ROWS, number + 0.0, device="cuda")).values != number).sum()
                wrong += ((opgen.rms_norm(y * 2, weights) + weights).abs() > 1e-4).sum()
                y = opgen.torch.softmax(torch.full_like(y, number))
                totals[number % 2] += wrong + (y != 1 / 1024).sum()

    totals = torch.zeros(2, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    rounds(2)
    with torch.profiler.profile() as profile, torch.profiler.record_function("rounds"):
        rounds(250)
    events = profile.events()
    block = next(it.time_range for it in events if it.name == "rounds" and it.device_type.name == "CPU")
    names = [it.name for it in events if block.start <= it.time_range.start <= block.end]
    assert names.count("cuLaunchKernel") >= 1000
    assert [name for name in names if "synchronize" in name.lower() or "memcpy" in name.lower()] == []
    torch.cuda.synchronize()
    assert totals.tolist() == [0, 0]


def total(*values):
    return sum(values[1:], values[0])


def test_a_captured_graph_replays_on_new_data():
    """Nothing is warmed up: the kernels load, and the constants arrive, during the capture."""
    x, parts, out = randn(*LONG_ROWS), randn(16, 6, 9, 7), randn(*LONG_ROWS)
    weights = frozen(np.linspace(1, 2, LONG_ROWS[1], dtype=np.float32))
    operators = type(opgen._operators)(opgen._operators._source)

    def calls(ops, array=lambda it: it):
        return [
            ops.softmax(array(x)),
            ops.prelu(array(x), 0.375, out=array(out)),
            *ops.rms_norm_backward(array(x), weights, array(x)),
            ops.transform(total, *(array(it[::2, ::2, ::2]) for it in parts)),  # A table, and packed inputs.
        ]

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = calls(operators)
    for number in range(300):  # These push the graph's constants out of every cache.
        operators.prelu(parts, float(number))
    for _ in range(3):
        x.normal_(), parts.normal_()
        graph.replay()
        replayed = [it.clone() for it in results]
        torch.testing.assert_close(replayed[0], x.softmax(-1), rtol=1e-5, atol=0)
        assert all(map(torch.equal, replayed, map(torch.from_dlpack, calls(operators, opgen.asarray))))


def test_a_fused_function_with_a_captured_table_is_captured_too():
    table, x = np.linspace(1, 2, 4096, dtype=np.float32), randn(8, 4096)
    fused = opgen.fuse(lambda v: v * table - v.mean(-1, keepdims=True))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fused(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x * x.new_tensor(table) - x.mean(-1, keepdim=True))
    assert torch.equal(fused(x), y)


def test_collecting_an_engine_during_a_capture_spoils_nothing():
    x, operators = randn(8, 128), type(opgen._operators)(opgen._operators._source)
    operators.softmax(opgen.asarray(x)).wait()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del operators
        gc.collect()
        y = opgen.softmax(x)
    graph.replay()
    torch.testing.assert_close(y, x.softmax(-1))


def test_a_process_whose_first_call_is_captured():
    script = """
import torch, opgen
x = torch.zeros(8, 128, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y = opgen.softmax(x)
x.normal_()
graph.replay()
torch.testing.assert_close(y, x.softmax(-1))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_call_that_must_wait_is_refused_in_a_capture_and_spoils_nothing():
    x = randn(8, 128)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for waiting in (lambda: opgen.softmax(x, out=np.empty((8, 128), np.float32)), lambda: opgen.asarray(x)):
            with pytest.raises(opgen.DeviceError, match="capture of a graph"):
                waiting()
        y = opgen.prepare("softmax", x, out=x, device="cuda")(x)
    graph.replay()
    torch.testing.assert_close(y, x.softmax(-1))


def test_reduce_overhead_records_the_custom_ops():
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    scale = opgen.torch.elementwise(lambda v: v * 3)
    compiled = torch.compile(lambda v: scale(opgen.torch.softmax(v)), mode="reduce-overhead", fullgraph=True)
    skipped = counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        x = randn(*LONG_ROWS)
        torch.testing.assert_close(compiled(x), 3 * x.softmax(-1), rtol=1e-5, atol=0)
    assert counters["inductor"]["cudagraph_skips"] == skipped and get_manager(0).path_state.name == "EXECUTION"


def test_a_bundle_of_format_1_runs_on_the_stream():
    ops = opgen_runtime.load(Path(__file__).parents[1] / "data" / "format1.opgen")
    x, z, whole = randn(21, 40), randn(100003), torch.arange(1001, dtype=torch.int16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [ops.softmax(x[:, ::3]), *ops.max(x.half(), axis=0), ops.soft_margin_loss(z, z)]
        results.append(ops.transform(lambda a, b: a * 3 - b, whole, whole))
    x.normal_(), z.normal_()
    graph.replay()
    expected = [x[:, ::3].softmax(-1), *x.half().max(0), torch.nn.functional.soft_margin_loss(z, z), 2 * whole]
    torch.testing.assert_close(results, expected)


def test_the_two_launchers_stay_in_order():
    x = torch.empty(2**27, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for number in range(1, 11):
            shared = opgen.asarray(x.fill_(-1024.0 * number))
            for _ in range(5):
                torch.cuda._sleep(500_000)
                opgen.prelu(x, 0.5, out=x)
                opgen.transform(lambda v: v - 1, shared, out=shared)
            expected = functools.reduce(lambda v, _: v / 2 - 1, range(5), -1024.0 * number) / 2
            opgen.prelu(x, 0.5, out=x)
            assert shared[-1].item() == shared[0].item() == expected


def test_running_out_of_memory_is_torchs_error():
    with pytest.raises(torch.OutOfMemoryError):
        opgen.prelu(randn(1).expand(2**40), 0.5)
    assert opgen.prelu(-torch.ones(1, device="cuda"), 0.5).item() == -0.5


def test_a_failed_launch_gives_the_drivers_reason(monkeypatch):
    def too_large(module, read=launches.read_exports):
        return [it._replace(block=(4096, 1, 1)) for it in read(module)]

    x = randn(8, 128)
    with monkeypatch.context() as patch, torch.cuda.stream(stream := torch.cuda.Stream()):
        patch.setattr(launches, "read_exports", too_large)
        patch.setattr(launches, "load_kernels", launches.load_kernels.__wrapped__)
        with pytest.raises(opgen.DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
            type(opgen._operators)(opgen._operators._source).softmax(x)
        assert torch.cuda.current_stream() == stream
    torch.testing.assert_close(opgen.softmax(x), x.softmax(-1))


def test_a_call_runs_on_its_arrays_device_whichever_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    x = torch.randn(LONG_ROWS, device="cuda:1")
    torch.testing.assert_close(opgen.softmax(x), x.softmax(-1))
    assert torch.cuda.current_device() == 0


def test_cupy_captures_a_call():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros((8, 128), np.float32)
        stream.begin_capture()
        y = opgen.prelu(x[::-1, 1:], 0.5)
        graph = stream.end_capture()
        x[...] = -cupy.arange(8)[:, None]
        graph.launch()
        assert bool((y == x[::-1, 1:] / 2).all())
