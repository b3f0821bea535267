"""`opgen cache`."""

import contextlib
import enum
import json
from typing import Annotated

import typer

from opgen_runtime._files import replacing

from .. import _cache
from . import options


class Action(enum.StrEnum):
    info = "info"
    path = "path"
    clear = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="Describe it, print its folder, or empty it.")] = Action.info,
    json_file: options.JsonFile = None,
) -> None:
    """Show or clear the cache of compiled modules. OPGEN_CACHE_DIR moves it.

    \b
    Examples:
      opgen cache
      opgen cache clear
    """
    folder, sizes = _cache.cache_directory(), []
    for entry in _cache.entries():
        with contextlib.suppress(FileNotFoundError):  # Another process may be clearing too.
            sizes.append(entry.stat().st_size)
            if action is Action.clear:
                entry.unlink()
    contents = f"{len(sizes):,} module{'s' * (len(sizes) != 1)}, {sum(sizes) / 1e6:.1f} MB"
    lines = {"info": f"{folder}: {contents}", "path": str(folder), "clear": f"{folder}: removed {contents}"}
    print(lines[action])
    if json_file:
        with replacing(json_file) as file:
            file.write(json.dumps({"path": str(folder), "modules": len(sizes), "bytes": sum(sizes)}).encode())
