"""Where a model's graph comes from: a Module, which can be traced again for other extents, or an ExportedProgram."""

import abc
import contextlib
import copy
import io
import logging
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_impls import op_implementations_dict
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental import _config as shapes_config
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from opgen_runtime._arrays import DTYPES, Shape, dense
from opgen_runtime._errors import InvalidArgument, Unimplemented
from opgen_runtime._extents import decided, example
from opgen_runtime._graph import LOCATION
from opgen_runtime._program import Axis, Input, Nesting, nesting_of
from opgen_runtime.torch._backend import hint, hints, is_supported

from .._export import Dim, Refused, check_example, is_array, parameter_names, with_replaced_arrays
from .arrays import as_torch
from .isolating import isolated
from .results import is_cache

Limits = Mapping[str, tuple[int, int | None]]

# Enough for a model that treats each of four extents specially where it is 1.
_MOST_TRACES = 16
# An extent that torch fixes at so many values above 1, and never leaves open, is one that the model loops over.
_LOOP_TRACES = 3


class _KeepingLengthsOpen(TorchFunctionMode):
    """torch's pooling in one dimension fixes the length that it is traced with."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not F.max_pool1d:
            return func(*args, **kwargs or {})
        (x, size), given = args, {name: it[0] if isinstance(it, Sequence) else it for name, it in kwargs.items()}
        size = size[0] if isinstance(size, Sequence) else size
        settings = (1, size), (1, given["stride"] or size), (0, given["padding"]), (1, given["dilation"])
        return F.max_pool2d(x.unsqueeze(-2), *settings, given["ceil_mode"]).squeeze(-2)


def _guarding_slices() -> contextlib.AbstractContextManager[Any]:
    """Before 2.13, a slice whose ends are not plainly within its axis would get a length that depends on data."""
    if torch.__version__ >= "2.13":
        return contextlib.nullcontext()
    own = op_implementations_dict[target := torch.ops.aten.slice.Tensor]

    def guarding(*args: Any, **kwargs: Any) -> Any:
        with shapes_config.patch(backed_size_oblivious=False):
            return own(*args, **kwargs)

    return mock.patch.dict(op_implementations_dict, {target: guarding})


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    return is_causal is True


@contextlib.contextmanager
def _quiet_if_failing() -> Iterator[None]:
    """torch prints the graph so far, and logs the error that it is about to raise."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            yield
        sys.stderr.write(printed.getvalue())
    finally:
        logging.disable(disabled)


def _why_untraceable(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    if unknown := re.match(r"Found <class '(.*?)'> in output", reason):
        return f"it returns a {unknown[1]}, which torch cannot take apart"
    if "DataDependent" in type(error).__name__:
        return "a branch or a shape depends on the values in a tensor"
    return f"{type(error).__name__}: {reason}"


@contextlib.contextmanager
def tracing_with_torch(is_generic: bool = True) -> Iterator[None]:
    """If it `is_generic`, torch takes no open extent for more than 1, and makes a guard where the model asks."""
    try:
        with (
            torch.no_grad(),
            _quiet_if_failing(),
            _guarding_slices(),
            # nn.Transformer would look at a mask's values, only to spare itself the mask.
            mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", _is_declared_causal),
            warnings.catch_warnings(action="ignore"),
            torch.backends.mkldnn.flags(enabled=False),  # It would keep recurrent layers whole.
            shapes_config.patch(backed_size_oblivious=is_generic),
        ):
            yield
    except (InvalidArgument, Unimplemented, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [it for it in frames if not re.search(r"[/\\](torch|opgen|contextlib.py)\b|^<", it.filename)]
        where = "".join(f"{LOCATION}{it.filename}, line {it.lineno}" for it in own[-1:])
        kind = Unimplemented if "DataDependent" in type(error).__name__ else InvalidArgument
        raise kind(f"torch cannot trace the model: {_why_untraceable(error)}{where}") from error


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The fake tensors and the fixed values."""
    pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
    return [node.meta["val"] for spec, node in pairs if spec.kind is InputKind.USER_INPUT]


def is_open(extent: Any) -> bool:
    return isinstance(extent, torch.SymInt) and bool(extent.node.expr.free_symbols)


def lifted_tensors(program: ExportedProgram) -> dict[str, Any]:
    """Its parameters, buffers and constants, by name."""
    return {**program.constants, **program.state_dict}


class _Shaped:
    """All that a guard asks of a tensor."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def size(self) -> Shape:
        return self._shape

    def stride(self) -> Shape:
        return dense(self._shape, DTYPES["u8"]).strides

    def storage_offset(self) -> int:
        return 0


class Capture:
    """An ExportedProgram, and the conditions on the inputs' shapes under which it is right."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program = program
        # torch would leave the guards out if any caller's path had a word such as "executorch" in it.
        with (
            tracing_with_torch(),
            mock.patch("torch.export._unlift._ok_to_generate_guards_fn", lambda: True, create=True),
        ):
            self.module = program.module()

    def fits(self, shapes: Sequence[Shape]) -> bool:
        return decided(lambda: self._failing_guard(shapes) is None)

    def why_unfit(self, shapes: Sequence[Shape]) -> str | None:
        return None if self.fits(shapes) else self._failing_guard([tuple(map(example, it)) for it in shapes])

    def _failing_guard(self, shapes: Sequence[Shape]) -> str | None:
        if not shapes:  # torch then makes no guards.
            return None
        remaining = map(_Shaped, shapes)
        try:
            self.module._guards_fn(
                *(next(remaining) if isinstance(it, torch.Tensor) else it for it in user_inputs(self.program))
            )
        except AssertionError as error:
            return str(error).removeprefix("Guard failed: ")
        return None


class Source(abc.ABC):
    """`examples` has the example's tensors by name."""

    name: str
    stars: dict[str, list[str]]
    is_loaded = False

    def __init__(self, names: Sequence[str], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self._arguments, self._keywords = tuple(arguments), dict(keywords)
        self.examples: dict[str, torch.Tensor] = {}
        named = (*zip(names, arguments), *keywords.items())
        self.parameters = tuple((name, nesting_of(it, self._leaf, name)) for name, it in named)
        leaves = pytree.tree_leaves((self._arguments, self._keywords))
        if sum(map(is_array, leaves)) != len(self.examples):
            raise Unimplemented("a model's arguments may nest tensors only in tuples, lists and dicts")

    def _leaf(self, value: Any, path: str) -> Nesting | None:
        if is_cache(value):
            raise Unimplemented(
                f"{path} is a {type(value).__name__}, which no program can take; keep the cache in buffers, "
                "as transformers' TorchExportableModuleWithStaticCache does"
            )
        if not is_array(value):
            return None
        self.examples[path] = tensor = as_torch(value)
        if not is_supported(tensor.dtype):
            raise Unimplemented(f"{path} has the type {tensor.dtype}, which a model's input cannot have")
        return ["array", len(self.examples) - 1, []]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple, dict[str, Any]]:
        """The positional ones and the keywords, with these in place of the example's tensors."""
        remaining = (it.to(own.device) for it, own in zip(tensors, self.examples.values()))
        return with_replaced_arrays((self._arguments, self._keywords), lambda _: next(remaining))

    @abc.abstractmethod
    def instance(self) -> contextlib.AbstractContextManager[torch.nn.Module]:
        """The model, to be called with what `arguments` gives. Only what it writes into tensors outlasts this."""

    @abc.abstractmethod
    def capture_for(self, shapes: Sequence[Shape], inputs: Sequence[Input], limits: Limits) -> Capture:
        """One that is right for these shapes, whose extents may be open."""


class ModuleSource(Source):
    def __init__(self, module: torch.nn.Module, arguments: Any, keywords: Mapping[str, Any]) -> None:
        check_example(arguments, keywords)
        if isinstance(module, torch.jit.ScriptModule):
            raise Unimplemented("torch.export takes no TorchScript; export the Module that it was made from")
        self.name, self._module = type(module).__name__, module
        names, self.stars = parameter_names(module.forward, len(arguments))
        super().__init__(names, arguments, keywords)
        self._captures: list[Capture] = []

    def instance(self) -> contextlib.AbstractContextManager[torch.nn.Module]:
        return isolated(self._module)

    def traced(self, tensors: Sequence[torch.Tensor], dynamic_shapes: Any, is_generic: bool) -> ExportedProgram:
        with tracing_with_torch(is_generic), self.instance() as model, _KeepingLengthsOpen():
            return torch.export.export(model, *self.arguments(tensors), dynamic_shapes=dynamic_shapes)

    def _captured(self, shapes: Sequence[Shape], inputs: Sequence[Input], limits: Limits) -> Capture:
        def open_dim(axis: Axis) -> Any:
            low, high = (it and axis.factor * it for it in limits[axis.extent])
            return torch.export.Dim.AUTO(min=low + axis.offset, max=high and high + axis.offset)  # type: ignore[operator]

        tensors, dims = [], torch.export.ShapesCollection()
        for shape, declared, like in zip(shapes, inputs, self.examples.values()):
            tensors.append(like.new_empty(tuple(map(example, shape))))
            dims[tensors[-1]] = {
                place: open_dim(axis)
                for place, (axis, extent) in enumerate(zip(declared.shape, shape))
                if isinstance(axis, Axis) and type(extent) is not int
            }
        return Capture(self.traced(tensors, dims, is_generic=True))

    def _check_loops(self, inputs: Sequence[Input], limits: Limits) -> None:
        """A large model's traces take minutes, so this does not wait for the last."""
        fakes = ([it for it in user_inputs(each.program) if isinstance(it, torch.Tensor)] for each in self._captures)
        for declared, *traced in zip(inputs, *fakes):
            for axis, *every in zip(declared.shape, *(it.shape for it in traced)):
                extents = [it for it in every if hint(it) > 1]
                if not isinstance(axis, Axis) or any(map(is_open, extents)) or len({*hints(extents)}) < _LOOP_TRACES:
                    continue
                low, high = limits[axis.extent]
                if high is None or high - low >= _MOST_TRACES:
                    raise Unimplemented(
                        f"torch needs a trace for each value of {axis.extent}, as for a loop over it; leave it fixed, "
                        "or export one step whose state is in buffers"
                    )

    def capture_for(self, shapes: Sequence[Shape], inputs: Sequence[Input], limits: Limits) -> Capture:
        if found := next((it for it in self._captures if it.fits(shapes)), None):
            return found
        if len(self._captures) == _MOST_TRACES:
            raise Unimplemented(
                f"torch needs more than {_MOST_TRACES} traces for the ranges; "
                f"its first holds only where {self._captures[0].why_unfit(shapes)}"
            )
        try:
            fresh = self._captured(shapes, inputs, limits)
        except InvalidArgument:
            # Where it asks whether an extent is 1, a model may need a plain answer, and not torch's symbol.
            with_ones = [tuple(1 if example(it) == 1 else it for it in shape) for shape in shapes]
            if all(type(it) is int or example(it) != 1 for shape in shapes for it in shape):
                raise
            fresh = self._captured(with_ones, inputs, limits)
        self._captures.append(fresh)
        self._check_loops(inputs, limits)
        if reason := fresh.why_unfit(shapes):
            raise Unimplemented(f"torch traced the model for other extents than it was given: it needs {reason}")
        return fresh


def _stand_in(fake: Any) -> Any:
    if not isinstance(fake, torch.Tensor):
        return fake
    shape = [it if isinstance(it, int) else it.node.hint or 2 for it in fake.shape]
    return torch.zeros(shape, dtype=fake.dtype, device=fake.device)


class ProgramSource(Source):
    def __init__(self, program: ExportedProgram, name: str = "model", is_loaded: bool = True) -> None:
        self.is_loaded = is_loaded
        if any(isinstance(it, torch.SymInt) for it in user_inputs(program)):
            raise Unimplemented("the model takes a number that varies; pass it as a tensor of rank 0")
        if not program.example_inputs:  # torch writes its guards only where it has one.
            program = copy.copy(program)
            program.example_inputs = pytree.tree_unflatten(
                [*map(_stand_in, user_inputs(program))], program.call_spec[0]
            )
        arguments, keywords = program.example_inputs
        order = pytree.tree_unflatten(user_inputs(program), program.call_spec.in_spec)[1]
        names = program.module_call_graph[0].signature.forward_arg_names or ()
        super().__init__(
            [*names, *(f"x{it}" for it in range(len(names), len(arguments)))],
            arguments,
            {key: keywords[key] for key in order},
        )
        self._capture = Capture(program)
        self.name, self.stars = name, {}

    def instance(self) -> contextlib.AbstractContextManager[torch.nn.Module]:
        return contextlib.nullcontext(self._capture.module)

    def specs(self) -> dict[int, dict[int, Dim]]:
        """For each input, the axes that torch left open. An extent is named after its first axis."""
        program, dims = self._capture.program, dict[Any, Dim]()

        def dim_of(expression: Any, name: str) -> Dim:
            symbol = next(iter(expression.free_symbols))
            offset, factor = expression.subs(symbol, 0), expression.coeff(symbol)
            if not (offset.is_Integer and factor.is_Integer and factor > 0 and expression == factor * symbol + offset):
                symbol, factor, offset = expression, 1, 0
            if symbol not in dims:
                known = program.range_constraints.get(symbol)
                low, high = (known.lower, known.upper) if known else (0, 2**62)
                # torch writes 2 where it means no lower limit.
                dims[symbol] = Dim(name, min=int(low) * (int(low) > 2), max=int(high) if high < 2**62 else None)
            return dims[symbol] * int(factor) + int(offset)

        fakes = (it for it in user_inputs(program) if isinstance(it, torch.Tensor))
        return {
            number: {
                axis: dim_of(extent.node.expr, re.sub(r"\W+", "_", f"{name}_{axis}"))
                for axis, extent in enumerate(fake.shape)
                if is_open(extent)
            }
            for number, (name, fake) in enumerate(zip(self.examples, fakes))
        }

    def capture_for(self, shapes: Sequence[Shape], inputs: Sequence[Input], limits: Limits) -> Capture:
        if reason := self._capture.why_unfit(shapes):
            raise Refused(f"torch exported the model only for shapes with {reason}")
        return self._capture
