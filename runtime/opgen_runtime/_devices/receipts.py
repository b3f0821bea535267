"""Following a queued call's faults to its results, and to all that is computed from those.

An error so reaches whoever reads a spoilt array, in any thread, and nobody who reads a sound one.
"""

import collections
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._faults import CLEAR_STATUS, Fault, fault_in
from .base import Memory


class Status(NamedTuple):
    """Host memory that kernels can write, and its bytes."""

    memory: Memory
    data: np.ndarray


class _Failure:
    __slots__ = ("fault", "is_reported")

    def __init__(self, fault: Fault) -> None:
        self.fault, self.is_reported = fault, False


class Receipt:
    """What became of one call. It is pending until the device has reached `step`."""

    __slots__ = ("failure", "is_pending", "sources", "status", "step", "unreported")

    def __init__(self, status: Status | None, sources: list["Receipt"], unreported: collections.deque) -> None:
        self.status, self.sources, self.unreported = status, sources, unreported
        self.step, self.is_pending = 0, True
        self.failure: _Failure | None = None


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.unreported: collections.deque[_Failure] = collections.deque(maxlen=1024)


class Receipts:
    """Of one device, whose lock guards them. A memory's `receipt` is that of the last call that wrote it."""

    def __init__(self) -> None:
        self._spare: list[Status] = []
        self._pending: collections.deque[Receipt] = collections.deque()
        self._has_failed = False
        self._thread = _OfThread()

    @property
    def are_clear(self) -> bool:
        """Whether no memory can be spoilt."""
        return not (self._pending or self._has_failed)

    def spare_status(self) -> Status | None:
        return self._spare.pop() if self._spare else None

    def open(self, inputs: Sequence[Any], outputs: Sequence[Any], status: Status | None) -> Receipt | None:
        """For a call that is about to be queued. Once an error has been raised, writing to an array ends its own."""
        sources = []
        for memory in (*inputs, *outputs):
            if (it := memory.receipt) is not None:
                if it.is_pending or (it.failure and not (it.failure.is_reported and memory in outputs)):
                    sources.append(it)
                elif not it.failure or memory in outputs:
                    memory.receipt = None
        return Receipt(status, sources, self._thread.unreported) if status or sources else None

    def issue(self, receipt: Receipt, outputs: Sequence[Any], step: int) -> None:
        receipt.step = step
        self._pending.append(receipt)
        for memory in outputs:
            memory.receipt = receipt

    def settle(self, finished: int) -> None:
        """Read the status of each call up to a step that the device has finished."""
        while self._pending and (receipt := self._pending[0]).step <= finished:
            failures = [it.failure for it in receipt.sources if it.failure]
            if (status := receipt.status) and (data := status.data.tobytes()) != CLEAR_STATUS:
                failures.append(own := _Failure(fault_in(data)))  # type: ignore[arg-type]
                receipt.unreported.append(own)
                self._has_failed = True
            receipt.failure = min(failures, key=lambda it: it.is_reported) if failures else None
            self._pending.popleft()
            receipt.is_pending, receipt.status, receipt.sources = False, None, []
            if status:
                status.data.fill(0)
                self._spare.append(status)

    def report(self, receipt: Receipt | None, of_thread: bool) -> None:
        """Raise a settled receipt's error; or, with `of_thread`, one that this thread caused and nobody has had."""
        own, failure = self._thread.unreported, receipt.failure if receipt else None
        if failure is None and of_thread and own:
            failure = next((it for it in own if not it.is_reported), None)
        if failure is not None:
            for it in (failure, *own):
                it.is_reported = True
            own.clear()
            raise failure.fault.error(failure.fault.message)
