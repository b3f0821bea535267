"""Writing a file whole or not at all. The path `-` is the standard stream."""

import contextlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ._errors import FileError

STANDARD_STREAM = Path("-")


def reading(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    return contextlib.nullcontext(sys.stdin.buffer) if path == STANDARD_STREAM else path.open("rb")


def is_stream(path: Path) -> bool:
    """Whether it is standard output, a pipe or a device, which are written to and never replaced."""
    is_open_already = path == STANDARD_STREAM or path.match("/dev/std*") or path.match("/dev/fd/*")
    return is_open_already or (path.exists() and not path.is_file() and not path.is_dir())


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Blame `path` for what the system refuses, be it to a draft, a lock or a folder."""
    try:
        yield
    except FileError:
        raise
    except OSError as error:
        raise FileError(error.errno, error.strerror or str(error), str(path)) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` only if the block succeeds. A link and a file's mode are kept."""
    if is_stream(path):
        # Not sys.stdout, which a command points elsewhere to keep its messages out of the file.
        with open(1, "wb", closefd=False) if path == STANDARD_STREAM else path.open("ab") as stream:
            yield stream
        return
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{real.name[-80:]}.{secrets.token_hex(4)}.part")
    try:
        with writing(path):
            with draft.open("xb") as file:
                with contextlib.suppress(FileNotFoundError):
                    shutil.copymode(real, draft)
                yield file
            os.replace(draft, real)
    finally:
        with contextlib.suppress(OSError):  # A read-only disk refuses even to remove what is not there.
            draft.unlink()
