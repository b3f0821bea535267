"""How both command lines end."""

import contextlib
import io
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from .._errors import BundleError, InvalidArgument, OpgenError, Unimplemented

INTERRUPTED = 130


def reporting_errors(command: Callable[[], int | None]) -> int:
    """Run a command, and turn its errors into a message and an exit status."""
    try:
        with contextlib.redirect_stdout(sys.stdout):  # Undoes what `output_path` does.
            return command() or 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the final flush fails again.
        return 1
    except OSError as error:
        message, status = f"{error.filename}: {error.strerror}" if error.filename else str(error), 2
    except MemoryError as error:
        message, status = f"not enough memory: {error}", 1
    except OpgenError as error:
        message, status = (str(error), 2 if isinstance(error, InvalidArgument | Unimplemented | BundleError) else 1)
    print(f"error: {message}", file=sys.stderr)
    return status


def run_and_exit(command: Callable[[], int | None], on_interrupt: Callable[[], None] = lambda: None) -> NoReturn:
    """After Ctrl-C, leave at once: Python's own exit would wait for every thread to finish its work."""
    status: str | int | None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a letter of a name.
    try:
        status = reporting_errors(command)
    except SystemExit as ended:
        status = ended.code
    if status != INTERRUPTED:
        sys.exit(status)
    on_interrupt()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(INTERRUPTED)
