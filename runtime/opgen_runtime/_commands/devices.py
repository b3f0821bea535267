"""The `devices` command of both command lines."""

import json
from pathlib import Path

from .._devices import list_devices
from .._files import replacing


def show_devices(json_file: Path | None = None) -> None:
    listings = list_devices()
    for it in listings:
        reason = it.problem.partition("\n")[0].rstrip(": ")
        facts = f"not available: {reason}" if reason else f"{it.target:<16} {it.model}; {it.driver}"
        print(f"{it.name:<9} {facts}")
    if json_file:
        rows = [{**it._asdict(), "available": not it.problem} for it in listings]
        with replacing(json_file) as file:
            file.write(json.dumps(rows, indent=1).encode())
