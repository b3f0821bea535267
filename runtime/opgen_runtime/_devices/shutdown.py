"""Python ends a daemon thread by unwinding its stack, which aborts the process if IREE or torch is on that stack.

So at exit such threads finish their native calls, and start no more.
"""

import atexit
import sys
import threading
import time

# The modules that call C++ code which lets other threads run.
_NATIVE_CALLERS = ("._devices.hal", "._tensors.torch_library")

begun = False
_exiting_thread = 0


def stop_other_thread() -> None:
    """Never returns, except to the thread that is shutting Python down."""
    if threading.get_ident() != _exiting_thread:
        threading.Event().wait()


def _others_are_in_native_code() -> bool:
    frames = (frame for thread, frame in sys._current_frames().items() if thread != _exiting_thread)
    return any(str(frame.f_globals.get("__name__")).endswith(_NATIVE_CALLERS) for frame in frames)


class _Last:
    """`atexit` drops its arguments after every handler has run, and those may still need the other threads."""

    def __del__(self) -> None:
        global begun, _exiting_thread
        if sys._getframe().f_back is not None:  # No exit: multiprocessing has cleared the handlers in a new worker.
            return
        _exiting_thread, begun = threading.get_ident(), True
        while _others_are_in_native_code():
            time.sleep(0.001)


atexit.register(id, _Last())
