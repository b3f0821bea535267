"""`opgen devices`."""

from opgen_runtime._commands import show_devices

from . import options


def devices(json_file: options.JsonFile = None) -> None:
    """List the devices that run here with their targets, and say why the rest do not.

    Example: opgen devices --json devices.json
    """
    show_devices(json_file)
