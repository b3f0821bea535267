"""A CUDA device played by host memory, so that all but the driver's part of sharing is tested without a GPU.

It is the real `QueueGpu` on IREE's inline CPU driver, whose allocator imports and exports addresses as CUDA's does.
Kernels run only when somebody waits for them, so a missing wait shows as a wrong result.
"""

import ctypes
from functools import partial

import numpy as np

from opgen_runtime._arrays import dlpack as _dlpack
from opgen_runtime._arrays.views import view_of
from opgen_runtime._devices import hal
from opgen_runtime._devices.queue_gpu import QueueGpu
from opgen_runtime._devices.streams import Streams
from opgen_runtime._devices.targets import host_targets

NAME = "cuda:77"


class OtherStream(Streams):
    """Another library's work, done only when somebody waits for it."""

    def __init__(self):
        self.queued = []

    def wait_for(self, stream=0):
        while self.queued:
            self.queued.pop(0)()

    wait_for_all = wait_for


class LateQueue:
    """A queue that is its own timeline, on which a fence is just its step."""

    def __init__(self):
        self.host, self.queued = hal.Driver("local-sync").open(0), []

    def __getattr__(self, name):
        return getattr(self.host, name)

    def timeline(self):
        return self

    def fence(self, step):
        return step

    def wait(self, step):
        while self.queued and self.queued[0][0] <= step:
            self.queued.pop(0)[1]()

    def later(self, submission, fences):
        return partial(self.queued.append, (fences[1], submission))

    def load(self, module):
        function = self.host.load(module)

        def main(buffers, numbers, fences):
            return self.later(function(buffers, numbers), fences)

        main.recorder = function.recorder
        return main

    def execute(self, recording, fences):
        return self.later(partial(self.host.finish, partial(self.host.execute, recording)), fences)

    def copy(self, source, start, target, at, nbytes, fences):
        start, at = self.address_of(source) + start, self.address_of(target) + at
        return self.later(lambda: (ctypes.memmove(at, start, nbytes), source, target), fences)


class PretendGpu(QueueGpu):
    alignment = 64  # IREE's host allocator imports nothing else.

    def __init__(self):
        queue, self.other = LateQueue(), OtherStream()
        super().__init__(NAME, "host memory", "none", host_targets(), queue, self.other)
        self.is_gpu, self.queued = True, queue.queued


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
