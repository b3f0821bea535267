"""Processes that compile side by side and take turns at timing. A case that fails, crashes or hangs costs no other."""

import contextlib
import functools
import multiprocessing
import queue
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

Work = Callable[[], Any]

_prepared: dict[int, Work] = {}


class Failure(NamedTuple):
    reason: str


def reason_of(error: Exception) -> str:
    """On one line. The whole traceback goes to standard error."""
    traceback.print_exception(error)
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _guarded(work: Work, limit: int) -> Any:
    signal.alarm(limit)  # It ends the process, even inside a driver.
    try:
        return work()
    except Exception as error:
        return Failure(reason_of(error))
    finally:
        signal.alarm(0)


class Worker(contextlib.AbstractContextManager):
    """After a failure it gets a new process, since a kernel's fault spoils all later calls of CUDA."""

    def __init__(self, limit: int = 0) -> None:
        """A call may take `limit` seconds, unless that is 0."""
        self._limit, self._process = limit, None

    def call(self, work: Work) -> Any:
        """Gives what `work` does, or a `Failure`."""
        multiprocessing.set_forkserver_preload(["torch"])
        self._process = self._process or ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))
        try:
            result = self._process.submit(_guarded, work, self._limit).result()
        except BrokenExecutor:
            result = Failure("its process crashed" + f", or took over {self._limit} s" * bool(self._limit))
        if isinstance(result, Failure):
            self.__exit__()
        return result

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.shutdown()
        self._process = None


@contextlib.contextmanager
def _shared_out(works: Sequence[Work], jobs: int, limit: int) -> Iterator[list[tuple[Worker, Any]]]:
    idle: queue.Queue[Worker] = queue.Queue()

    def run(work: Work) -> tuple[Worker, Any]:
        worker = idle.get()
        try:
            return worker, worker.call(work)
        finally:
            idle.put(worker)

    with contextlib.ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(Worker(limit)))
        with ThreadPoolExecutor(jobs) as threads:
            done = [*threads.map(run, works)]
        yield done


def side_by_side(works: Sequence[Work], jobs: int, limit: int = 0) -> list[Any]:
    with _shared_out(works, jobs, limit) as done:
        return [result for _, result in done]


def _prepare(number: int, preparation: Work) -> None:
    if number not in _prepared:
        _prepared[number] = preparation()


def _finish(number: int, preparation: Work) -> Any:
    _prepare(number, preparation)  # Again, if a neighbour's failure has ended its process.
    return _prepared.pop(number)()


def in_turns(preparations: Sequence[Callable[[], Work]], jobs: int, limit: int = 0) -> Iterator[Any]:
    """Each preparation gives the work to time. When all have ended, that runs alone, in the process that has it."""
    works = [functools.partial(_prepare, *it) for it in enumerate(preparations)]
    # One process gains nothing by holding them all at once.
    with _shared_out(works if jobs > 1 else [tuple] * len(works), jobs, limit) as done:
        for number, (worker, failure) in enumerate(done):
            yield failure or worker.call(functools.partial(_finish, number, preparations[number]))
