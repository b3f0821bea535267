"""What a repeated call on 1,024 elements costs on the CPU, beside a bare IREE invoke of the same module."""

import timeit

import numpy as np
from iree import runtime as iree

import opgen
from opgen_runtime._devices import get_device
from opgen_runtime._launch import Step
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
    "transform, retraced": (lambda a, b: silu_mul(a, b), X, X),  # Calling another function has it traced each time.
}


def _bare_invoke(op: str, given: tuple):
    """Imports the arrays and calls the module, with no checks, planning or allocation."""
    plan, scalars = Case.from_call(op, given, {}).planned()
    source = opgen._operators._source
    step = Step(plan.problems[0], source, get_device("cpu").targets)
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
    for name, arguments in ARGUMENTS.items():
        op = name.partition(",")[0]
        names = {"function": getattr(opgen, op), "arguments": arguments, "bare": _bare_invoke(op, arguments)}
        timers = [timeit.Timer(statement, globals=names) for statement in ("function(*arguments)", "bare()")]
        ours, bare = np.min([[timer.timeit(CALLS) for timer in timers] for _ in range(ROUNDS)], axis=0) / CALLS
        print(f"{name:21} {ours * 1e6:5.1f} us, bare {bare * 1e6:5.1f} us: {ours / bare:.2f} times")


if __name__ == "__main__":
    main()
