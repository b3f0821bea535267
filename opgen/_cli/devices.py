"""`opgen devices`."""

import json

from opgen_runtime._devices import list_devices
from opgen_runtime._files import replacing

from . import options


def devices(json_file: options.JsonFile = None) -> None:
    """List the devices that run here with their targets, and say why the rest do not.

    Example: opgen devices --json devices.json
    """
    listings = list_devices()
    for it in listings:
        reason = it.problem.partition("\n")[0].rstrip(": ")
        facts = f"not available: {reason}" if reason else f"{it.target:<16} {it.model}; {it.driver}"
        print(f"{it.name:<9} {facts}")
    if json_file:
        rows = [{**it._asdict(), "available": not it.problem} for it in listings]
        with replacing(json_file) as file:
            file.write(json.dumps(rows, indent=1).encode())
