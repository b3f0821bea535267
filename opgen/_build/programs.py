"""A program as JSON, which `opgen_runtime._archive.reading` reads, and its weights as safetensors."""

import json
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opgen_runtime._arrays import View, dtype_name
from opgen_runtime._extents import Expression, Number
from opgen_runtime._program import Alternative, Program, Refusal, Signature, Step, Transfer, Variant, scalar_words

# Of each weight in the file, so that it can be used where it is mapped.
WEIGHT_ALIGNMENT = 64
_SAFETENSORS_TYPES = {"bool": "BOOL", "f8_e4m3": "F8_E4M3", "f8_e5m2": "F8_E5M2"}


def alternatives_of(program: Program) -> Iterator[Alternative]:
    steps = [step for it in program.variants if isinstance(it, Variant) for step in it.steps]
    for step in (*steps, *(it.step for it in program.relayouts)):
        yield from (it for it in getattr(step, "alternatives", ()) if isinstance(it, Alternative))


def write_signature(signature: Signature, state: Mapping[str, str]) -> dict[str, Any]:
    """`state` has the bundle's name for each of the program's arrays of state."""
    inputs = [it._asdict() | {"dtype": dtype_name(it.dtype)} for it in signature.inputs]
    return signature._asdict() | {"inputs": inputs, "state": [state[it] for it in signature.state]}


class _Writer:
    """`digests` has the checksum of each module."""

    def __init__(self, digests: Mapping[Any, str], state: Mapping[str, str]) -> None:
        self._digests, self._state = digests, state
        self._views: dict[View, tuple[int, dict[str, Any]]] = {}
        self._expressions: dict[Expression, tuple[int, list]] = {}
        self._modules: dict[str, tuple[int, dict[str, Any]]] = {}
        self._choices: dict[int, tuple[int, list]] = {}

    def tables(self) -> dict[str, list]:
        tables: dict[str, Any] = {"expressions": self._expressions, "modules": self._modules, "choices": self._choices}
        tables["views"] = self._views
        return {name: [it for _, it in table.values()] for name, table in tables.items()}

    def number(self, it: Number) -> Any:
        if not isinstance(it, Expression):
            return int(it) if isinstance(it, int | np.integer | np.bool_) else float(it).hex()
        if it not in self._expressions:
            operands = it.operands if it.op == "extent" else [*map(self.number, it.operands)]
            self._expressions[it] = len(self._expressions), [it.op, *operands]
        return [self._expressions[it][0]]

    def _alternative(self, it: Alternative | Refusal, step: Step) -> dict[str, Any]:
        if isinstance(it, Refusal):
            return self.refusal(it)
        module = {
            "module": self._digests[it.module],
            "description": it.description,
            "bindings": len(step.bindings),
            "counts": len(it.counts),
            "words": len(it.words) + sum(scalar_words(scalar.dtype) for scalar in step.scalars),
            "workspace": it.workspace_bytes is not None,
            "table": it.uses_table,
            "clusters": it.uses_clusters,
            "matrices": it.uses_matrices,
        }
        return {
            "guard": self.number(it.guard),
            "preferred": self.number(it.preferred),
            "module": self._modules.setdefault(self._digests[it.module], (len(self._modules), module))[0],
            "counts": [*map(self.number, it.counts)],
            "words": [*map(self.number, it.words)],
            "workspace_bytes": None if it.workspace_bytes is None else self.number(it.workspace_bytes),
        }

    def refusal(self, it: Refusal) -> dict[str, Any]:
        return it._asdict() | {"guard": self.number(it.guard)}

    def step(self, it: Step | Transfer) -> dict[str, Any]:
        if isinstance(it, Transfer):
            return it._asdict() | {name: self.number(getattr(it, name)) for name in ("start", "at", "nbytes")}
        if id(it.alternatives) not in self._choices:
            self._choices[id(it.alternatives)] = (
                len(self._choices),
                [self._alternative(each, it) for each in it.alternatives],
            )
        return {
            "name": it.name,
            "bindings": it.bindings,
            "scalars": [[scalar.dtype, self.number(scalar.value)] for scalar in it.scalars],
            "choice": self._choices[id(it.alternatives)][0],
            "elements": self.number(it.elements),
            "light": it.is_light,
            "traffic": self.number(it.traffic),
            "terms": self.number(it.terms),
            "origin": it.origin,
            "landmarks": [[number, array, self._view(view)] for number, array, view in it.landmarks],
        }

    def _view(self, it: View) -> int:
        return self._views.setdefault(it, (len(self._views), self._output(it)))[0]

    def _output(self, it: View) -> dict[str, Any]:
        shape, strides = ([*map(self.number, numbers)] for numbers in (it.shape, it.strides))
        return {"dtype": dtype_name(it.dtype), "shape": shape, "strides": strides, "blocks": it.blocks}

    def variant(self, it: Variant | Refusal) -> dict[str, Any]:
        if isinstance(it, Refusal):
            return self.refusal(it)
        return {
            "guard": self.number(it.guard),
            "preferred": self.number(it.preferred),
            "weights": [self._state.get(name, name) for name in it.weights],
            "outputs": [*map(self._output, it.outputs)],
            "buffers": [*map(self.number, it.buffers)],
            "steps": [*map(self.step, it.steps)],
        }


def write_program(program: Program, digests: Mapping[Any, str], state: Mapping[str, str]) -> dict[str, Any]:
    writer, relayouts = _Writer(digests, state), []
    for unit, rank, step in program.relayouts:
        own = _Writer(digests, {})
        relayouts.append({"unit": unit, "rank": rank, "step": own.step(step), **own.tables()})
    variants = [*map(writer.variant, program.variants)]
    return {**writer.tables(), "variants": variants, "relayouts": relayouts}


def write_weights(weights: Mapping[str, np.ndarray]) -> tuple[list[Any], dict[str, list[int]]]:
    """The pieces of a safetensors file, and for each weight its start in that, its bytes and its CRC-32.

    The library's own writer cannot align tensors, so those named `padding` fill the gaps.
    """
    header: dict[str, Any] = {}
    pieces, end = [], 0
    for name, array in weights.items():
        padding = np.zeros(-end % WEIGHT_ALIGNMENT, np.uint8)
        for key, it in [(f"padding before {name}", padding)] * bool(padding.size) + [(name, array)]:
            kind = _SAFETENSORS_TYPES.get(own := dtype_name(it.dtype), own.upper().replace("S", "I"))
            header[key] = {"dtype": kind, "shape": it.shape, "data_offsets": [end, end + it.nbytes]}
            pieces.append(it.view(np.uint8).data)
            end += it.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % WEIGHT_ALIGNMENT)
    places = {
        name: [8 + len(text) + header[name]["data_offsets"][0], it.nbytes, zlib.crc32(it.view(np.uint8).data)]
        for name, it in weights.items()
    }
    return [struct.pack("<Q", len(text)) + text, *pieces], places
