"""oneDNN's softmax and PReLU through its C interface, as a peer on the CPU."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from opgen_runtime._arrays.dtypes import dtype_name
from opgen_runtime._ops.cases import Case

_TYPES = {"f16": 1, "bf16": 2, "f32": 3}
_CPU, _IN_ORDER, _TRAINING = 1, 1, 64
_ALGORITHMS = {"softmax": 0x30000, "log_softmax": 0x30001}
_SRC, _DST, _WEIGHTS, _DIFF_SRC, _DIFF_DST, _DIFF_WEIGHTS = 1, 17, 33, 129, 145, 161


class _Argument(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("memory", ctypes.c_void_p))


class OneDnn:
    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        self._library.dnnl_version.restype = ctypes.POINTER(ctypes.c_int)
        self.version = ".".join(map(str, self._library.dnnl_version()[:3]))
        self._engine = self._make("engine_create", _CPU, ctypes.c_size_t(0))
        self._stream = self._make("stream_create", self._engine, _IN_ORDER)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"dnnl_{name}")(*arguments):
            raise NotImplementedError(f"oneDNN's {name} gave the status {status}")

    def _make(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self._call(name, ctypes.byref(handle), *arguments)
        return handle

    def _describe(self, array: np.ndarray) -> ctypes.c_void_p:
        dims, strides = ((ctypes.c_int64 * 12)(*it) for it in (array.shape, np.array(array.strides) // array.itemsize))
        return self._make("memory_desc_create_with_strides", array.ndim, dims, _TYPES[dtype_name(array.dtype)], strides)

    def peer(self, case: Case, arrays: list[np.ndarray]) -> Callable[..., Any]:
        """Raises NotImplementedError where oneDNN has no such operator."""
        family, backward = case.op.removesuffix("_backward"), case.op.endswith("_backward")
        x, engine = arrays[0], self._engine
        data = self._describe(x) if family in (*_ALGORITHMS, "prelu") else None
        if family in _ALGORITHMS:
            algorithm, axis = _ALGORITHMS[family], case.arguments.get("axis", -1) % x.ndim
            plan = self._make(
                "softmax_forward_primitive_desc_create", engine, _TRAINING, algorithm, data, data, axis, None
            )
            layout = {_SRC: data, _DST: data}
            if backward:
                plan = self._make(
                    "softmax_backward_primitive_desc_create", engine, algorithm, data, data, data, axis, plan, None
                )
                layout = {_DST: data, _DIFF_DST: data, _DIFF_SRC: data}
        elif family == "prelu":
            weights = self._describe(arrays[1].reshape(1, -1, *[1] * (x.ndim - 2)))
            plan = self._make("prelu_forward_primitive_desc_create", engine, _TRAINING, data, weights, data, None)
            layout = {_SRC: data, _WEIGHTS: weights, _DST: data}
            if backward:
                plan = self._make(
                    "prelu_backward_primitive_desc_create", engine, data, weights, data, weights, data, plan, None
                )
                layout = {_SRC: data, _WEIGHTS: weights, _DIFF_DST: data, _DIFF_SRC: data, _DIFF_WEIGHTS: weights}
        else:
            raise NotImplementedError(f"oneDNN has no {case.op}")
        primitive = self._make("primitive_create", plan)
        memories = {number: self._make("memory_create", it, engine, None) for number, it in layout.items()}
        arguments = (_Argument * len(memories))(*(_Argument(*pair) for pair in memories.items()))

        def run(*inputs: np.ndarray) -> tuple:
            outputs = tuple(np.empty_like(it) for it in inputs[: len(memories) - len(inputs)])
            for memory, array in zip(memories.values(), (*inputs, *outputs)):
                self._call("memory_set_data_handle", memory, ctypes.c_void_p(array.ctypes.data))
            self._call("primitive_execute", primitive, self._stream, len(memories), arguments)
            self._call("stream_wait", self._stream)
            return outputs

        return run
