"""A fault's error reaches whoever takes a spoilt result, and nobody else."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opgen

TABLE = np.arange(160, dtype=np.float32).reshape(5, 32)
SOUND, BAD = np.array([0, -5, 4, 2]), np.array([0, 5, 4, 2])
lookup = opgen.fuse(lambda x, i: x[i].argmax(-1))


def queued(indices, device, **options):
    return lookup(opgen.asarray(TABLE, device), opgen.asarray(indices, device), **options)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_tensors_on_the_cpu_raise_at_the_call():
    with pytest.raises(opgen.BadIndex):
        queued(BAD, "cpu")


def test_threads_keep_their_own_errors(device):
    def fails(indices):
        try:
            return lookup(TABLE, indices, device=device).tolist() != [31] * 4
        except opgen.BadIndex:
            return True

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fails, [SOUND, BAD, SOUND] * 40)) == [False, True, False] * 40


@pytest.mark.parametrize(
    "take",
    [
        opgen.Tensor.numpy,
        opgen.Tensor.wait,
        lambda it: it[0].item(),
        lambda it: it[:0].numpy(),
        lambda it: np.from_dlpack(it, device="cpu"),
        lambda it: opgen.asarray(it, "cpu"),
        lambda it: in_another_thread(it.wait),
        lambda it: lookup(opgen.asarray(TABLE, it.device), it).numpy(),
    ],
)
def test_a_queued_result_raises_however_it_is_taken(gpu, take):
    before, spoilt, after = (queued(it, gpu) for it in (SOUND, BAD, SOUND))
    assert before.numpy().tolist() == after.numpy().tolist() == [31] * 4
    assert "31" not in repr(spoilt)
    for _ in range(2):
        with pytest.raises(opgen.BadIndex):
            take(spoilt)
    assert queued(SOUND, gpu).wait().numpy().tolist() == [31] * 4


def test_the_error_follows_what_is_computed_from_the_result(gpu):
    result = queued(BAD, gpu)
    for _ in range(200):  # More than the queue holds at once.
        result = opgen.transform(np.negative, result)
    with pytest.raises(opgen.BadIndex):
        in_another_thread(result.numpy)
    queued(SOUND, gpu).wait()


def test_waiting_raises_once_for_a_result_that_was_dropped(gpu):
    queued(BAD, gpu)
    sound = queued(SOUND, gpu)
    in_another_thread(sound.wait)
    with pytest.raises(opgen.BadIndex):
        sound.wait()
    sound.wait()


def test_an_output_is_sound_again_once_the_error_is_known(gpu):
    out = queued(BAD, gpu)
    with pytest.raises(opgen.BadIndex):
        queued(SOUND, gpu, out=out).numpy()
    assert queued(SOUND, gpu, out=out).numpy().tolist() == [31] * 4


def test_nothing_reaches_an_output_on_the_host(gpu):
    with pytest.raises(opgen.BadIndex):
        lookup(TABLE, BAD, out=(out := np.full(4, 7)), device=gpu)
    assert out.tolist() == [7] * 4


def test_torchs_tensors_on_the_cpu():
    torch = pytest.importorskip("torch")
    x, labels = torch.zeros(2, 3, requires_grad=True), torch.tensor([0, 3])
    with pytest.raises(opgen.BadIndex):
        opgen.torch.cross_entropy(x, labels, reduction="none")
    function = opgen.torch.fuse(lambda x, i: (x[:, i], x * 2)[1])
    with pytest.raises(opgen.BadIndex):
        function(x, labels)
    function(x, labels - 1).sum().backward()
    assert x.grad.eq(2).all()


def torch_with_a_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    return torch


def test_cuda_exports_nothing_spoilt():
    with pytest.raises(opgen.BadIndex):
        torch_with_a_gpu().from_dlpack(queued(BAD, "cuda"))


ON_THE_STREAM = """
import torch, opgen, opgen_runtime.torch._backend as backend
x, at = torch.rand(4, 32, device="cuda"), torch.tensor([0, 3, 1, 2], device="cuda")
if {captured}:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = {call}
    run = lambda: graph.replay() or y
else:
    run = lambda: {call}
print("sound", bool(run().isfinite().all()), flush=True)
at[1] = 32
print("spoilt", run().cpu())
"""


@pytest.mark.parametrize(
    ("call", "captured", "message"),
    [
        ("opgen.cross_entropy(x, at)", False, "a label is out of bounds"),
        ("opgen.fuse(lambda x, i: x[i])(x, at)", True, "an index is out of bounds"),
        ("torch.compile(lambda: x[at] * 2, backend=backend.compile_graph)()", False, "an index is out of bounds"),
    ],
)
def test_cuda_asserts_on_the_callers_stream(call, captured, message):
    torch_with_a_gpu()
    script = ON_THE_STREAM.format(call=call, captured=captured)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert "sound True" in done.stdout and "spoilt" not in done.stdout, done.stdout + done.stderr
    assert "device-side assert" in done.stderr and message in done.stdout + done.stderr


def test_cuda_lets_an_integer_be_divided_by_zero_as_eager_does():
    torch = torch_with_a_gpu()
    from opgen_runtime.torch._backend import compile_graph

    a, b = torch.tensor([7, 9], device="cuda"), torch.tensor([0, 2], device="cuda")
    assert torch.compile(lambda a, b: a // b, backend=compile_graph)(a, b).tolist()[1] == 4
