"""Compiling what `emit-c` writes, and calling it with NumPy's arrays."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opgen_runtime
from opgen._c import emit_c, emitting, kernels
from opgen_runtime._archive import StoredProgram
from opgen_runtime._devices import parse_target
from opgen_runtime._program import Axis
from opgen_runtime._program.nesting import gather

FOLDER = Path(__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]
LIBRARIES = ["-ldl", "-lm", "-lpthread"]
# The launchers then find the mock, which is linked in, under either driver's name.
MOCK = [FOLDER / "driver.c", "-rdynamic", "-Wl,--wrap=dlopen"]


def needs(*programs):
    missing = [it for it in programs if not shutil.which(it)]
    return pytest.mark.skipif(sys.platform != "linux" or bool(missing), reason=f"needs Linux and {', '.join(programs)}")


def run(*command, **environment):
    """Gives what it printed. It must succeed."""
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def need_vulkans_headers():
    if subprocess.run(
        ["cc", "-E", "-include", "vulkan/vulkan_core.h", "-xc", os.devnull], capture_output=True
    ).returncode:
        is_required = "vulkan" in os.environ.get("OPGEN_TEST_REQUIRE", "")
        (pytest.fail if is_required else pytest.skip)("Vulkan's headers are not installed, nor in CPATH")


def compile_with(folder, output, *more, compiler="cc"):
    sources = sorted(Path(folder).glob("*.c"))
    if any(it.name.endswith("-vulkan.c") for it in sources):
        need_vulkans_headers()
    assert not run(compiler, "-std=c11", *WARNINGS, f"-I{folder}", *more, *sources, "-o", output, *LIBRARIES)
    return output


def emit_disguised(bundle, folder):
    """Its CUDA and ROCm targets have the CPU's steps and kernels, which the mock can run. Their names are ordinals."""
    program_on, kernels_in = StoredProgram.program_on, kernels.kernels_in
    targets = [*map(parse_target, ("cuda:sm_80", "rocm:gfx942", "cpu"))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emitting, "_targets", lambda file, asked: [*targets, *(it for it in file.targets if it.is_gpu)])
        patch.setattr(
            StoredProgram, "program_on", lambda self, it: program_on(self, targets[-1] if it in targets else it)
        )
        patch.setattr(
            kernels,
            "kernels_in",
            lambda *given: [it._replace(name=it.name or b"%d" % n) for n, it in enumerate(kernels_in(*given))],
        )
        emit_c(bundle, folder)


class Failure(Exception):
    pass


class Library:
    """A bundle as a shared library. Calls go through its public functions alone."""

    def __init__(self, bundle, folder, *flags, emit=emit_c, **options):
        self.bundle, self.prefix, self.folder = bundle, Path(bundle).stem, folder
        emit(bundle, folder, **options)
        self.c = ctypes.CDLL(compile_with(folder, folder / "library.so", "-shared", "-fPIC", *flags))
        self.function("error").restype = ctypes.c_char_p
        self.handle = ctypes.c_void_p()

    def function(self, name):
        return getattr(self.c, f"{self.prefix}_{name}")

    def check(self, name, *arguments):
        if code := self.function(name)(*arguments):
            raise Failure(code, self.function("error")(self.handle).decode())

    @contextlib.contextmanager
    def on(self, device):
        weights = bytes(self.folder / f"{self.prefix}.safetensors")
        self.check("open", ctypes.byref(self.handle), device.encode(), weights)
        try:
            yield self
        finally:
            self.function("close")(self.handle)

    def extents(self, program, shapes):
        found = {}
        for declared, shape in zip(program.signature.inputs, shapes, strict=True):
            axes = (it for it in zip(declared.shape, shape) if isinstance(it[0], Axis))
            found |= {axis.extent: (extent - axis.offset) // axis.factor for axis, extent in axes}
        return [*map(ctypes.c_int64, found.values())]

    @contextlib.contextmanager
    def uploaded(self, arrays):
        pointers = [ctypes.c_void_p() for _ in arrays]
        try:
            for pointer, array in zip(pointers, arrays):
                self.check("array_allocate", self.handle, ctypes.c_size_t(array.nbytes), ctypes.byref(pointer))
                self.check("array_upload", self.handle, None, pointer, array.tobytes(), ctypes.c_size_t(array.nbytes))
            yield pointers
        finally:
            for pointer in pointers:
                self.function("array_free")(self.handle, pointer)

    def call(self, program, inputs, like):
        """`like` gives the outputs' types and ranks."""
        extents = self.extents(program, [it.shape for it in inputs])
        shapes = [(ctypes.c_int64 * it.ndim)() for it in like]
        self.check(f"{program.name}_shapes", self.handle, *extents, *filter(len, shapes))
        outputs = [np.zeros(tuple(shape), it.dtype) for shape, it in zip(shapes, like)]
        with self.uploaded([*inputs, *outputs]) as pointers:
            self.check(program.name, self.handle, None, *extents, *pointers)
            for pointer, it in zip(pointers[len(inputs) :], outputs):
                address, nbytes = ctypes.c_void_p(it.ctypes.data), ctypes.c_size_t(it.nbytes)
                self.check("array_download", self.handle, None, address, pointer, nbytes)
        return outputs

    def assert_same_bits(self, device, calls):
        """Each call is a program's name and its inputs."""
        programs = opgen_runtime.load(self.bundle, device).programs
        with self.on(device):
            for name, inputs in calls:
                program, wanted = programs[name], {}
                gather(program.signature.results, program(*inputs), "results", wanted)
                wanted = [np.asarray(wanted[number]) for number in range(len(wanted))]
                for got, own in zip(self.call(program, inputs, wanted), wanted, strict=True):
                    assert got.shape == own.shape, name
                    for field in own.dtype.names or [...]:
                        assert got[field].tobytes() == own[field].tobytes(), (name, [it.shape for it in inputs])
