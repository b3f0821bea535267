"""What a repeated call on 1,024 elements costs on the CPU, on NumPy's arrays and torch's, beside a bare IREE invoke."""

import timeit

import numpy as np
import torch
from iree import runtime as iree

import opgen
from opgen_runtime._devices import get_device
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops.cases import Case
from opgen_runtime.functions import add, add_5, silu_mul

ROUNDS, CALLS = 25, 2000
X, WEIGHT = np.linspace(-1, 1, 1024, dtype=np.float32), np.float32([0.25])
ARGUMENTS = {
    "softmax": (X,),
    "prelu": (X, WEIGHT),
    "soft_margin_loss": (X, X),
    "argmax": (X,),
    "transform, add_5": (add_5, X),
    "transform, add": (add, X, X),
    "transform, silu_mul": (silu_mul, X, X),
    "rms_norm": (X, X),
}


def _bare_invoke(op: str, given: tuple):
    """Imports the arrays and calls the module, with no checks, planning or allocation."""
    plan, scalars = Case.from_call(op, given, {}).planned()
    source = opgen._operators._source
    step = Scheduled(plan.problems[0], source, get_device("cpu").targets)
    config = iree.Config("local-sync")
    module = iree.VmModule.copy_buffer(config.vm_instance, source.module(step.choice.kernel, step.choice.target))
    context, main = (
        iree.VmContext(config.vm_instance, [*config.default_vm_modules, module]),
        module.lookup_function("main"),
    )
    arrays = [it for it in given if isinstance(it, np.ndarray)] + [np.empty(it.shape, it.dtype) for it in plan.outputs]
    numbers, allocator = step.launch.counts + step.words(scalars), config.device.allocator
    memory = int(iree.MemoryType.HOST_LOCAL) | int(iree.MemoryType.DEVICE_VISIBLE)
    usage = int(iree.BufferUsage.DEFAULT) | int(iree.BufferUsage.MAPPING)

    def invoke() -> None:
        arguments = iree.VmVariantList(len(arrays) + len(numbers))
        buffers = [allocator.import_host_allocation(array, memory, usage) for array in arrays]
        for buffer in buffers:
            arguments.push_ref(buffer)
        for number in numbers:
            arguments.push_int(number)
        context.invoke(main, arguments, iree.VmVariantList(0))

    return invoke


def main() -> None:
    print("| call, us | bare invoke | NumPy arrays | torch tensors | torch / NumPy |\n|---|--:|--:|--:|--:|")
    for name, arrays in ARGUMENTS.items():
        op, _, function = name.partition(", ")
        tensors = [torch.from_numpy(it) if isinstance(it, np.ndarray) else it for it in arrays]
        names = {"call": getattr(opgen, op), "arrays": arrays, "tensors": tensors, "bare": _bare_invoke(op, arrays)}
        timers = [timeit.Timer(statement, globals=names) for statement in ("bare()", "call(*arrays)", "call(*tensors)")]
        times = np.min([[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)], axis=0) / CALLS * 1e6
        label = f"`{op}`" + f" with `{function}`" * bool(function)
        print(f"| {label} |", *(f"{it:.1f} |" for it in times), f"{times[2] / times[1]:.2f} |")


if __name__ == "__main__":
    main()
