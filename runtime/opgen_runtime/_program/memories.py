"""What outlasts a call: the weights, which programs only read, and the state, which they change in place."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._arrays import size_text
from .._devices import Device, Launcher, Memory, Run
from .._errors import DeviceError, InvalidArgument

_ZEROS_BYTES = 4 << 20


def _as_seen_by(launcher: Launcher, device: Device, memory: Memory) -> Memory:
    return memory if device.is_gpu and launcher is device else device.share(memory)


class Weights:
    """Each goes to a device once, for all the programs that share it. `read` gives a weight's bytes."""

    def __init__(self, sizes: Mapping[str, int], read: Callable[[str], np.ndarray]) -> None:
        self.sizes, self.read = sizes, read
        self._memories: dict[tuple[str, Device], Memory] = {}
        self._lock = threading.Lock()

    def load(self, names: Iterable[str], device: Device) -> None:
        """All of them, or none."""
        if missing := [it for it in names if (it, device) not in self._memories]:
            with self._lock:
                keys = (key for it in missing if (key := (it, device)) not in self._memories)
                self._memories |= {key: device.upload(self.read(key[0])) for key in keys}

    def on(self, name: str, device: Device, launcher: Launcher) -> Memory:
        return _as_seen_by(launcher, device, self._memories[name, device])


class StateArray(NamedTuple):
    """It starts as the weight of the name `initial`, or else as zeros."""

    nbytes: int
    initial: str | None


class State:
    """One copy of the arrays that programs change. Between resets it is on the device of its first call."""

    def __init__(self, arrays: Mapping[str, StateArray], weights: Weights) -> None:
        self.arrays, self.weights = arrays, weights
        self._memories: dict[Device, dict[str, Memory]] = {}
        self._home: Device | None = None
        self._lock = threading.RLock()

    def _restore(self, memories: Mapping[str, Memory], device: Device) -> None:
        zeros = device.upload(np.zeros(min(_ZEROS_BYTES, max(it.nbytes for it in self.arrays.values())), np.uint8))
        for name, memory in memories.items():
            nbytes, initial = self.arrays[name]
            if initial is not None:
                self.weights.load([initial], device)
                device.copy(self.weights.on(initial, device, device), 0, memory, 0, nbytes)
            for at in range(0, nbytes * (initial is None), _ZEROS_BYTES):
                device.copy(zeros, 0, memory, at, min(_ZEROS_BYTES, nbytes - at))

    def load(self, names: Iterable[str], device: Device) -> None:
        """The weights and the arrays of state that have these names."""
        names = [*names]
        own = [it for it in names if it in self.arrays]
        needed = sum(self.arrays[it].nbytes if it in self.arrays else self.weights.sizes[it] for it in names)
        try:
            if device.is_gpu and needed > device.memory_bytes:
                raise DeviceError("it cannot fit")
            self.weights.load([it for it in names if it not in self.arrays], device)
            with self._lock:
                memories = self._memories.setdefault(device, {})
                if fresh := {it: device.allocate(self.arrays[it].nbytes) for it in own if it not in memories}:
                    self._restore(fresh, device)
                    memories |= fresh
        except (DeviceError, MemoryError) as error:
            raise DeviceError(
                f"the model's weights and state take {size_text(needed)}, and {device.name} has "
                f"{size_text(device.memory_bytes)} in all; export it with dtype=, or use another device: {error}"
            ) from None

    def on(self, name: str, device: Device, launcher: Launcher) -> Memory:
        """A weight or an array of state, once it is loaded."""
        if name not in self.arrays:
            return self.weights.on(name, device, launcher)
        memory = self._memories[device][name]
        if device.is_gpu and launcher is not device and memory.address is None:
            device.synchronize()  # Until now, no other library's stream had to wait for work on it.
        return _as_seen_by(launcher, device, memory)

    def in_turn(self, run: Run, device: Device) -> Run:
        """`run` for a call that uses the state. Threads take turns."""

        def run_alone(memories: list[Memory], scalars: Any) -> None:
            with self._lock:
                if self._home not in (None, device):
                    raise InvalidArgument(
                        f"the state is on {self._home.name}, so the call cannot run on {device.name}; "  # type: ignore[union-attr]
                        "reset it first, or take another with new_state()"
                    )
                self._home = device
                run(memories, scalars)

        return run_alone

    def reset(self) -> None:
        with self._lock:
            if self._home is not None:
                self._restore(self._memories[self._home], self._home)
            self._home = None
