import collections
import functools
import os
import re
import shlex
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

import opgen
from opgen._cli import main
from opgen_runtime.__main__ import main as runtime_main
from opgen_runtime._commands import run_and_exit
from opgen_runtime._devices import get_device

SHARED = Path(__file__).resolve().parents[2] / "shared"

# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "opgen", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def pytest_collectstart():
    """Again for each file, since importing torch's test helpers loads a profile of theirs."""
    settings.load_profile("opgen")


def pytest_itemcollected(item):
    """`slow_cases(pattern, but=pattern)` marks a sweep's cases as slow by their ids. Those that run on CUDA stay."""
    for mark in list(item.iter_markers("slow_cases")):
        name, kept = item.name.partition("[")[2].removesuffix("]"), mark.kwargs.get("but")
        is_kept = re.search(r"\bcuda\b(?!:)", name) or (kept and re.search(kept, name))
        if all(re.search(it, name) for it in mark.args) and not is_kept:
            item.add_marker("slow")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Vulkan's tests come last: once lavapipe is open, its spinning threads slow every later test."""
    items.sort(key=lambda item: "vulkan" in item.nodeid)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test marked `no_compile` fails if it, or a fixture of its, asks the compiler or the cache for a module."""

    def refuse(*arguments):
        pytest.fail("this test is marked no_compile, but it needs a compiled module")

    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("no_compile"):
            for name in ("opgen.compile._start", "opgen._jit.cache.lookup", "opgen._jit.Compiler.module"):
                patch.setattr(name, refuse)
        return (yield)


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip. pytest's own summary has one for each test."""
    reasons = (report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in collections.Counter(reasons).most_common():
        terminalreporter.write_line(f"{count} skipped: {reason}", yellow=True)


@functools.cache
def demote_spinning_threads():
    """While lavapipe is open two of IREE's threads spin, and would take half the processor from the compiler."""
    before = {thread.id: thread.user_time for thread in psutil.Process().threads()}
    time.sleep(0.5)
    for thread in psutil.Process().threads():
        if thread.user_time > before.get(thread.id, 0) + 0.03:
            os.setpriority(os.PRIO_PROCESS, thread.id, 12)


def usable(name):
    try:
        if get_device(name).targets[0].arch == "llvmpipe":
            demote_spinning_threads()
    except opgen.DeviceError:
        if name in os.environ.get("OPGEN_TEST_REQUIRE", "").split(","):
            raise
        pytest.skip(f"there is no {name} device; `opgen devices` says why")
    return name


def keeps_subnormals(name):
    return name != "vulkan" or {32, 64} <= get_device(name)._limits.subnormal_widths


@pytest.fixture(params=["cpu", "vulkan", "cuda"])
def device(request):
    """Each device that this machine has. OPGEN_TEST_REQUIRE lists those that must not be skipped."""
    return usable(request.param)


@pytest.fixture(params=["vulkan", "cuda"])
def gpu(request):
    return usable(request.param)


@pytest.fixture
def fresh_calls(monkeypatch):
    """For a test that breaks a launch on purpose: it meets no call that was prepared earlier, and leaves none."""
    monkeypatch.setattr(opgen._operators, "_calls", {})


@pytest.fixture
def shared():
    """Upstream's own test files, which are not part of the project."""
    if not SHARED.is_dir():
        pytest.skip(f"upstream's test files are not in {SHARED}")
    return SHARED


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs a command line of `opgen` or `opgen_runtime` in this process, and gives its status, output and errors."""

    def run(line, program="opgen"):
        monkeypatch.setattr(sys, "argv", [program, *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            main() if program == "opgen" else run_and_exit(runtime_main)
        return ended.value.code or 0, *capfd.readouterr()

    return run
