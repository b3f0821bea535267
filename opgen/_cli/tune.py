"""`opgen tune`."""

from .._jit import Compiler, tuning_path
from .._tune import tune as tune_case
from . import options


def tune(
    op: options.Op,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    layout: options.Layout = None,
    axis: options.Axis = None,
    settings: options.Settings = None,
    device: options.Device = "cpu",
) -> None:
    """Time candidate schedules, and store the fastest that verifies for later calls and builds.

    Example: opgen tune softmax --shape 4096x8192 --axis 0 --device cuda
    """
    case = options.case_of(op, shape, dtype, layout, axis, settings)
    for choice, seconds, default_seconds, tried, rejected in tune_case(case, device, Compiler()):
        print(f"{seconds * 1e6:.1f} us, against {default_seconds * 1e6:.1f} us by default")
        print(f"{choice.kernel.schedule}, {choice.spread}")
        print(f"{tried} candidates; {rejected} faster ones failed verification")
    print(f"stored in {tuning_path()}")
