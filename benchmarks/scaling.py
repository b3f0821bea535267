"""How time and extra memory grow from a tenth of a large case to all of it."""

import argparse
import math
import tracemalloc

import opgen
from opgen_runtime._devices import get_device
from opgen_runtime._ops.cases import Case
from opgen_runtime._verify.timing import seconds_per_call, timing_arguments

CASES = [
    ({"op": "softmax", "dtype": "bf16"}, 2048, (131072,)),
    ({"op": "soft_margin_loss", "reduction": "sum"}, 182403, (4, 91)),
    ({"op": "prelu_backward", "dtype": "bf16", "layout": "nhwc"}, 128, (64, 112, 112)),
    ({"op": "top_k", "k": 50}, 1024, (128256,)),
    ({"op": "top_k", "k": 50, "axis": 0}, 2**27, ()),
    ({"op": "cumsum"}, 4096, (32000,)),
    ({"op": "cumsum"}, 2**27, ()),
]
# Their time should follow their terms. A GPU gets as many times the first extent as the last number says.
PRODUCTS = [
    ({"op": "fuse", "function": "x0 @ x1.T", "inputs": [{}, "1536x576"]}, 5120, (576,), 32),
    ({"op": "attention"}, 10240, (64,), 16),
    ({"op": "conv", "layout": "nhwc", "w": {"layout": "nhwc"}, "padding": 1}, 20, (128, 28, 28), 32),
]


def _measure(case: Case, device_name: str) -> tuple[float, int, int]:
    """Seconds a call, the workspace that it reports, and what it allocates beside its arguments."""
    device, plan = get_device(device_name), case.planned()[0]
    outs = tuple(opgen.Tensor(view, device.allocate(view.nbytes), device.name) for view in plan.outputs)
    call = case.bound(opgen._operators, timing_arguments(case, device) | {"out": outs if outs[1:] else outs[0]})
    seconds, requests, allocate = seconds_per_call(call, device), [], device.allocate
    device.allocate = lambda nbytes: requests.append(nbytes) or allocate(nbytes)
    tracemalloc.start()
    call()
    on_host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del device.allocate
    extra = sum(requests) if device.is_gpu else on_host
    return seconds, sum(opgen._operators.commands(plan, device).arenas), extra


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--products", action="store_true", help="time a product, attention and a convolution instead")
    options = parser.parse_args()
    device, is_gpu = options.device, get_device(options.device).is_gpu
    products = [(entry, full * (more if is_gpu else 1), rest) for entry, full, rest, more in PRODUCTS]
    for entry, full, rest in products if options.products else CASES:
        for share in (0.1, 0.2, 0.5, 1):
            case = Case.from_entry(entry | {"shape": [round(full * share), *rest]})
            seconds, workspace, extra = _measure(case, device)
            terms = max(math.prod(it.shape) for it in case.planned()[0].problems)
            count, unit = (terms, "a term") if options.products else (case.first.size, "an element")
            print(
                f"{case.op:17} {share:4.0%} {seconds * 1e6:9.1f} us {seconds / count * 1e12:7.2f} ps {unit}, "
                f"workspace {workspace:,} bytes, allocated {extra:,}"
            )


if __name__ == "__main__":
    main()
