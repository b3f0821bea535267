"""The kernel source that compiles on first use."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from opgen_runtime._devices import Target, get_device, parse_target
from opgen_runtime._errors import DeviceError, InvalidArgument
from opgen_runtime._fork import no_fork
from opgen_runtime._launch import Choice, KernelSource
from opgen_runtime._ops import Operators
from opgen_runtime._problems import Problem
from opgen_runtime._resources import host_memory, usable_cores
from opgen_runtime._schedule import Geometry, Kernel, default_kernel, default_spread

from .._codegen import scheduled_form
from ..compile import LARGE_STACK_FLAGS, SCHEDULED_FLAGS, UNVERIFIED_PASSES_FLAGS, Source, stop_compilers, target_flags
from .cache import cached_module
from .tuning_file import keyed_anew, read_entries, tuned_choice

Job = TypeVar("Job")
Result = TypeVar("Result")

_EXAMPLE_CHIPS = {"cuda": "sm_90", "rocm": "gfx942", "vulkan": "nvidia"}
# What one compiler needs, with a worker process to feed it.
COMPILER_BYTES = 400 << 20


def resolve_target(name: str) -> Target:
    """Read a target's name. A kind of GPU without a chip means this machine's first such device."""
    kind = str(name).strip().lower()
    if kind == "gpu":
        return get_device(kind).targets[0]
    if kind not in _EXAMPLE_CHIPS:
        return parse_target(name)
    try:
        return get_device(kind).targets[0]
    except DeviceError as error:
        raise InvalidArgument(f"name the chip, as in {kind}:{_EXAMPLE_CHIPS[kind]}, since {error}") from None


def kernel_source(kernel: Kernel, target: Target) -> Source:
    flags = SCHEDULED_FLAGS + LARGE_STACK_FLAGS * (bool(kernel.tiling or kernel.head_size) and not target.is_gpu)
    flags += UNVERIFIED_PASSES_FLAGS * (target.kind != "vulkan")  # Nothing else checks SPIR-V before a driver gets it.
    with no_fork:  # Formulas, and parts of Jinja, are imported on first use.
        return Source(scheduled_form(kernel, target), target_flags(target) + flags)


class Compiler(KernelSource):
    """Reads the tuning file once, at its first choice."""

    compiles = True

    def __init__(self) -> None:
        self._modules: dict[tuple[Kernel, Target], bytes] = {}
        self._tuning: dict[str, dict] | None = None

    def choose(self, problem: Problem, geometry: Geometry, targets: Sequence[Target]) -> Choice:
        if self._tuning is None:
            self._tuning = keyed_anew(read_entries())
        if tuned := tuned_choice(self._tuning, problem.formula, geometry, targets[0]):
            return tuned
        kernel = default_kernel(problem.formula, geometry, targets[0])
        return Choice(kernel, default_spread(kernel, geometry, targets[0]), targets[0])

    def module(self, kernel: Kernel, target: Target) -> bytes:
        if (kernel, target) not in self._modules:
            self._modules[kernel, target] = cached_module(kernel_source(kernel, target))
        return self._modules[kernel, target]

    def prefetch(self, wanted: Iterable[tuple[Kernel, Target]]) -> None:
        missing = [it for it in wanted if it not in self._modules]
        if len(missing) > 1 and threading.main_thread().is_alive():  # Afterwards Python starts no pool.
            list(in_parallel(lambda it: self.module(*it), missing))


operators = Operators(Compiler())


def compiler_count() -> int:
    """How many compilers the cores keep busy, and the memory has room for."""
    return max(1, min(usable_cores(), host_memory() // COMPILER_BYTES))


def in_parallel(work: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[tuple[Job, Result]]:
    """Run jobs that mostly wait for the compiler, and yield each as it ends. Ctrl-C or an error ends them all."""
    threads: list[threading.Thread] = []
    with ThreadPoolExecutor(
        compiler_count() + 1, initializer=lambda: threads.append(threading.current_thread())
    ) as pool:
        try:
            futures = {pool.submit(work, job): job for job in jobs}
            for future in as_completed(futures):
                yield futures.pop(future), future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            stop_compilers(threads)
            raise
