"""Worker processes that end, with their compilers, as soon as their work is no longer wanted."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any

from opgen_runtime._errors import CompileError

from ..compile import stop_other_threads_compilers


class _DeafProcess(SpawnProcess):
    """It inherits a blocked SIGINT, so that a terminal's Ctrl-C is the parent's affair even while it starts."""

    def start(self) -> None:
        if not hasattr(signal, "pthread_sigmask"):
            return super().start()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Context(SpawnContext):
    Process = _DeafProcess  # type: ignore[assignment]


class _Pool(ProcessPoolExecutor):
    """Its jobs end with its workers, and cannot be cancelled: Python 3.11 trips over those when a pool breaks."""

    def submit(self, /, *arguments: Any, **keywords: Any) -> Future:
        future = super().submit(*arguments, **keywords)
        future.cancel = lambda: False  # type: ignore[method-assign]
        return future


def _end_with(lifeline: Connection) -> None:
    # A pool that has lost one worker terminates the rest, which must still end their compilers.
    terminated, alive = multiprocessing.Pipe(duplex=False)
    signal.signal(signal.SIGTERM, lambda *_: alive.close())

    def watch() -> None:
        wait([lifeline, terminated])
        stop_other_threads_compilers()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def worker_processes(count: int) -> Iterator[Executor]:
    """The workers watch a pipe, which closes when the block fails or this process is killed."""
    theirs, ours = multiprocessing.Pipe(duplex=False)
    with theirs, ours, _Pool(count, _Context(), _end_with, (theirs,)) as pool:
        try:
            yield pool
        except BaseException as error:
            ours.close()
            # A worker that is ending may still report its stopped compiler.
            if isinstance(error, BrokenExecutor | CancelledError):
                raise CompileError("a worker process was killed; if memory ran out, lower --jobs") from None
            raise
