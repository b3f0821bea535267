"""Each built-in operator as a program."""

import numpy as np
import pytest

import opgen
from opgen import Dim

DIMS = {"m": Dim("m", min=1), "n": Dim("n", min=3, max=5000), "c": Dim("c", max=64)}
# An argument is its axes, with a type after a colon; anything else is fixed.
CALLS = [
    ("softmax", ["m n"], {"axis": 0}),
    ("prelu", ["m c n", "c"], {}),
    ("soft_margin_loss", ["m n", "m n"], {}),
    ("max", ["m n"], {"axis": 1}),
    ("transform", [lambda a, b: a * b + 2, "m n", "n"], {}),
]
MORE_CALLS = [
    ("log_softmax", ["m c n:float16"], {"axis": 1}),
    ("softmax", ["m n"], {"post_ops": ["relu"], "dropout": 0.25, "dropout_key": 7, "dropout_mask": True}),
    ("softmax_backward", ["m n", "m n"], {}),
    ("log_softmax_backward", ["m n", "m n"], {"axis": 0}),
    ("prelu", ["m n", 0.25], {}),
    ("prelu_backward", ["m c n", "c", "m c n"], {}),
    ("soft_margin_loss", ["m n", "m n"], {"reduction": "none"}),
    ("soft_margin_loss_backward", ["m c", "m c", 1.5], {}),
    ("argmin", ["m n:int8"], {"axis": None}),
    ("min", ["m c n"], {"axis": (0, 2), "keepdims": True}),
    ("transform_reduce", [lambda a: a * a, "m c"], {}),
    ("rms_norm", ["m n"], {}),
    ("rms_norm_backward", ["m n", "n", "m n"], {}),
    ("layer_norm", ["m n", "n"], {}),
    ("layer_norm_backward", ["m n", "n", "m n"], {}),
    ("cross_entropy", ["m n", "m:uint8"], {"label_smoothing": 0.1}),
    ("cross_entropy_backward", ["m n", "m:uint8", 1.0], {}),
    ("top_k", ["m n", 3], {}),
    ("cumsum", ["m n"], {"axis": 0}),
    ("reorder", ["m c n", "acb"], {}),
]


def arguments(specs, **extents):
    random = np.random.default_rng(0)

    def array(spec):
        axes, _, dtype = spec.partition(":")
        values = random.standard_normal([extents[it] for it in axes.split()])
        return (abs(values) % 3 if dtype == "uint8" else values * 2).astype(dtype or np.float32)

    return [array(it) if is_array(it) else it for it in specs]


def is_array(spec):
    return isinstance(spec, str) and spec.partition(":")[0].split()[0] in DIMS


def exported(op, specs, keywords):
    shapes = [[DIMS[axis] for axis in it.partition(":")[0].split()] if is_array(it) else None for it in specs]
    return opgen.export(getattr(opgen, op), arguments(specs, m=4, n=4, c=4), keywords, dynamic_shapes=shapes)


@pytest.mark.parametrize("op, specs, keywords", CALLS + MORE_CALLS)
def test_an_operator_has_a_kernel_for_every_extent(op, specs, keywords):
    program = exported(op, specs, keywords).program_on(opgen._jit.resolve_target("cuda:sm_90"))
    steps = [step for it in program.variants for step in getattr(it, "steps", ())]
    assert steps and all(any(it.guard == 1 and not it.uses_clusters for it in step.alternatives) for step in steps)


@pytest.mark.parametrize(
    "op, specs, keywords", [*CALLS, *(pytest.param(*it, marks=pytest.mark.slow) for it in MORE_CALLS)]
)
def test_an_exported_operator_gives_the_operators_results(op, specs, keywords, device):
    program = exported(op, specs, keywords)
    for m, n, c in (1, 3, 1), (37, 1001, 0 if device == "cpu" else 5):
        given = arguments(specs, m=m, n=n, c=c)
        found = program(*(it for it in given if isinstance(it, np.ndarray)), device=device)
        wanted = getattr(opgen, op)(*given, **keywords, device=device)
        assert type(found).__name__ == type(wanted).__name__
        for got, own in zip(*(it if isinstance(it, tuple) else (it,) for it in (found, wanted)), strict=True):
            assert (got.shape, got.dtype) == (own.shape, own.dtype)
            np.testing.assert_allclose(got, own, rtol=2e-3 if own.dtype == np.float16 else 1e-4, atol=1e-5)
