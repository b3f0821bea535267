"""Each operator that the back end translates or decomposes, against eager, on torch's own OpInfo samples."""

import functools
import itertools
import math
import os

import pytest
from compiling import HOMES, backend, device_of, options_for, telling_strides, torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as trees

from opgen_runtime.torch._backend.aten import TRANSLATIONS
from opgen_runtime.torch._backend.decompositions import decompositions
from opgen_runtime.torch._backend.values import name_of as name_of_target

pytest.importorskip("expecttest")
op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
# torch cannot trace the first kind, and has no arithmetic for the second's type.
op_db = [it for it in op_db if not it.name.startswith(("jiterator", "chalf"))]

_TYPES = "float32 bfloat16 int32 bool float64 float16 uint8 int64"
SAMPLES = int(os.environ.get("OPGEN_TEST_SAMPLES", "1000"))
TYPES = [getattr(torch, it) for it in os.environ.get("OPGEN_TEST_TYPES", _TYPES).split()]
QUICK = ("div.floor_rounding", "clamp", "where", "nn.functional.layer_norm", "nn.functional.nll_loss", "topk", "cumsum")
MASKED = ("__getitem__", "index_put")
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def name_of(op):
    return op.name + f".{op.variant_test_name}" * bool(op.variant_test_name)


def is_ours(module):
    """Whether opgen has work in the graph, and knows all of it."""
    names = {name_of_target(it.target).rstrip("_") for it in module.graph.nodes if it.op == "call_function"}
    known = {*map(name_of_target, [*TRANSLATIONS, *decompositions()])}
    return bool(names & known) and names <= known | {"empty", "lift_fresh"}


def call_of(op, sample):
    """The sample as a function of its tensors alone. A view is copied, so that a kernel reads through it."""
    leaves, structure = trees.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, it in enumerate(leaves) if isinstance(it, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors))
        first, args, kwargs = trees.tree_unflatten([given.get(n, it) for n, it in enumerate(leaves)], structure)
        results = [it for it in trees.tree_leaves(op(first, *args, **kwargs)) if isinstance(it, torch.Tensor)]
        return [it.clone() if it._is_view() else it for it in results]

    return call, [leaves[place] for place in places]


def fresh(tensor, dtype=None):
    """A copy with the same strides, since some operators write into their arguments."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    memory = tensor.detach().as_strided([size], [1], 0).to(dtype or tensor.dtype, copy=True)
    return (
        memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        .detach()
        .requires_grad_(tensor.requires_grad)
    )


def outcome(call, tensors, widen=False):
    """The results, then the gradients."""
    tensors = [fresh(it, torch.float64 if widen and it.is_floating_point() else it.dtype) for it in tensors]
    results = call(*tensors)
    ends, starts = ([it for it in group if it.requires_grad] for group in (results, tensors))
    if not ends or not starts:
        return results, []
    slopes = [(torch.arange(it.numel(), device=it.device) % 7 - 2).view(it.shape).to(it.dtype) / 4 for it in ends]
    return results, torch.autograd.grad(ends, starts, slopes, allow_unused=True, materialize_grads=True)


def is_close(found, wanted):
    if not found.is_floating_point():
        return torch.equal(found, wanted)
    wanted = wanted.where(wanted.to(found.dtype).isfinite(), wanted.to(found.dtype))  # An f64 may overflow the type.
    tolerance, finite = TOLERANCES[found.dtype], wanted[wanted.isfinite()].abs()
    scale = float(finite.double().mean()) if finite.numel() else 0
    return torch.allclose(found.double(), wanted.double(), tolerance, tolerance * max(scale, 0.1), equal_nan=True)


def check(op, sample, home):
    """Whether the sample was one for opgen."""
    call, tensors = call_of(op, sample)
    if any(it.layout is not torch.strided for it in tensors):
        return False
    try:
        module = make_fx(call)(*(fresh(it).detach() for it in tensors))
    except RuntimeError:  # It reads its data while it is traced.
        return False
    # By default Dynamo ends a graph at an index that is a mask, and this test goes round Dynamo.
    if not is_ours(module) or (op.name in MASKED and any(it.dtype is torch.bool for it in tensors[1:])):
        return False
    wanted = outcome(call, tensors)
    precise = functools.cache(lambda: [*itertools.chain(*outcome(call, tensors, widen=True))])
    found = outcome(backend.compile_graph(module, [*map(fresh, tensors)], options=options_for(home)), tensors)
    assert [telling_strides(it) for it in found[0]] == [telling_strides(it) for it in wanted[0]], sample
    for place, (ours, theirs) in enumerate(zip(itertools.chain(*found), itertools.chain(*wanted), strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), sample
        ours, theirs = ours.detach(), theirs.detach()
        if op.name == "topk" and place:  # torch breaks ties as it likes.
            continue
        # Where eager's own rounding shows, the answer in f64 decides.
        assert is_close(ours, theirs) or is_close(ours, precise()[place].detach()), (place, sample, ours, theirs)
    return True


def check_type(op, dtype, home, count):
    """How many samples were opgen's, of at most `count` that are spread over all."""
    device = device_of(home)
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    samples, checked = list(op.sample_inputs(device, dtype, requires_grad=has_gradient)), 0
    for place, sample in enumerate(samples[:: -max(1, math.ceil(len(samples) / count))]):
        if place == 4 and not checked:
            break
        checked += check(op, sample, home)
    return checked


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize(
    "op", [pytest.param(it, id=name_of(it), marks=[pytest.mark.slow] * (name_of(it) not in QUICK)) for it in op_db]
)
def test_samples(op, home, request, record_property):
    count, types = (SAMPLES, TYPES) if request.node.get_closest_marker("slow") else (2, TYPES[:3])
    checked, failures = 0, []
    for dtype in (it for it in types if op.supports_dtype(it, device_of(home))):
        try:
            checked += check_type(op, dtype, home, count)
        except Exception as error:
            failures.append(error)
        if not checked and not failures:
            break
    record_property("samples", checked)
    if failures:
        raise ExceptionGroup(f"{name_of(op)} fails in {len(failures)} types", failures)
    if not checked:
        pytest.skip("the operator stays with torch")
