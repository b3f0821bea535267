"""A program's JSON as records. Everything is checked here, so that the player can trust what it is given."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .._arrays import DTYPES, View, is_float, parse_dtype
from .._extents import OPERATIONS, Expression, Number
from .._program import (
    ERRORS,
    STATUS,
    Alternative,
    Axis,
    Input,
    Landmark,
    Program,
    Refusal,
    Relayout,
    ScalarOperand,
    Signature,
    StateArray,
    Step,
    Transfer,
    Variant,
    array_numbers,
    builder,
    relayout_extents,
    scalar_words,
)

# Bounds on the time and the stack that working an expression out can take.
_MAX_DEPTH, _MAX_BITS = 300, 2**16
_ON_WHOLE_NUMBERS = ("floor_divide", "bit_length", "two_to_the", "isqrt")
_LIKE_OPERANDS = ("add", "multiply", "minimum", "maximum", "select")
_TO_WHOLE_NUMBERS = (*_ON_WHOLE_NUMBERS, "less_equal", "equal", "floor")


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(f"a program {reason}")


def _whole(value: Any, below: float = float("inf"), least: float = 0) -> int:
    _require(type(value) is int and least <= value < below, f"has {value!r} where that number cannot stand")
    return value


def _blocks(blocks: Any, rank: int) -> tuple:
    return tuple((_whole(axis, rank), _whole(size, least=1)) for axis, size in blocks)


def _input(record: Mapping[str, Any], extents: Collection[str]) -> Input:
    shape = tuple(
        Axis(it[0], _whole(it[1], least=1), _whole(it[2], least=-(2**63))) if type(it) is list else _whole(it)
        for it in record["shape"]
    )
    _require(all(it.extent in extents for it in shape if isinstance(it, Axis)), "has an input with an unknown extent")
    _require(sorted(map(_whole, record["order"])) == [*range(len(shape))], "orders axes that its input does not have")
    blocks = _blocks(record["blocks"], len(shape))
    return Input(str(record["name"]), parse_dtype(record["dtype"]), shape, tuple(record["order"]), blocks)


def read_state(manifest: Mapping[str, Any]) -> dict[str, StateArray]:
    state, weights = manifest.get("state", {}), manifest.get("weights", {})
    for name, it in state.items():
        _require(name not in weights, "has one name for a weight and for state")
        _require(it["initial"] is None or weights[it["initial"]][1] == it["bytes"], "cannot fill its state")
    return {name: StateArray(_whole(it["bytes"]), it["initial"]) for name, it in state.items()}


def read_signature(record: Mapping[str, Any], state: Collection[str]) -> Signature:
    extents = {
        name: (_whole(low), high if high is None else _whole(high, least=low))
        for name, (low, high) in record["extents"].items()
    }
    inputs = tuple(_input(it, extents) for it in record["inputs"])
    given = {axis.extent for it in inputs for axis in it.shape if isinstance(axis, Axis)}
    _require(given == extents.keys(), "has an extent that no input gives")
    parameters = tuple((str(name), nesting) for name, nesting in record["parameters"])
    numbers = [_whole(number) for _, it in parameters for number in array_numbers(it)]
    _require(numbers == [*range(len(inputs))], "has other arguments than inputs")
    results = {*map(_whole, array_numbers(record["results"]))}
    _require(results == {*range(len(results))}, "numbers its results wrongly")
    builder(record["results"])
    apart = tuple((_whole(a, len(inputs)), _whole(b, len(inputs))) for a, b in record["apart"])
    _require(all(name in state for name in record["state"]), "names state that the file lacks")
    return Signature(extents, inputs, parameters, record["results"], apart, tuple(record["state"]))


class _Reader:
    """A number is written as itself if it is whole, as hexadecimal text if it is real, and else as [place]."""

    def __init__(self, record: Mapping[str, Any], extents: Collection[str]) -> None:
        # Each with whether it is whole, its depth and the most bits that it can have.
        self._table: list[tuple[Number, bool, int, int]] = []
        for op, *operands in record["expressions"]:
            self._table.append(self._expression(op, operands, extents))
        self._modules = record["modules"]
        self._choices = [[*map(self._alternative, it)] for it in record["choices"]]
        self._alternatives = [tuple(it for it, _ in each) for each in self._choices]
        self._views = [*map(self.output, record["views"])]
        self._scalars: dict[str, tuple[ScalarOperand, ...]] = {}

    def _operand(self, written: Any) -> tuple[Number, bool, int, int]:
        if type(written) is list:
            (place,) = written
            return self._table[_whole(place)]
        if type(written) is str:
            return float.fromhex(written), False, 0, 0
        return _whole(written, least=-float("inf")), True, 0, written.bit_length()

    def _expression(self, op: str, written: list, extents: Collection[str]) -> tuple[Number, bool, int, int]:
        if op == "extent":
            _require(len(written) == 1 and written[0] in extents, f"names the unknown extent {written}")
            return Expression(op, tuple(written)), True, 0, 64
        _require(op in OPERATIONS and len(written) == OPERATIONS[op][0], f"has the unknown operation {op!r}")
        operands, wholes, depths, widths = zip(*map(self._operand, written))
        _require(all(wholes) or op not in _ON_WHOLE_NUMBERS, f"takes {op} of a fraction")
        is_whole = op in _TO_WHOLE_NUMBERS or (op in _LIKE_OPERANDS and all(wholes))
        bits = sum(widths) if op == "multiply" else 1024 if op in ("floor", "two_to_the") else max(widths) + 1
        _require(max(depths) < _MAX_DEPTH and bits <= _MAX_BITS, "has an expression that is too large")
        return Expression(op, operands), is_whole, max(depths) + 1, bits * is_whole

    def number(self, written: Any, may_be_real: bool = False) -> Number:
        number, is_whole, _, _ = self._operand(written)
        _require(is_whole or may_be_real, "has a fraction where a whole number must stand")
        return number

    def numbers(self, written: Iterable[Any]) -> tuple[Number, ...]:
        return tuple(map(self.number, written))

    def refusal(self, record: Mapping[str, Any]) -> Refusal:
        _require(record["error"] in ERRORS, f"raises the unknown error {record['error']!r}")
        return Refusal(self.number(record["guard"]), record["error"], str(record["message"]))

    def _alternative(self, record: Mapping[str, Any]) -> tuple[Alternative | Refusal, tuple[int, int] | None]:
        """With the bindings and the words that its module leaves for the step to give."""
        if "error" in record:
            return self.refusal(record), None
        module = self._modules[_whole(record["module"])]
        workspace = record["workspace_bytes"]
        _require(len(record["counts"]) == module["counts"], "gives a module the wrong number of counts")
        _require((workspace is not None) == module["workspace"], "gives a module the wrong workspace")
        alternative = Alternative(
            self.number(record["guard"]),
            str(module["module"]),
            self.numbers(record["counts"]),
            self.numbers(record["words"]),
            workspace if workspace is None else self.number(workspace),
            bool(module["table"]),
            bool(module["clusters"]),
            self.number(record["preferred"]),
            str(module["description"]),
            bool(module["matrices"]),
        )
        return alternative, (module["bindings"], module["words"] - len(alternative.words))

    def step(self, record: Mapping[str, Any], arrays: int, read_only: Collection[int] = ()) -> Step | Transfer:
        if "target" in record:
            _require(record["target"] not in read_only, "copies into an input or a weight")
            start, at, nbytes = self.numbers(record[it] for it in ("start", "at", "nbytes"))
            return Transfer(_whole(record["source"], arrays), start, _whole(record["target"], arrays), at, nbytes)
        if (key := repr(record["scalars"])) not in self._scalars:
            own = (ScalarOperand(dtype, self.number(it, is_float(DTYPES[dtype]))) for dtype, it in record["scalars"])
            self._scalars[key] = tuple(own)
        scalars, choice = self._scalars[key], _whole(record["choice"])
        bindings = tuple(_whole(it, arrays, STATUS) for it in record["bindings"])
        given = len(bindings), sum(scalar_words(it.dtype) for it in scalars)
        _require(all(it in (None, given) for _, it in self._choices[choice]), "gives a module the wrong arguments")
        elements, traffic, terms = self.numbers(record[it] for it in ("elements", "traffic", "terms"))
        landmarks = tuple(
            Landmark(_whole(number), _whole(array, arrays), self._views[_whole(view)])
            for number, array, view in record["landmarks"]
        )
        launch = str(record["name"]), bindings, scalars, self._alternatives[choice], elements, bool(record["light"])
        return Step(*launch, traffic, terms, str(record["origin"]), landmarks)

    def output(self, record: Mapping[str, Any]) -> View:
        shape, strides = self.numbers(record["shape"]), self.numbers(record["strides"])
        _require(len(shape) == len(strides), "has a result with other strides than axes")
        return View(shape, parse_dtype(record["dtype"]), strides, _blocks(record["blocks"], len(shape)))


def read_program(record: Mapping[str, Any], signature: Signature, weights: Collection[str]) -> Program:
    reader = _Reader(record, signature.extents)

    def variant(it: Mapping[str, Any]) -> Variant | Refusal:
        if "error" in it:
            return reader.refusal(it)
        outputs, buffers = tuple(map(reader.output, it["outputs"])), reader.numbers(it["buffers"])
        _require(len(outputs) == len({*array_numbers(signature.results)}), "has other outputs than results")
        _require({*it["weights"]} <= {*weights, *signature.state}, "names a weight that the file lacks")
        given = [None] * len(signature.inputs) + it["weights"]
        read_only = {number for number, name in enumerate(given) if name not in signature.state}
        steps = tuple(reader.step(step, len(given) + len(outputs) + len(buffers), read_only) for step in it["steps"])
        guard, preferred = reader.numbers((it["guard"], it["preferred"]))
        return Variant(guard, tuple(it["weights"]), outputs, buffers, steps, preferred)

    def relayout(it: Mapping[str, Any]) -> Relayout:
        step = _Reader(it, relayout_extents(_whole(it["rank"], 128))).step(it["step"], 2)
        _require(it["unit"] in (1, 2, 4, 8) and isinstance(step, Step), "has no step to copy an array with")
        return Relayout(it["unit"], it["rank"], step)  # type: ignore[arg-type]

    return Program(tuple(map(variant, record["variants"])), tuple(map(relayout, record["relayouts"])))
