"""Replaying compiled graphs as CUDA graphs, in the memory pools that torch manages for Inductor's."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends import cudagraphs
from torch._inductor import cudagraph_trees
from torch._inductor.utils import count_tangents
from torch.fx import GraphModule

from .values import tensors_of

Run = Callable[[list], Any]


class CudaGraphs:
    """For one forward graph and its backward graph, which is captured only if that one was."""

    def __init__(self) -> None:
        self._device: int | None = None

    def captured(self, run: Run, module: GraphModule, inputs: Sequence[Any], kind: str) -> Run:
        on_gpu = any(it.is_cuda for node in module.graph.nodes for it in tensors_of(node))
        if not on_gpu or (kind == "backward" and self._device is None):
            return run
        if reason := cudagraphs.check_for_skip(module, 0):
            warnings.warn(f"opgen runs a {kind} graph without CUDA graphs: {reason}", stacklevel=2)
            return self._after_captured(run) if kind == "backward" else run
        self._device = cudagraphs.get_device_index(module)
        metadata = torch._guards.TracingContext.get().fw_metadata
        return cudagraph_trees.cudagraphify_impl(
            run,
            [0 if isinstance(it, torch.SymInt) else it for it in inputs],
            range(count_tangents(module)) if kind == "backward" else metadata.static_input_indices,  # type: ignore[union-attr]
            device_index=self._device,
            is_backward=kind == "backward",
            is_inference=kind == "inference",
            stack_traces=cudagraphs.get_stack_traces(module),
            placeholders=cudagraphs.get_placeholder_info(module.graph),
        )

    def _after_captured(self, run: Run) -> Run:
        def backward(inputs: list) -> Any:
            """The pools must hear that the forward graph's saved tensors are spent."""
            if manager := cudagraph_trees.get_manager(self._device, create_if_none_exists=False):  # type: ignore[arg-type]
                manager.set_to_running_backward()
            return run(inputs)

        return backward
