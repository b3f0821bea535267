"""Threads, forks, long runs and Ctrl-C."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError
from pathlib import Path

import numpy as np
import psutil
import pytest

import opgen
from chains import through_iree
from opgen._build import worker_processes
from opgen_runtime._devices import hal

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and process groups")


@contextlib.contextmanager
def started(*arguments, **environment):
    """Python in a process group of its own, none of which outlives the block."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, *map(str, arguments)], env=os.environ | environment, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(scenario, device="cpu", **environment):
    script = Path(__file__).with_name("concurrent_calls.py")
    with started("-Wignore::DeprecationWarning", script, scenario, device, OPGEN_NUM_THREADS="2", **environment) as it:
        output = it.communicate(timeout=110)[0]
        assert (output, it.returncode) == ("", 0), output


@pytest.mark.slow_cases("vulkan")
def test_eight_threads(device):
    run("threads", device)


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux")
def test_a_parallel_call_leaves_the_callers_scheduling_as_it_was():
    before = os.sched_getscheduler(0), os.sched_getaffinity(0)
    assert opgen.softmax(np.zeros((512, 1024), np.float32))[-1, -1] == 1 / 1024
    assert (os.sched_getscheduler(0), os.sched_getaffinity(0)) == before


def test_forked_workers():
    run("forks")


def test_a_fork_after_a_gpu_keeps_the_cpu(gpu):
    run("forks_after_a_gpu", gpu)


def test_forks_beside_threads_that_compile(tmp_path):
    run("forks_beside_threads", OPGEN_CACHE_DIR=str(tmp_path))


def test_a_torch_data_loader():
    pytest.importorskip("torch")
    run("data_loader")


def test_memory_is_flat(device):
    run("memory", device)


@pytest.mark.slow
def test_memory_is_flat_with_changing_shapes():
    run("memory_with_changing_shapes")


def test_interrupted_calls_leave_the_gpu_usable(gpu):
    run("interrupts", gpu)


def test_daemon_threads_leave_the_exit_status_alone(device):
    run("daemons", device)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_torchs_tensors_are_worked_on_by_torchs_threads():
    pytest.importorskip("torch")
    run("on_torchs_threads")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_a_preloaded_openmp_runtime_is_the_one_that_is_used(tmp_path):
    """Two stand-ins: the one that a library links to, which must never be called, and the preloaded one."""
    bodies = {"linked": "__builtin_trap();", "preloaded": "regions++; work(job);"}
    for name, body in bodies.items():
        text = f"int regions; void GOMP_parallel(void (*work)(void *), void *job) {{ {body} }}"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name], input=text.encode(), check=True)
    run("on_a_preloaded_runtime", tmp_path / "linked", LD_PRELOAD=str(tmp_path / "preloaded"))


def test_calls_beside_torchs_threads():
    pytest.importorskip("torch")
    run("beside_torchs_threads")


@pytest.fixture
def on_irees_queue(gpu):
    with through_iree(gpu):
        yield


@pytest.mark.parametrize("queued", [False, True])
def test_nothing_overtakes_a_long_kernel_whose_call_was_interrupted(gpu, on_irees_queue, monkeypatch, queued):
    """Ctrl-C falls just before or just after the submission of a kernel that runs for two seconds."""
    total = opgen.asarray(np.zeros((), np.int64), device=gpu)

    def count_to(length):
        opgen.transform_reduce(
            lambda row, at: np.sin(at.astype(np.float32) + row) < 2,
            opgen.asarray(np.zeros((length, 1), np.float32), device=gpu),
            opgen.counting(2**20, dtype="s32"),
            out=total,
        )

    def seconds(length):
        start = time.perf_counter()
        count_to(length)
        total.wait()
        return time.perf_counter() - start

    def interrupted(submission, log, record, submit=hal.submit):
        is_kernel = submission.func.__name__ == "invoke"
        if queued or not is_kernel:
            submit(submission, log, record)
        if is_kernel:
            raise KeyboardInterrupt

    length = 2
    while min(seconds(length), taken := seconds(length)) < 0.1:
        length *= 4
    longer = int(length * 2 / taken) + 1
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(hal, "submit", interrupted)
        count_to(longer)
    assert total.item() == 2**20 * (longer if queued else length)


def in_group(member, leader):
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(member.pid) == leader.pid


def wait_for_a_compiler(process):
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                if child.name() == "iree-compile":
                    return child
        time.sleep(0.005)
    pytest.fail(f"no compiler was started: {process.stdout.read()}")


def compilers_of(process):
    return [it for it in psutil.process_iter(["name"]) if it.info["name"] == "iree-compile" and in_group(it, process)]


RECIPE = 'targets = ["cpu"]\n[[kernel]]\nop = "softmax"\nshape = "?x?"\ndtype = ["f32", "f16", "bf16"]\n'


@pytest.mark.slow_cases(but="verify-to|-j 2-from")
@pytest.mark.parametrize("send", ["kill", "killpg"], ids=["to the process", "from a terminal"])
@pytest.mark.parametrize("command", ["verify", "build", "build -j 2"])
def test_ctrl_c_leaves_no_compiler(tmp_path, command, send):
    recipe, bundle = tmp_path / "ops.toml", tmp_path / "ops.opgen"
    recipe.write_text(RECIPE)
    arguments = [recipe, "-o", bundle] if "build" in command else []
    folders = {"OPGEN_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
    with started("-m", "opgen", *command.split(), *arguments, **folders) as process:
        wait_for_a_compiler(process).suspend()  # It never ends unless it is killed.
        getattr(os, send)(process.pid, signal.SIGINT)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == 130 and "Traceback" not in output, output
        assert "Warning" not in output, output
        assert not compilers_of(process)
    assert {path.name for path in tmp_path.iterdir()} <= {"cache", recipe.name}


def test_a_terminated_worker_leaves_no_compiler(tmp_path):
    """A process pool terminates its other workers as soon as one has gone, which is what Ctrl-C leads to."""
    recipe, bundle = tmp_path / "ops.toml", tmp_path / "ops.opgen"
    recipe.write_text(RECIPE)
    with started("-m", "opgen", "build", "-j", 2, recipe, "-o", bundle, OPGEN_CACHE_DIR=str(tmp_path / "cache")) as it:
        compiler = wait_for_a_compiler(it)
        compiler.suspend()
        compiler.parent().terminate()
        output = it.communicate(timeout=60)[0]
        assert not compilers_of(it)
        assert it.returncode == 1 and "worker process was killed" in output and "Traceback" not in output, output
    assert not bundle.exists()


def report_a_stopped_compiler():
    raise CancelledError


def test_a_worker_that_reports_its_own_end_counts_as_killed():
    with pytest.raises(opgen.CompileError, match="worker process was killed"), worker_processes(1) as pool:
        first, *waiting = [pool.submit(report_a_stopped_compiler) for _ in range(8)]
        assert not any(it.cancel() for it in waiting)
        first.result()
