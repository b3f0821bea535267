"""`opgen cache`."""

import contextlib
import enum
import json
import math
from typing import Annotated

import typer

from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import replacing

from .._jit import cache as _cache
from . import options


class Action(enum.StrEnum):
    info = "info"
    path = "path"
    prune = "prune"
    clear = "clear"


def cache(
    action: Annotated[
        Action, typer.Argument(help="Describe it, print its folder, shrink it or empty it.")
    ] = Action.info,
    max_mb: Annotated[float | None, typer.Option(min=0, help="The size to prune to; by default the limit.")] = None,
    json_file: options.JsonFile = None,
) -> None:
    """Show, prune or clear the cache of compiled modules. OPGEN_CACHE_DIR moves it; OPGEN_CACHE_MB limits it.

    \b
    Examples:
      opgen cache
      opgen cache prune --max-mb 100
      opgen cache clear
    """
    folder, sizes = _cache.cache_directory(), []
    if max_mb is not None and (action is not Action.prune or not math.isfinite(max_mb)):
        raise InvalidArgument("--max-mb is a number of megabytes for opgen cache prune")
    if action in (Action.clear, Action.prune):
        limit = 0 if action is Action.clear else _cache.size_limit() if max_mb is None else int(max_mb * 1e6)
        sizes = _cache.prune(limit)
    else:
        for entry in _cache.entries():
            with contextlib.suppress(FileNotFoundError):  # Another process may be clearing it.
                sizes.append(entry.stat().st_size)
    contents = f"{len(sizes):,} module{'s' * (len(sizes) != 1)}, {sum(sizes) / 1e6:.1f} MB"
    print({"info": f"{folder}: {contents}", "path": folder}.get(action, f"{folder}: removed {contents}"))
    if json_file:
        with replacing(json_file) as file:
            file.write(json.dumps({"path": str(folder), "modules": len(sizes), "bytes": sum(sizes)}).encode())
