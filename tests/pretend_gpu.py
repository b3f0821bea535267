"""A CUDA device played by host memory, so that all but the driver's part of sharing is tested without a GPU.

It is the real `Gpu` on IREE's inline CPU driver, whose allocator imports and exports addresses as CUDA's does.
Kernels run only when somebody waits for them, so a missing wait shows as a wrong result.
"""

import numpy as np

from opgen_runtime import _dlpack
from opgen_runtime._devices import hal
from opgen_runtime._devices.gpu import Gpu
from opgen_runtime._devices.streams import Streams
from opgen_runtime._targets import host_targets
from opgen_runtime._views import view_of

NAME = "cuda:77"


class OtherStream(Streams):
    """Another library's work, done only when somebody waits for it."""

    def __init__(self):
        self.queued = []

    def wait_for_default(self):
        while self.queued:
            self.queued.pop(0)()

    wait_for_all = wait_for_default


class PretendGpu(Gpu):
    alignment = 64  # IREE's host allocator imports nothing else.

    def __init__(self):
        self.other, self.queued = OtherStream(), []
        super().__init__(NAME, "host memory", "none", host_targets(), hal.Driver("local-sync").open(0), self.other)
        self.is_gpu = self._in_order = True

    def load(self, module, parallel):
        function = self.queue.load(module)

        def run(memories, numbers):
            buffers = [memory.buffer for memory in memories]
            self._launches += 1
            self.queued.append(lambda: function(buffers, numbers))

        return run

    def _submit(self, submit, *arguments, signal=False):
        while self.queued:
            self.queued.pop(0)()
        super()._submit(submit, *arguments, signal=signal)


class PretendArray:
    """An array of a library that keeps a NumPy array on the pretend device."""

    def __init__(self, values, writable=True):
        self.values, self.writable = values, writable

    def __dlpack__(self, stream, max_version=None):
        view = view_of(self.values)
        base = self.values.ctypes.data - view.offset
        return _dlpack.make_capsule(view, base, NAME, self.values, versioned=True, writable=self.writable)

    def __array_namespace__(self):
        return PretendArray

    @staticmethod
    def from_dlpack(tensor):
        assert tensor.__dlpack_device__() == (2, 77)
        capsule = tensor.__dlpack__(stream=5, max_version=(1, 0))
        _dlpack._contents(capsule).tensor.device_type = 1
        return PretendArray(np.from_dlpack(Capsule(capsule)))


class Capsule:
    def __init__(self, capsule):
        self.capsule = capsule

    def __dlpack__(self, **ignored):
        return self.capsule
