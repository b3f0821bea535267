"""MLIR text and flags in, module bytes out. The one module that touches IREE's compiler."""

import atexit
import contextlib
import functools
import importlib.metadata
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple

from opgen_runtime._devices import UNNAMED_ROCM_CHIPS, Target
from opgen_runtime._errors import CompileError, InvalidArgument
from opgen_runtime._fork import no_fork

DEFAULT_TIME_LIMIT = 120.0
MAX_TIME_LIMIT = 86400

# IREE's chips with 16 lanes lack 64-bit types, which it would narrow. A scheduled kernel states its own subgroup size.
_VULKAN_CHIPS = {
    "llvmpipe": "llvmpipe",
    "nvidia": "ampere",
    "amd": "rdna2",
    "subgroup8": "llvmpipe",
    "subgroup16": "ampere",
    "subgroup32": "ampere",
    "subgroup64": "cdna1",
}
# The scheduled form starts where IREE's tensor passes end; skipping them saves two thirds of the time.
SCHEDULED_FLAGS = ("--compile-from=stream", "--iree-vm-bytecode-module-strip-source-map")
# The source is still verified as it is parsed. Doing so again after each pass takes over a quarter of the time.
UNVERIFIED_PASSES_FLAGS = ("--verify=false",)
# IREE's workers have a stack of 128 KiB, of which its compiler lets a kernel take only 32 by default.
LARGE_STACK_FLAGS = (f"--iree-llvmcpu-stack-allocation-limit={128 << 10}",)

_running: dict[subprocess.Popen, tuple[threading.Thread, str]] = {}
_stopped: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Source(NamedTuple):
    """All that decides a module, apart from the compiler's version."""

    ir: str
    flags: tuple[str, ...]


def target_flags(target: Target) -> tuple[str, ...]:
    if target.kind == "cpu":
        machine, cpu = ("aarch64", "generic") if target.arch == "aarch64" else ("x86_64", target.arch)
        return (
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={machine}-unknown-unknown-eabi-elf",
            f"--iree-llvmcpu-target-cpu={cpu}",
            "--iree-llvmcpu-debug-symbols=false",
        )
    if target.kind == "cuda":
        # IREE rejects sm_90 and sm_100. The kernels use nothing newer, and the driver translates PTX for its chip.
        return ("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80", "--iree-cuda-target-features=+ptx76")
    if target.kind == "rocm":
        device = ("--iree-hal-target-device=hip", f"--iree-rocm-target={target.arch}")
        # LLVM's pairing of scalars into vectors crashes on gfx942 where one branch of a choice is negated.
        return *(() if target.arch in UNNAMED_ROCM_CHIPS else device), "--iree-rocm-llvm-slp-vec=false"
    return "--iree-hal-target-device=vulkan", f"--iree-vulkan-target={_VULKAN_CHIPS[target.arch]}"


@functools.cache
def compiler_version() -> str:
    with no_fork:
        return importlib.metadata.version("iree-base-compiler")


@functools.cache
def _compiler() -> str:
    """The native program. Killing IREE's Python launcher would leave it running."""
    with no_fork:
        from iree.compiler.tools.binaries import find_tool  # Slow to import, and a warm cache never needs it.

    return find_tool("iree-compile")


def _time_limit() -> float:
    setting = os.environ.get("OPGEN_COMPILE_SECONDS", DEFAULT_TIME_LIMIT)
    with contextlib.suppress(ValueError):
        if 0 < float(setting) <= MAX_TIME_LIMIT:
            return float(setting)
    raise InvalidArgument(f"OPGEN_COMPILE_SECONDS is {setting!r}, but must be above 0 and at most {MAX_TIME_LIMIT}")


def _no_temporary_file(error: OSError) -> str:
    return f"cannot write a temporary file ({error.strerror}); make room, or set TMPDIR to a folder that has some"


def _failure(source: Source, command: Sequence[str], reason: str) -> CompileError:
    try:
        with tempfile.NamedTemporaryFile("w", prefix="opgen-", suffix=".mlir", delete=False, encoding="utf-8") as kept:
            kept.write(source.ir)
    except OSError as error:
        return CompileError(f"{reason}\nThe IR could not be kept: {_no_temporary_file(error)}")
    repeat = shlex.join([command[0], kept.name, *command[2:], "-o", os.devnull])
    return CompileError(f"{reason}\nThe IR is in {kept.name}. To repeat:\n  {repeat}")


def _start(command: Sequence[str], ir: str) -> subprocess.Popen:
    # From a file: a pipe would not end while a process forked meanwhile held it open.
    try:
        with no_fork, tempfile.TemporaryFile() as text:
            if threading.current_thread() in _stopped:
                raise CancelledError
            text.write(ir.encode())
            text.seek(0)
            folder = tempfile.mkdtemp(prefix="opgen-")  # IREE leaves its linker's files behind if it is killed.
            try:
                pipe, environment = subprocess.PIPE, os.environ | {"TMPDIR": folder}
                process = subprocess.Popen(command, stdin=text, stdout=pipe, stderr=pipe, env=environment)
            except OSError as error:
                os.rmdir(folder)
                raise CompileError(f"cannot start {command[0]}: {error.strerror}") from None
            _running[process] = threading.current_thread(), folder
    except OSError as error:
        raise CompileError(_no_temporary_file(error)) from None
    return process


def _end(process: subprocess.Popen) -> None:
    process.kill()
    process.wait()
    if entry := _running.get(process):
        shutil.rmtree(entry[1], ignore_errors=True)
        _running.pop(process, None)


def compile_module(source: Source) -> bytes:
    """Compile in a subprocess, since IREE can crash or run for ever."""
    # With the source on standard input no path enters the module, so equal sources give equal bytes.
    command = [_compiler(), "-", *source.flags, "--mlir-disable-threading"]
    seconds = _time_limit()
    with _start(command, source.ir) as process:
        try:
            module, messages = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            reason = f"IREE did not finish in {seconds:g} s; OPGEN_COMPILE_SECONDS sets the limit."
            raise _failure(source, command, reason) from None
        finally:
            _end(process)
    if threading.current_thread() in _stopped:
        raise CancelledError
    if process.returncode == -signal.SIGINT:  # A terminal's Ctrl-C reaches the compiler too.
        raise CompileError("IREE was interrupted")
    if process.returncode:
        first_lines = (line[:300] for line in messages.decode(errors="replace").splitlines()[:6])
        raise _failure(source, command, "\n".join([f"IREE ended with status {process.returncode}:", *first_lines]))
    return module


def stop_compilers(threads: Iterable[threading.Thread]) -> None:
    """End these threads' compilations, and let them start no more."""
    with no_fork:
        _stopped.update(threads)
        processes = [process for process, (thread, _) in _running.copy().items() if thread in _stopped]
    for process in processes:
        _end(process)


@atexit.register
def stop_other_threads_compilers() -> None:
    stop_compilers(set(threading.enumerate()) - {threading.current_thread()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)
