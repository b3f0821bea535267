"""Keeping another library's OpenMP threads off the cores while opgen's pool runs.

After each parallel region they spin for milliseconds, and a worker of ours that shares a core with one waits for its
turn. So they are given a region in which they sleep on a semaphore.
"""

import ctypes
import functools
import operator
import os
from collections.abc import Callable
from typing import Any

_forked = False  # A child has none of its parent's OpenMP threads, and would wait for them for ever.


def _after_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def making_room(run: Callable[..., Any], user: str, thread_count: Callable[[], int]) -> Callable[..., Any]:
    """`run`, with the threads of the OpenMP runtime that the shared library `user` links to asleep."""
    library = ctypes.CDLL(user)
    # GNU's interface, which Intel's and LLVM's runtimes have too. The calling thread does not run the function.
    if not hasattr(library, "GOMP_parallel_start"):
        return run
    start, end, post = library.GOMP_parallel_start, library.GOMP_parallel_end, library.sem_post

    def with_room(*arguments: Any) -> Any:
        if _forked or (threads := thread_count()) == 1:
            return run(*arguments)
        semaphore, started = (ctypes.c_uint64 * 8)(), []  # type: ignore[var-annotated]
        library.sem_init(semaphore, 0, 0)
        # Both are lazy and native throughout, so that Ctrl-C cannot leave the region half open.
        opening = map(start, [library.sem_wait], [semaphore], [threads])
        endings: list[Callable[[], Any]] = [*[functools.partial(post, semaphore)] * (threads - 1), end]
        closing = map(operator.call, endings)
        try:
            started += opening
            return run(*arguments)
        finally:
            if started:
                started += closing

    return with_room
