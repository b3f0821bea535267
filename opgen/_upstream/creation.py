"""Creating operators: compiled ahead in parallel, then loaded from the cache by a second engine."""

import os
from collections.abc import Callable

from opgen_runtime._devices import Device, Target
from opgen_runtime._errors import CompileError, KernelNotFound, OpgenError, Unimplemented
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Operators
from opgen_runtime._problems import Plan
from opgen_runtime._schedule import Kernel

from .._jit import Compiler, cache_directory, cached_module, in_parallel, kernel_source, lookup, size_limit

MAX_LOADED_MODULES = 256


class _FromCache(Compiler):
    """benchdnn's cache check: a kernel that is generated anew must be found in the cache."""

    def __init__(self) -> None:
        super().__init__()
        self.failures: dict[tuple[Kernel, Target], OpgenError] = {}
        self.stored_bytes = 0

    def module(self, kernel: Kernel, target: Target) -> bytes:
        if failure := self.failures.get((kernel, target)):
            raise type(failure)(*failure.args)
        source = kernel_source(kernel, target)
        if (module := lookup(source)) is not None:
            return module
        if os.access(cache_directory() / "modules", os.W_OK) and 2 * self.stored_bytes < size_limit():
            raise KernelNotFound("the second creation was not a cache hit")
        return cached_module(source)  # As upstream, the check is off if the cache cannot hold the kernels.


class Creator:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._first, self._second = Compiler(), _FromCache()
        self._known: set[tuple[Kernel, Target]] = set()
        self._waiting: list[tuple[Kernel, Target]] = []
        self._operators = Operators(self._second, device.name)

    @property
    def operators(self) -> Operators:
        """The second engine. It is replaced now and then, which frees the modules that it has loaded."""
        if sum(map(len, self._operators._loaded.values())) > MAX_LOADED_MODULES:
            self.device.synchronize()
            self._operators = Operators(self._second, self.device.name)
        return self._operators

    @property
    def kernels(self) -> int:
        return len(self._known)

    def announce(self, plan: Plan) -> str:
        """Note the plan's kernels for `compile`. Gives the name of the implementation."""
        choices = [Scheduled(problem, self._first, self.device.targets).choice for problem in plan.problems]
        for kernel, _, target in choices:
            if (kernel, target) not in self._known:
                self._known.add((kernel, target))
                self._waiting.append((kernel, target))
        return f"iree:{choices[0].kernel.schedule.mode if choices else 'empty'}"

    def compile(self, advanced: Callable[[int, int], None]) -> None:
        """The first creation. A failure is kept for the problems that need that kernel."""

        def compile_one(job: tuple[Kernel, Target]) -> int:
            try:
                return len(cached_module(kernel_source(*job)))
            except (CompileError, Unimplemented) as error:
                self._second.failures[job] = error.with_traceback(None)
                return 0

        jobs, self._waiting = self._waiting, []
        for done, (_, nbytes) in enumerate(in_parallel(compile_one, jobs), 1):
            self._second.stored_bytes += nbytes
            advanced(done, len(jobs))
