"""Scenarios with threads and forks, each run in a process of its own so that a hang or a crash at exit shows.

python concurrent_calls.py SCENARIO DEVICE
"""

import atexit
import contextlib
import ctypes
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import numpy.random  # NumPy would import these two on first use, which a fork must not interrupt.
import numpy.testing
import psutil

import opgen
import opgen_runtime
from opgen_runtime._devices import Profiler, get_device, openmp_launcher
from opgen_runtime._ops import Case
from opgen_runtime._program import POOL_ELEMENTS
from opgen_runtime._program.player import MAX_REMEMBERED_CALLS

COLUMNS = 515
# The last sends a CPU's calls to its thread pool.
ROWS = (2, 9, POOL_ELEMENTS // COLUMNS + 1)


def check(seed, device="cpu"):
    """Calls with and without a workspace, on arrays and on tensors."""
    x = np.random.default_rng(seed).standard_normal((ROWS[seed % len(ROWS)], COLUMNS), np.float32)
    given = opgen.asarray(x, device=device) if seed % 2 else x
    y, loss = opgen.softmax(given, device=device), opgen.soft_margin_loss(given, given, device=device)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(-1, keepdims=True), rtol=3e-6)
    np.testing.assert_allclose(loss, np.logaddexp(0, -x * x).mean(dtype=float), rtol=3e-6)
    return seed


def threads(device):
    sys.setswitchinterval(1e-5)
    seeds = list(range(48 if device == "vulkan" else 192))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda seed: check(seed, device), seeds)) == seeds


def fork(child):
    """The child leaves through the interpreter's whole exit."""
    if (pid := os.fork()) == 0:
        child()
        sys.exit()
    return pid


def join(pids):
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * len(pids)


def check_all():
    for seed in range(6):
        check(seed)


def forks(device):
    check_all()
    kept = opgen.asarray(np.float32([[0, 0]]))

    def use_inherited_tensor():
        assert opgen.softmax(kept).numpy().tolist() == [[0.5, 0.5]]

    join([fork(it) for it in (check_all, use_inherited_tensor, lambda: None, lambda: join([fork(check_all)]))])
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(check, range(12)) == list(range(12))
    check_all()


def forks_after_a_gpu(device):
    kept = opgen.asarray(np.ones(3, np.float32), device=device)
    check(1, device)

    def child():
        check(2)
        with np.testing.assert_raises_regex(opgen.DeviceError, "spawn"):
            opgen.softmax(kept)

    join([fork(child), fork(lambda: None)])
    check(1, device)


def forks_beside_threads(device):
    """With an empty cache, the forks fall among imports, compilations, file locks and running kernels."""
    done = threading.Event()

    def work():
        while not done.is_set():
            check_all()

    with ThreadPoolExecutor(2) as pool:
        futures, children = [pool.submit(work) for _ in range(2)], []
        for number in range(8):
            time.sleep(0.005 * 2**number)
            children.append(multiprocessing.get_context("fork").Process(target=check_all))
            children[-1].start()
        for child in children:
            child.join()
        done.set()
    assert [it.result() for it in futures] == [None] * 2 and [it.exitcode for it in children] == [0] * 8


def data_loader(device):
    import torch

    x = torch.randn(4, ROWS[-1], COLUMNS)
    expected = torch.softmax(x, -1)
    torch.testing.assert_close(opgen.softmax(x[0]), expected[0])
    loader = torch.utils.data.DataLoader(
        x, batch_size=None, collate_fn=opgen.softmax, num_workers=2, multiprocessing_context="fork"
    )
    torch.testing.assert_close(torch.stack(list(loader)), expected)


def interrupts(device):
    """A timer stands in for Ctrl-C, at any point of an upload, a launch or a download."""
    x = np.zeros((ROWS[1], COLUMNS), np.float32)
    check(4, device)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sys.unraisablehook = lambda it: None  # Python drops an interrupt that falls in a finaliser.
    for seconds in np.linspace(1e-4, 2e-3, 40):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                opgen.softmax(x, device=device)
            time.sleep(0.1)
        check(4, device)


def daemons(device):
    """The process exits while they are in calls, small and large; an exit handler may still call."""
    arrays = [opgen.asarray(np.zeros((rows, COLUMNS), np.float32), device=device) for rows in (2, 4 * ROWS[-1])]
    started = threading.Barrier(len(arrays) + 1)

    def work(x):
        opgen.softmax(x)
        started.wait()
        while True:
            opgen.softmax(x).wait()

    for x in arrays:
        threading.Thread(target=work, args=(x,), daemon=True).start()
    started.wait()
    atexit.register(check, 1, device)
    time.sleep(0.05)


def on_torchs_threads(device):
    """They give the bits that opgen's own pool does, and keep their own way with subnormals."""
    import torch

    def pool_is_running():
        return any(it.read_text().startswith("iree-worker") for it in Path("/proc/self/task").glob("*/comm"))

    torch.set_num_threads(4)  # More than opgen may use.
    x = torch.randn(8 * ROWS[-1], COLUMNS)
    calls = [
        opgen.softmax,
        lambda it: opgen.soft_margin_loss(it, it),
        lambda it: opgen.transform(lambda v: v * 1e-38, it, size_limit=POOL_ELEMENTS),
    ]
    found = [call(x) for call in calls]
    assert not pool_is_running()
    assert (torch.full_like(x, 1e-38) * 0.1).view(torch.int32).all()
    for call, result in zip(calls, found):
        assert result.numpy().tobytes() == call(x.numpy()).tobytes()
    assert pool_is_running()
    older = opgen_runtime.load(Path(__file__).parents[1] / "data" / "release1" / "ops.opgen")
    assert torch.equal(older.argmax(x.bfloat16()), x.bfloat16().argmax(1))


def on_a_preloaded_runtime(linked):
    cpu, x = get_device("cpu"), np.zeros((ROWS[-1], COLUMNS), np.float32)
    run = opgen._operators.ready(
        Case.from_call("softmax", (x,), {}).planned()[0],
        cpu,
        openmp_launcher(cpu, linked, lambda: 2, Profiler(lambda: False, None)),
    )
    run([x.ctypes.data] * 2, ())
    assert np.allclose(x * COLUMNS, 1) and ctypes.c_int.in_dll(ctypes.CDLL(None), "regions").value == 1


def beside_torchs_threads(device):
    """Calls on them survive Ctrl-C, other threads and a fork."""
    import torch

    torch.set_num_threads(2)
    x = torch.zeros(ROWS[-1], COLUMNS)

    def alternate(_=None):
        assert torch.allclose(opgen.softmax(x + 1) * COLUMNS, x + 1)

    alternate()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for seconds in np.linspace(1e-5, 2e-3, 100):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            while True:
                opgen.softmax(x)
    assert torch.get_num_threads() == 2 and not ctypes.CDLL(torch._C.__file__).omp_get_level()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(alternate, range(12)))
    join([fork(lambda: opgen.softmax(x))])
    rows = x[:2]  # A daemon thread inside torch's own slicing aborts the exit, with or without opgen.
    threading.Thread(target=lambda: [opgen.softmax(rows) for _ in itertools.count()], daemon=True).start()
    time.sleep(0.05)


def growth(call, count):
    """How many bytes the process grows by over `count` calls, once its caches are full."""
    sizes, warm_up = [], 5 * MAX_REMEMBERED_CALLS
    for numbers in (range(warm_up), range(warm_up, warm_up + count)):
        for number in numbers:
            call(number)
        sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0]


def memory(device):
    x = np.ones((2, COLUMNS), np.float32)
    tensor, count = opgen.asarray(x, device=device), 5000 if device == "vulkan" else 100_000
    given = (x, tensor) if device == "cpu" else (tensor, tensor)
    assert (grown := growth(lambda number: opgen.softmax(given[number % 2]), count)) < 2**20, grown


def memory_with_changing_shapes(device, count=10_000):
    tensor = opgen.asarray(np.ones(2**18 - 1, np.float32), device=device)
    assert (grown := growth(lambda number: opgen.prelu(tensor[: 1000 + number], 0.5), int(count))) < 2**22, grown


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
