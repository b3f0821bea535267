"""A bad call raises its class, with the value and the rule, before anything is compiled or written."""

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen import InvalidArgument, Unimplemented
from opgen_runtime._launch import KernelSource
from opgen_runtime._ops.operators import Operators

pytestmark = pytest.mark.no_compile


class NoKernels(KernelSource):
    def choose(self, *arguments):
        raise AssertionError("the call got as far as a kernel")

    module = choose


ops = Operators(NoKernels())


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


X, OUT = ones(2, 3, 4), ones(2, 3, 4)
HALF, INTS = X.astype("f2"), X.astype("i1")
LONG = np.broadcast_to(np.float32(0), (2**31 + 1,))

INVALID = [
    ("axis 3 is out of range for the shape 2x3x4", lambda: ops.softmax(X, 3, out=OUT)),
    ("axis -4", lambda: ops.log_softmax_backward(X, X, -4, out=OUT)),
    ("whole number, not 1.0", lambda: ops.softmax(X, 1.0)),
    ("whole number, not None", lambda: ops.max(X, (None,))),
    ("a scalar has no axis", lambda: ops.softmax(np.float32(1))),
    ("at most 12 axes", lambda: ops.softmax(ones(*[1] * 13))),
    ("unknown type 'f33'", lambda: ops.softmax(X, dtype="f33")),
    ("ambiguous", lambda: ops.softmax(X, dtype="f8")),
    ("must hold numbers", lambda: ops.softmax(["a"])),
    ("must hold numbers", lambda: ops.softmax(None)),
    ("not an array", lambda: ops.softmax([[1.0], [1.0, 2.0]])),
    ("masked", lambda: ops.softmax(np.ma.masked_array(X))),
    ("true or false", lambda: ops.softmax(X, inf_as_zero="no")),
    ("out has the shape 2x3x4, but must have 3x4", lambda: ops.softmax(X[0], out=OUT)),
    ("out has type f32, but must have f16", lambda: ops.softmax(X, dtype="f16", out=OUT)),
    ("read-only", lambda: ops.softmax(X, out=np.broadcast_to(OUT, OUT.shape))),
    ("not list", lambda: ops.softmax(X, out=X.tolist())),
    ("byte order", lambda: ops.softmax(X, out=X.astype(">f4"))),
    ("overlap each other", lambda: ops.softmax(X, out=np.lib.stride_tricks.as_strided(OUT, strides=(4, 4, 4)))),
    ("does not have the layout", lambda: ops.softmax(X, layout="acb", out=OUT)),
    ("dy has the shape 3x4", lambda: ops.softmax_backward(X, X[0], out=OUT)),
    ("accumulation mode 'fast'", lambda: ops.softmax(X, accumulation="fast")),
    ("one real number", lambda: ops.softmax(INTS, src_scale=1j)),
    ("did you mean 'relu'", lambda: ops.softmax(X, post_ops=["rellu"], out=OUT)),
    ("alpha <= beta", lambda: ops.softmax(X, post_ops=[("clip", 2, 1)], out=OUT)),
    ("relu_dst needs alpha >= 0", lambda: ops.softmax(X, post_ops=[("relu_dst", -1)])),
    ("elu_dst needs alpha >= 0", lambda: ops.softmax(X, post_ops=[("elu_dst", -1)])),
    ("needs the rank of 2x3x4", lambda: ops.softmax(X, post_ops=[("add", ones(4))], out=OUT)),
    ("equal or 1", lambda: ops.softmax(X, post_ops=[("add", ones(1, 2, 1))])),
    ("takes one array", lambda: ops.softmax(X, post_ops=["add"])),
    ("33 post-ops", lambda: ops.softmax(X, post_ops=["abs"] * 33)),
    ("must be a list", lambda: ops.softmax(X, post_ops="abs")),
    ("weights of shape 4 do not fit", lambda: ops.prelu(X, ones(4), out=OUT)),
    ("weights of shape 3x4 do not fit", lambda: ops.prelu(X, ones(3, 4))),
    ("weights of shape 1x2x1 do not fit", lambda: ops.prelu(X, ones(1, 2, 1))),
    ("do not fit x of shape 2x1x4", lambda: ops.prelu(X[:, :1], X)),
    ("at most 5 axes", lambda: ops.prelu(ones(*[1] * 6), 1)),
    ("dy has the shape", lambda: ops.prelu_backward(X, 1, X[:1], out=(OUT, None))),
    ("dw has the shape", lambda: ops.prelu_backward(X, ones(3), X, out=(OUT, ones(4)))),
    ("tuple of 2", lambda: ops.prelu_backward(X, 1, X, out=OUT)),
    ("two arrays of out overlap", lambda: ops.prelu_backward(X, X, X, out=(OUT, OUT))),
    ("values that s8 cannot", lambda: ops.prelu_backward(INTS[0, 0], 1, [0.5] * 4)),
    ("out has the shape", lambda: ops.prelu(HALF[0], 1, out=OUT)),  # Its type is unimplemented too.
    ("target has type f16", lambda: ops.soft_margin_loss(X, HALF, "none", out=OUT)),
    ("target has the shape 3x4", lambda: ops.soft_margin_loss(X, X[0])),
    ("out has the shape 2x3x4", lambda: ops.soft_margin_loss(X, X, "sum", out=OUT)),
    ("out has the shape 1", lambda: ops.soft_margin_loss(X, X, "none", out=ones(1))),
    ("out has type f32", lambda: ops.soft_margin_loss(HALF, HALF, "none", out=OUT)),
    ("unknown reduction 'avg'", lambda: ops.soft_margin_loss(X, X, "avg")),
    ("unless it is a scalar", lambda: ops.soft_margin_loss_backward(X, X, X[0], out=OUT)),
    ("dy has type f16", lambda: ops.soft_margin_loss_backward(X, X, HALF, out=OUT)),
    ("axis 3", lambda: ops.max(X, 3)),
    ("is empty", lambda: ops.argmin(ones(3, 0), 1)),
    ("int32 or int64", lambda: ops.argmax(X, index_dtype="int16")),
    ("needs int64", lambda: ops.argmax(LONG, index_dtype="int32")),
    ("true or false", lambda: ops.min(X, keepdims="False")),
    ("out has the shape", lambda: ops.max(X, out=(OUT, None))),
    ("out has type f16", lambda: ops.max(X, out=(ones(2, 3, dtype="f2"), None))),
    ("each of the array's 3 axes", lambda: ops.asarray(X, layout="nchw")),
    ("each of the array's 3 axes", lambda: ops.asarray(X, layout="aab")),
    ("each capital needs a block", lambda: ops.asarray(X, layout="aBc")),
    ("not a format tag", lambda: ops.asarray(X, layout="row-major")),
    ("negative extent", lambda: ops.empty((2, -1))),
    ("overflows 64 bits", lambda: ops.empty((2**40, 2**40))),
    ("needs 2 strides", lambda: ops.empty((2, 3), strides=(1,))),
    ("holds numbers", lambda: ops.empty((2,), object)),
    ("at most 12 axes", lambda: opgen.Descriptor((1,) * 13)),
    ("did you mean 'cuda'", lambda: ops.softmax(X, device="cudaa", out=OUT)),
]
UNIMPLEMENTED = [
    ("type s32", lambda: ops.softmax(X.astype("i4"), out=OUT)),
    ("type s32", lambda: ops.softmax(X, dtype="s32")),
    ("complex64", lambda: ops.softmax(X.astype("c8"))),
    ("type s8", lambda: ops.softmax_backward(INTS, INTS, out=OUT)),
    ("dy has type f16", lambda: ops.softmax_backward(X, HALF, out=OUT)),
    ("scales need s8 or u8", lambda: ops.softmax(X, src_scale=2, out=OUT)),
    ("one number for the whole array", lambda: ops.softmax(INTS, dst_scale=[1, 2, 3], out=OUT)),
    ("no dst_zero_point", lambda: ops.softmax(INTS, dst_zero_point=3)),
    ("no weights_scale", lambda: ops.softmax(INTS, weights_scale=3)),
    ("no sum post-op", lambda: ops.softmax(X, post_ops=["sum"], out=OUT)),
    ("no prelu post-op", lambda: ops.softmax(X, post_ops=[("prelu", X)])),
    *(("accumulation mode", lambda mode=mode: ops.softmax(X, accumulation=mode)) for mode in ("f32", "f16", "s32")),
    ("no src_scale", lambda: ops.softmax_backward(X, X, src_scale=2, out=OUT)),
    ("no post_ops", lambda: ops.log_softmax_backward(X, X, post_ops=["abs"])),
    ("out has type f32", lambda: ops.prelu(HALF, 1, out=OUT)),
    ("dy has type f16", lambda: ops.prelu_backward(X, 1, HALF, out=(OUT, None))),
    ("dw has type f16", lambda: ops.prelu_backward(X, ones(3), X, out=(OUT, ones(3, dtype="f2")))),
    ("x has type s16", lambda: ops.prelu(X.astype("i2"), 1)),
    ("weights has type complex128", lambda: ops.prelu(X, [1j])),
    ("no post_ops", lambda: ops.prelu(X, 1, post_ops=["abs"])),
    ("x has type s8", lambda: ops.soft_margin_loss(INTS, INTS)),
]


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        pytest.param(error, words, call, id=words)
        for error, calls in ((InvalidArgument, INVALID), (Unimplemented, UNIMPLEMENTED))
        for words, call in calls
    ],
)
def test_refusal(error, words, call):
    with pytest.raises(error) as raised:
        call()
    assert words in str(raised.value)
    assert (OUT == 1).all()


def test_a_misspelt_keyword_is_still_a_type_error():
    with pytest.raises(TypeError, match="axes"):
        ops.softmax(X, axes=1)


@pytest.mark.parametrize(
    "name", ["InvalidArgument", "Unimplemented", "CompileError", "KernelNotFound", "BundleError", "DeviceError"]
)
def test_both_packages_export_the_same_errors(name):
    assert getattr(opgen, name) is getattr(opgen_runtime, name)
    assert issubclass(getattr(opgen, name), opgen.OpgenError)


def test_errors_are_also_pythons_own():
    assert issubclass(InvalidArgument, ValueError) and issubclass(Unimplemented, NotImplementedError)
