import numpy as np
import pytest

import opgen
from opgen import Descriptor, InvalidArgument, Unimplemented
from opgen_runtime._graph import graph_of
from opgen_runtime._ops import OPERATORS
from opgen_runtime._verify.check import check_case
from opgen_runtime._verify.suites.quick import examples

SHAPE = (2, 19, 3, 5)
X, W = Descriptor(SHAPE), Descriptor((1, 19, 1, 1))


@pytest.mark.slow_cases(but="^(reorder|softmax|prelu_backward|layer_norm|max|transform|fuse)$")
@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_can_be_prepared(name):
    (case,) = examples(name)[0].cases
    described = case.with_arrays(lambda _, view: Descriptor._of(view))
    bound = case.bound(None, described)
    op = opgen.prepare(name, *bound.args[1:], **bound.keywords)

    def call(arguments):
        arrays = []
        for key in case.arguments:
            values = arguments[key] if type(arguments[key]) in (list, tuple) else [arguments[key]]
            arrays += [it for it in values if isinstance(it, opgen.Tensor)]
        return op(*arrays, out=arguments["out"])

    assert check_case(opgen._operators, case, "cpu", call=call).status == "passed"
    assert op.direction == ("backward" if name.endswith("_backward") else "forward_training")
    assert op.descriptor("out") == Descriptor._of(case.planned()[0].outputs[0])


def test_any_is_resolved_as_in_onednn():
    x, free = Descriptor(SHAPE, "f32", "nChw16c"), Descriptor(SHAPE, "f32", "any")
    weights = Descriptor((1, 1, 1, 1), "f32", "any")
    forward = opgen.prepare("prelu", x, weights, out=free, direction="forward_inference")
    assert (forward.kind, forward.direction) == ("prelu", "forward_inference")
    assert forward.descriptor("dst") == forward.descriptor(17) == forward.descriptor("y") == x
    assert forward.descriptor("weights").nbytes == 16 * 4
    assert not any(map(forward.descriptor, ["diff_src", "diff_dst", "diff_weights", 129, 64]))
    dy = Descriptor(SHAPE, "f32", "nhwc")
    backward = opgen.prepare("prelu_backward", x, weights, dy, out=(free, weights))
    assert backward.descriptor("diff_src") == dy
    assert backward.descriptor("diff_weights") == backward.descriptor(33) == forward.descriptor("weights")
    assert backward.descriptor("dst") == Descriptor()


def test_a_described_output_is_what_calls_return(device):
    out = Descriptor((6, 40), "f16", strides=(1, 8))
    op = opgen.prepare("softmax", Descriptor((6, 40)), out=out, device=device)
    for seed in range(3):
        x = np.random.default_rng(seed).standard_normal((6, 40), np.float32)
        y = op(x)
        assert (y.dtype, y.strides) == (np.float16, (2, 16))
        np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-3)
    assert op(opgen.asarray(x, device)).descriptor == out


def test_workspace(device):
    x = Descriptor((3, 100_003))
    assert opgen.prepare("soft_margin_loss", x, x, "none", device=device).workspace_bytes == 0
    assert 0 < opgen.prepare("soft_margin_loss", x, x, "mean", device=device).workspace_bytes < x.nbytes / 16


@pytest.mark.parametrize(
    ("error", "arguments", "keywords"),
    [
        (InvalidArgument, ("prelu", Descriptor(SHAPE, "f32", "any"), W), {}),
        (InvalidArgument, ("prelu", X, Descriptor((19, 1, 1))), {}),
        (InvalidArgument, ("prelu", X, W), {"direction": "backward"}),
        (InvalidArgument, ("prelu", X, W), {"out": Descriptor((2, 19), "f32", "any")}),
        (InvalidArgument, ("prelu", X, W), {"out": Descriptor((2, 19, 3, 4), "f16", "nhwc"), "src_scale": 2}),
        (InvalidArgument, ("prelu", X), {}),
        (InvalidArgument, ("prelu", X, Descriptor()), {}),
        (InvalidArgument, ("prelu", X, W), {"out": "nchw"}),
        (InvalidArgument, ("prelu_backward", X, W, X), {"out": X}),
        (InvalidArgument, ("relu", X), {}),
        (InvalidArgument, ("softmax", X, 4), {}),
        (Unimplemented, ("prelu", X, W), {"out": Descriptor(SHAPE, "f32", "nhwc")}),
        (Unimplemented, ("prelu", X, W), {"out": Descriptor(SHAPE, "f16", "any")}),
        (Unimplemented, ("prelu", X, W), {"post_ops": ["relu"]}),
        (Unimplemented, ("prelu_backward", X, W, X), {"out": (Descriptor(SHAPE, "f32", "nhwc"), W)}),
    ],
)
def test_errors_come_before_any_compiling(error, arguments, keywords, monkeypatch):
    monkeypatch.setattr(opgen._operators, "ready", lambda *_: pytest.fail("a kernel was asked for"))
    with pytest.raises(error):
        opgen.prepare(*arguments, **keywords)


def test_arrays_must_match_their_descriptors():
    op = opgen.prepare("prelu", X, W, post_ops=[])
    x, w = -np.ones(SHAPE, np.float32), np.full(W.shape, 0.5, np.float32)
    assert (op(x, w) == -0.5).all()
    for wrong in (x[:1], x.astype(np.float16), np.asfortranarray(x)):
        with pytest.raises(InvalidArgument, match="prepared as"):
            op(wrong, w)
        with pytest.raises(InvalidArgument, match="prepared as"):
            op(x, w, out=wrong)
    with pytest.raises(InvalidArgument, match="takes 2 arrays"):
        op(x)
    with pytest.raises(InvalidArgument, match="did you mean 'weights'"):
        op.descriptor("weight")


class SharingFloat(np.float32):
    """NumPy's scalars have this method from version 2.6 on."""

    def __dlpack__(self, **options):
        return np.asarray(self).__dlpack__(**options)


def test_a_scalar_that_speaks_dlpack_is_still_a_number():
    x, eps = np.float32([[3, 4]]), SharingFloat(3.5)
    np.testing.assert_allclose(opgen.prepare("rms_norm", x, eps=eps)(x), [[0.75, 1]], rtol=1e-6)
    graph = graph_of(lambda v: v + eps, [x])
    assert [*graph.scalars] == [3.5] and not graph.captured
