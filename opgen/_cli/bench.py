"""`opgen bench`."""

import json

import opgen
from opgen_runtime._bench import time_case
from opgen_runtime._files import replacing

from . import options


def bench(
    op: options.Op,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    axis: options.Axis = None,
    settings: options.Settings = None,
    device: options.Device = "cpu",
    json_file: options.JsonFile = None,
) -> None:
    """Time calls made back to back, beside a plain copy of as many bytes.

    Example: opgen bench softmax --shape 16384x4096 --dtype bf16 --device cuda
    """
    case = options.case_of(op, shape, dtype, layout, axis, settings)
    timing = time_case(opgen._operators, case, device)
    print(f"{timing.line()}  {case.flags()}")
    if json_file:
        with replacing(json_file) as file:
            file.write(json.dumps([{"case": case.entry(), "device": device, **timing._asdict()}], indent=1).encode())
