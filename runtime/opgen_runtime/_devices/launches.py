"""Launching a module's kernels through CUDA's driver or HIP's runtime, as its `main` would."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._errors import DeviceError
from .._fork import no_fork
from .._resources import usable_cores
from .base import Dispatch
from .executables import read_exports
from .streams import Vendor

_MAX_THREADS = 2**32 - 2**16  # Of one launch, in HIP; and whole clusters of any size.


class Kernels(NamedTuple):
    """A loaded module. For each dispatch: its function, the most workgroups of a launch, and a workgroup's shape."""

    dispatches: list[tuple[ctypes.c_void_p, int, tuple[int, ...]]]
    signature: tuple[int, int]  # How many bindings and how many constants.
    pack_constants: Callable[..., bytes]


@functools.cache
def load_kernels(vendor: Vendor, module: bytes) -> Kernels:
    """Never unloaded, since a graph may launch them at any time."""
    exports = [it if vendor.has_dynamic_shared_memory else it._replace(shared_bytes=0) for it in read_exports(module)]
    with vendor.beside_captures():
        images = {image: vendor.load(image) for image in {it.image for it in exports}}
        functions = [vendor.function(images[it.image], it.name, it.shared_bytes) for it in exports]
    vendor.early_starters.update(function.value for function, it in zip(functions, exports) if it.may_start_early)
    dispatches = [
        (function, _MAX_THREADS // it.block[0], (1, 1, *it.block, it.shared_bytes))
        for function, it in zip(functions, exports)
    ]
    first = exports[0]
    return Kernels(dispatches, (first.bindings, first.constants), struct.Struct(f"={first.constants}i").pack)


def load_side_by_side(vendor: Vendor, modules: Sequence[bytes]) -> list[Kernels]:
    """CUDA's driver takes up to 400 ms to translate a module that is not in its cache."""
    load = functools.partial(load_kernels, vendor)
    if len(modules) < 2 or not threading.main_thread().is_alive():  # Afterwards Python starts no pool.
        return [*map(load, modules)]
    with no_fork:
        from concurrent.futures import ThreadPoolExecutor

    distinct = dict.fromkeys(modules)
    with ThreadPoolExecutor(usable_cores()) as pool:
        loaded = dict(zip(distinct, pool.map(load, distinct)))
    return [loaded[it] for it in modules]


# A kernel's signature, its bindings, its constants, and the driver's arguments that come before the stream.
Launch = tuple[tuple[int, int], Sequence[tuple[int, int]], bytes, tuple]


def launches_of(dispatches: Sequence[Dispatch]) -> list[Launch]:
    launches: list[Launch] = []
    for (kernels, signature, pack), bindings, numbers in dispatches:
        limit = numbers[count := len(kernels)]
        words = numbers[count + 1 :]
        for (function, most, shape), groups in zip(kernels, numbers):
            first, piece = 0, limit if limit < most else most
            while groups - first > piece:
                launches.append((signature, bindings, pack(first, *words), (function, piece, *shape)))
                first += piece
            if groups:
                launches.append((signature, bindings, pack(first, *words), (function, groups - first, *shape)))
    return launches


def _room_for(bindings: int, constants: int) -> tuple[Any, Any]:
    """A kernel's arguments, and a pointer to each."""
    values = (ctypes.c_uint64 * (bindings + constants))()
    offsets = [*range(0, 8 * bindings, 8), *range(8 * bindings, 8 * bindings + 4 * constants, 4)]
    return values, (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(values) + at for at in offsets))


class Arguments(dict[tuple[int, int], tuple[Callable[..., None], Any]]):
    """Room for what the driver takes by reference, which one thread uses at a time.

    For each signature it has a function that writes a kernel's arguments, and the pointers to them.
    """

    def __init__(self) -> None:
        self.stream, self.handle = ctypes.c_void_p(), 0
        self.current = memoryview(bytearray(8)).cast("Q")
        self.current_pointer = ctypes.byref(ctypes.c_uint64.from_buffer(self.current))

    def __missing__(self, signature: tuple[int, int]) -> tuple[Callable[..., None], Any]:
        (bindings, constants), (values, pointers) = signature, _room_for(*signature)
        write = functools.partial(struct.Struct(f"={bindings}Q{4 * constants}s").pack_into, values, 0)
        return self.setdefault(signature, (write, pointers))


def launch_each(vendor: Vendor, launches: Sequence[Launch], addresses: Sequence[int], arguments: Arguments) -> None:
    for signature, bindings, constants, head in launches:
        write, pointers = arguments[signature]
        write(*[addresses[n] + at for n, at in bindings], constants)
        if status := vendor.launch(*head, arguments.stream, pointers, None):
            _refuse(vendor, status)


def _refuse(vendor: Vendor, status: int) -> None:
    raise DeviceError(f"a kernel could not be launched: {vendor.reason(status)}")


def source_of(vendor: Vendor, launches: Sequence[Launch]) -> tuple[list[str], dict[str, Any]]:
    """`launch_each` as lines of Python, on the stream `handle`, and the names that they use."""
    lines, names = [], {"launch": vendor.launch, "refuse": functools.partial(_refuse, vendor)}
    for n, (signature, bindings, constants, (function, *shape)) in enumerate(launches):
        values, pointers = _room_for(*signature)
        struct.pack_into(f"{len(constants)}s", values, 8 * len(bindings), constants)
        write = functools.partial(struct.Struct(f"={len(bindings)}Q").pack_into, values, 0)
        names |= {f"write{n}": write, f"function{n}": function, f"pointers{n}": pointers}
        lines.append(f"write{n}({', '.join(f'm{memory}' + f' + {at}' * bool(at) for memory, at in bindings)})")
        numbers = ", ".join(map(str, shape))
        lines.append(f"if status := launch(function{n}, {numbers}, handle, pointers{n}, None): refuse(status)")
    return lines, names
