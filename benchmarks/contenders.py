"""Everyone who runs a case, each on its own copies of the same data."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch._dynamo
from onednn import OneDnn
from peers import numpy_peer, torch_dtype, torch_peer
from written import operands, written

import opgen
from opgen_runtime._devices import get_device
from opgen_runtime._extents import ceil_div
from opgen_runtime._ops.cases import Case, map_leaves
from opgen_runtime._ops.operators import Operators
from opgen_runtime._verify.timing import floor_bytes, timing_arguments

# Inputs take turns until this much lies between two uses of one: several times any cache.
ROTATION_BYTES = 256 << 20
MAX_COPIES = 64


class Contender(NamedTuple):
    """`call` runs on the next copy of the inputs and allocates its outputs; `wait` lets the device finish."""

    name: str
    call: Callable[[], Any]
    wait: Callable[[], object]


def _rotating(name: str, calls: Sequence[Callable[[], Any]], wait: Callable[[], object]) -> Contender:
    turns = itertools.cycle(calls)
    return Contender(name, lambda: next(turns)(), wait)


def as_torch(array: Any) -> torch.Tensor:
    return torch.from_dlpack(opgen.asarray(array)) if not isinstance(array, torch.Tensor) else array


def _arrays(case: Case, arguments: dict[str, Any]) -> list[opgen.Tensor]:
    """The arrays in the order of the operator's parameters. A peer takes a scalar gradient as one too."""
    found: list[opgen.Tensor] = []
    for value in arguments.values():
        map_leaves(lambda it: found.append(it) if isinstance(it, opgen.Tensor) else None, value)
    if isinstance(arguments.get("dy"), float):
        found.append(opgen.asarray(np.array(arguments["dy"], case.first.dtype), device=found[0].device))
    return found


def _own_copy(array: opgen.Tensor) -> torch.Tensor:
    shared = as_torch(array)
    return torch.empty_strided(
        shared.shape, shared.stride(), dtype=torch_dtype(array.dtype), device=shared.device
    ).copy_(shared)


def contenders(
    case: Case, device_name: str, engines: dict[str, Operators], peers: Sequence[str], onednn: OneDnn | None
) -> list[Contender]:
    device = get_device(device_name)
    copies = min(MAX_COPIES, ceil_div(ROTATION_BYTES, floor_bytes(case, case.planned()[0])))
    copies = max(copies, 2) if device.is_gpu else copies
    argument_sets = [timing_arguments(case, device) for _ in range(copies)]
    found = [
        _rotating(name, [case.bound(it, arguments) for arguments in argument_sets], device.synchronize)
        for name, it in engines.items()
    ]
    if "fuse" in peers:
        fused = opgen.fuse(written(case))
        calls = [functools.partial(fused, *operands(arguments)) for arguments in argument_sets]
        found.append(_rotating("fuse", calls, device.synchronize))
    if case.first.blocks:  # No peer takes a blocked array.
        return found

    def add(name: str, function: Callable[..., Any], array_sets: list[list[Any]]) -> None:
        calls = [lambda arrays=arrays: function(*arrays) for arrays in array_sets]
        found.append(_rotating(name, calls, torch.cuda.synchronize if device.is_gpu else lambda: None))

    tensor_sets = [_arrays(case, arguments) for arguments in argument_sets]
    if {"torch", "torch.compile"} & set(peers):
        for_torch = [[(_own_copy if device.is_gpu else as_torch)(it) for it in tensors] for tensors in tensor_sets]
        if "torch" in peers:
            add("torch", torch_peer(case), for_torch)
        if "torch.compile" in peers:
            torch._dynamo.config.recompile_limit = 256  # Cases share functions; past the limit torch runs eagerly.
            add("torch.compile", torch.compile(torch_peer(case), dynamic=False, fullgraph=True), for_torch)
    if not device.is_gpu:
        for_numpy = [[it.numpy() for it in tensors] for tensors in tensor_sets]
        if "numpy" in peers:
            add("numpy", numpy_peer(case), for_numpy)
        if onednn and case.op.removesuffix("_backward") in ("softmax", "log_softmax", "prelu"):
            try:
                add("onednn", onednn.peer(case, for_numpy[0]), for_numpy)
            except NotImplementedError as error:
                print(f"    {error}")
    return found


def disagreement(ours: Any, theirs: Any) -> float:
    """How far a peer's outputs are from opgen's, relative to the largest of them."""
    worst = 0.0
    for mine, other in zip(*(it if isinstance(it, tuple) else (it,) for it in (ours, theirs)), strict=True):
        a, b = (as_torch(it).reshape(-1)[:: max(1, as_torch(mine).numel() // 999_983)].double() for it in (mine, other))
        worst = max(
            worst, float((torch.where(a == b, 0, a - b).abs().max() / a.abs().max().clamp_min(1e-30)).nan_to_num(nan=1))
        )
    return worst
