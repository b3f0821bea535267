"""Calls that run as a library's own do: in memory from its allocator and, on a GPU, on its current stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._arrays import View, can_share
from .._devices import Cpu, Device, Launcher, Memory, Run, stream_launcher_for
from .._tensors import Array, Foreign, OpenLibrary, Tensor


def open_library(
    outputs: Sequence[View], inputs: Sequence[Array], outs: Sequence[Array | None], device: Device
) -> OpenLibrary | None:
    """The library that can hold all of a call's arrays on this device, other than NumPy's inputs."""
    arrays = [*(it for it in inputs if isinstance(it, Tensor)), *(it for it in outs if it is not None)]
    homes = {(it._library, it._device) if type(it) is Foreign else (None, None) for it in arrays}
    if len(homes) != 1 or not all(map(can_share, outputs)):
        return None
    ((library, home),) = homes
    return library if isinstance(library, OpenLibrary) and home == device.name else None


@functools.cache
def launcher_for(library: OpenLibrary, device: Device) -> Launcher:
    if isinstance(device, Cpu):
        return library.cpu_launcher(device)
    return stream_launcher_for(device, library.stream(device.name), functools.partial(library.allocate, device.name))


class LibraryCall:
    """A call that is ready for the library's arrays. All that is left is to allocate and launch."""

    def __init__(
        self, outputs: Sequence[View], launch: Run, library: OpenLibrary, device: Device, launcher: Launcher
    ) -> None:
        self.library, self.constant, self._address = library, launcher.constant, library.address
        self._allocators = [library.allocator(view, device.name) for view in outputs]
        self._launch = launch

    def run(self, inputs: Sequence[Any], outs: Sequence[Any], scalars: Sequence[Any]) -> list:
        memories: list[Memory] = []
        results: list = []
        for array in inputs:
            memories.append(array._base if type(array) is Foreign else self.constant(array))
        for allocate in self._allocators:
            out = outs[len(results)]
            if out is None:
                result = allocate()
                memories.append(self._address(result))
            else:
                result = out._array
                self.library.will_write(result)
                memories.append(out._base)
            results.append(result)
        self._launch(memories, scalars)
        return results

    def on_memories(self, memories: list[Memory], scalars: Sequence[Any], given: dict[int, Any] | None = None) -> list:
        """Run on the inputs' addresses. The results are fresh, but for those that are `given` by their places."""
        results: list = []
        for allocate in self._allocators:
            results.append(result := given[len(results)] if given and len(results) in given else allocate())
            memories.append(self._address(result))
        self._launch(memories, scalars)
        return results


class BoundCall:
    """A call on bare tensors, which returns a list of fresh ones. `Engine.bind` makes it.

    Nothing is checked: each tensor must have the shape, type, strides and device that the call was bound to.
    Any address will do. Observers and autograd hear nothing of the call.
    `unrolled` takes a function of the tensors that calls this, and gives a quicker one. See `unrolled_call`.
    """

    def __init__(
        self,
        for_offsets: Callable[[Sequence[int]], LibraryCall],
        inputs: Sequence[View | np.ndarray],
        alignment: int,
        scalars: Sequence[Any],
        unrolled: Callable[..., Callable[..., list]],
    ) -> None:
        self._constants = [(place, it) for place, it in enumerate(inputs) if isinstance(it, np.ndarray)]
        self._for_offsets = functools.lru_cache(16)(for_offsets)
        self._aligned = for_offsets([0] * len(inputs))
        self.unrolled = (lambda general, updates=(): general) if self._constants else unrolled
        self._address, self._mask, self._scalars = self._aligned.library.address, alignment - 1, tuple(scalars)

    def __call__(
        self, *tensors: Any, scalars: Sequence[Any] | None = None, given: dict[int, Any] | None = None
    ) -> list:
        """One tensor for each input that was bound as a view. `scalars` replace those that were bound.

        `given` offers inputs' memory for outputs, by the outputs' places. It is taken if all of that is aligned.
        """
        call, memories = self._aligned, [*map(self._address, tensors)]
        for address in memories:
            if address & self._mask:
                call = self._for_offsets(tuple(it & self._mask for it in memories))
                memories = [it & ~self._mask for it in memories]
                given = None if given and any(self._address(it) & self._mask for it in given.values()) else given
                break
        for place, array in self._constants:
            memories.insert(place, call.constant(array))
        return call.on_memories(memories, self._scalars if scalars is None else scalars, given)
