"""The errors that both packages export."""

from collections.abc import Iterable


class OpgenError(Exception):
    """The base of every error that opgen raises on purpose."""


class InvalidArgument(OpgenError, ValueError):
    """The call breaks a rule of the operator."""


class BadValue(InvalidArgument, RuntimeError):
    """An array holds a value that the operation does not take. PyTorch raises a `RuntimeError` for most of those."""


class BadIndex(BadValue, IndexError):
    """An index or a label is out of bounds."""


class Unimplemented(OpgenError, NotImplementedError):
    """The call makes sense, but the operator or the device does not offer it."""


class CompileError(OpgenError):
    """IREE could not compile a module."""


class KernelNotFound(OpgenError):
    """The bundle holds no kernel for the call."""


class BundleError(OpgenError):
    """The bundle is damaged, or was made for another runtime."""


class DeviceError(OpgenError):
    """The device is missing, out of memory, or failed."""


class FileError(OpgenError, OSError):
    """A file cannot be read or written."""


def suggestion(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: its likely spelling, or else every choice."""
    import difflib  # Only an error needs it, so it does not slow the start.

    choices = list(choices)
    close = difflib.get_close_matches(str(word).lower(), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def check_choice(what: str, word: object, choices: Iterable[str]) -> str:
    """Return `word` if it is one of `choices`."""
    if not isinstance(word, str) or word not in choices:
        raise InvalidArgument(f"unknown {what} {word!r}; {suggestion(word, choices)}")
    return word
