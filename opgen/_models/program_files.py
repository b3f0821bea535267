"""Reading what `torch.export.save` wrote."""

import logging
import os
import re
from typing import Any

import torch
from torch.utils import _pytree as pytree

from opgen_runtime._errors import InvalidArgument


def _register_as_dict(name: str) -> None:
    """A class of results, such as one of transformers', becomes a dict anyway, so its library need not be there."""
    kind = type(name.rpartition(".")[2], (dict,), {})

    def rebuilt(values: Any, keys: list) -> dict:
        return kind(zip(keys[0] if keys and isinstance(keys[0], list) else keys, values))

    pytree.register_pytree_node(
        kind,
        lambda it: ([*it.values()], [*it]),
        rebuilt,
        serialized_type_name=name,
        flatten_with_keys_fn=lambda it: ([(pytree.MappingKey(key), each) for key, each in it.items()], [*it]),
    )


class _Reasons(logging.Handler):
    """torch logs why a file does not load, and then tries an older format."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []

    def filter(self, record: logging.LogRecord) -> bool:
        self.errors += [record.exc_info[1]] if record.exc_info and record.exc_info[1] else []
        return False


def load_exported_program(path: str | os.PathLike) -> torch.export.ExportedProgram:
    reasons, log = _Reasons(), logging.getLogger("torch.export")
    log.addFilter(reasons)
    try:
        with open(path, "rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:
        reason = str([*reasons.errors, error][0]).strip().partition("\n")[0]
        if not (unknown := re.match(r"Deserializing (\S+) in pytree is not registered", reason)):
            raise InvalidArgument(f"{path} is no file that torch.export.save wrote for this torch: {reason}") from None
    finally:
        log.removeFilter(reasons)
    _register_as_dict(unknown[1])
    return load_exported_program(path)
