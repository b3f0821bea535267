"""Compiling with opgen's back end, on kernels or, much sooner, on the NumPy evaluator of its Graphs."""

import numpy as np
import pytest

import opgen
from opgen_runtime._graph import evaluate, first_fault
from opgen_runtime._launch import make_plan
from opgen_runtime._ops import Operators
from opgen_runtime._revisions import NEWEST

torch = pytest.importorskip("torch")
backend = pytest.importorskip("opgen_runtime.torch._backend")

if "opgen" not in torch.compiler.list_backends():  # A checkout that is not installed has no entry point.
    torch._dynamo.register_backend(backend.compile_graph, "opgen")

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
CUDA = pytest.param("cuda", marks=on_gpu)
# The evaluator tests all of the back end, and compiles nothing.
HOMES = ["evaluator", pytest.param("cpu", marks=pytest.mark.slow), CUDA]


class NoKernels:
    revision, compiles = NEWEST, True

    def serves(self, problems, targets):
        return False

    def prefetch(self, wanted):
        pass


class Evaluator(Operators):
    """Plans each region, and then evaluates it. Only its results are rounded to narrow types."""

    def plan_for(self, rule, options, inputs, outs, device):
        return make_plan(rule, options, inputs, outs)

    def bind(self, rule, request, inputs, outputs, device, scalars=()):
        def run(*tensors, scalars=scalars, given=None):
            arrays = [np.asarray(opgen.asarray(it.detach())) for it in tensors]
            assert [(it.shape, it.dtype) for it in arrays] == [(it.shape, it.dtype) for it in inputs]
            if fault := first_fault(request.results, arrays, scalars):
                raise fault.error(fault.message)
            results = []
            for value, view in zip(evaluate(request.results, arrays, scalars), outputs):
                steps = [it // view.dtype.itemsize for it in view.strides]
                result = torch.empty_strided(view.shape, steps, dtype=getattr(torch, view.dtype.name))
                results.append(result.copy_(torch.from_numpy(np.array(value.value))))
            return results

        run.unrolled = lambda general, updates=(): general
        return run


EVALUATOR = Evaluator(NoKernels())


def device_of(home):
    return "cpu" if home == "evaluator" else home


def options_for(home, **options):
    return options | ({"bundle": EVALUATOR} if home == "evaluator" else {})


def compiled(function, home, dynamic=None, **options):
    """The compiled function, and a list that gets the report of each graph."""
    reports = []
    torch.compiler.reset()
    options = options_for(home, report=reports.append, **options)
    return torch.compile(function, backend="opgen", dynamic=dynamic, options=options), reports


def telling_strides(tensor):
    return [stride for extent, stride in zip(tensor.shape, tensor.stride()) if extent > 1 and tensor.numel()]
