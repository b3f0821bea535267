"""torch tensors as arguments of the plain operators."""

import subprocess
import sys

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen_runtime._arrays.dtypes import DTYPES

torch = pytest.importorskip("torch")

VIEWS = {
    "whole": lambda x: x,
    "offset": lambda x: x[1:, 3:],
    "strided": lambda x: x[::2, 1::3],
    "transposed": lambda x: x.T,
    "broadcast": lambda x: x[1].expand(x.shape),
    "empty": lambda x: x[:0],
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "zero": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
}


class Opaque:
    """Hides a tensor behind DLPack."""

    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__

    def __dlpack__(self):
        """Replaced on each instance."""


@pytest.fixture(params=["cpu", "cuda"])
def x(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("torch has no CUDA device")
    return torch.randn(6, 37, generator=torch.Generator().manual_seed(0)).to(request.param)


@pytest.mark.parametrize("view", VIEWS)
def test_any_view_gives_a_torch_tensor(x, view):
    x = VIEWS[view](x)
    torch.testing.assert_close(opgen.softmax(x), torch.softmax(x.clone(), -1))


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Opaque], ids=["direct", "capsule"])
def test_every_type_makes_the_round_trip_without_a_copy(x, name, wrap):
    x = x.abs().to(getattr(torch, DTYPES[name].name))[1:, 3::2]
    tensor = opgen.asarray(wrap(x))
    back = torch.from_dlpack(tensor)
    assert tensor.dtype == DTYPES[name]
    assert (back.data_ptr(), back.dtype, back.shape, back.stride()) == (x.data_ptr(), x.dtype, x.shape, x.stride())
    np.testing.assert_array_equal(tensor.numpy().astype(float), x.cpu().double().numpy())


def test_narrow_types_and_several_outputs(x):
    torch.testing.assert_close(opgen.softmax(x.bfloat16()), torch.softmax(x.bfloat16(), -1))
    assert opgen.softmax(x, dtype="f8_e4m3").dtype == torch.float8_e4m3fn
    torch.testing.assert_close(opgen.max(x), tuple(torch.max(x, -1)))
    torch.testing.assert_close(opgen.soft_margin_loss(x, x.sign()), torch.nn.functional.soft_margin_loss(x, x.sign()))


def test_out_is_written_in_place_and_returned(x):
    whole = x.new_full((6, 80), 7)
    out = whole[:, 1:75:2]
    assert opgen.softmax(x, out=out) is out
    torch.testing.assert_close(out, torch.softmax(x, -1))
    assert (whole == 7).sum() == whole.numel() - x.numel()
    assert opgen.softmax(x, out=x) is x
    torch.testing.assert_close(x, out)


def test_numpy_arrays_and_numbers_mix_in(x):
    torch.testing.assert_close(opgen.prelu(x, 0.5), torch.where(x > 0, x, x / 2))
    torch.testing.assert_close(opgen.prelu(x.cpu().numpy(), x.new_tensor(0.5)), torch.where(x > 0, x, x / 2))
    out = np.empty(x.shape, np.float32)
    assert opgen.softmax(x, out=out) is out
    np.testing.assert_allclose(out, torch.softmax(x, -1).cpu(), rtol=2e-6)


def test_the_result_returns_from_another_device(x, device):
    torch.testing.assert_close(opgen.softmax(x, device=device), torch.softmax(x, -1))


def test_bad_outputs_are_refused(x):
    outs = {"overlaps": x[1:], "overlap each other": x.clone()[0].expand(5, 37), "read-only": VIEWS["negated"](x[1:])}
    for message, out in outs.items():
        with pytest.raises(opgen.InvalidArgument, match=message):
            opgen.softmax(x[:5], out=out)
    with pytest.raises(opgen.InvalidArgument, match="overlaps"):
        opgen.softmax(opgen.asarray(x)[:5], out=x[1:])


def test_gradients_are_never_lost_silently(x):
    weight = torch.nn.Parameter(x.clone())
    with pytest.raises(opgen.InvalidArgument, match=r"opgen\.torch"):
        opgen.softmax(weight)
    with torch.no_grad():
        torch.testing.assert_close(opgen.softmax(weight), torch.softmax(x, -1))
    loss = (weight * x).sum()
    opgen.softmax(x, out=x)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_inference_mode(x):
    with torch.inference_mode():
        y = x + 0
        torch.testing.assert_close(opgen.softmax(y, out=y), torch.softmax(x, -1))


def test_tensors_without_plain_memory_are_refused(x):
    for odd in (x.to("meta"), x.to_sparse(), torch.nested.nested_tensor([x, x], layout=torch.jagged)):
        with pytest.raises(opgen.InvalidArgument, match="x cannot be shared"):
            opgen.softmax(odd)
    with pytest.raises(opgen.InvalidArgument, match="x cannot be shared"):
        torch.vmap(opgen.softmax)(x)
    with pytest.raises(opgen.Unimplemented, match="complex64"):
        opgen.softmax(torch.complex(x, x).conj())


def test_tensors_on_two_devices_are_refused(x, gpu):
    with pytest.raises(opgen.InvalidArgument, match="different devices"):
        opgen.softmax_backward(x.cpu(), opgen.asarray(x, device=gpu))


def test_transforms(x):
    torch.testing.assert_close(opgen.transform(lambda a, b: (a * b, a > b), x, x[0]), (x * x[0], x > x[0]))
    torch.testing.assert_close(opgen.transform_reduce(lambda a: a > 0, x), (x > 0).sum())


def test_prepared_operators(x):
    softmax = opgen.prepare("softmax", x, out=x, device=x.device.type)
    torch.testing.assert_close(softmax(x), torch.softmax(x, -1))
    weights = x.new_ones(())
    dx, dw = opgen.prepare("prelu_backward", x, weights, x, out=(x, weights), device=x.device.type)(x, weights, x)
    torch.testing.assert_close((dx, dw), (x, x.clamp(max=0).square().sum()))


def test_recorded_calls_run_from_a_bundle(x, tmp_path):
    with opgen.record() as recording:
        y = opgen.softmax(x)
    recording.save(tmp_path / "ops.toml")
    ops = opgen_runtime.load(opgen.build(tmp_path / "ops.toml", tmp_path / "ops.opgen"))
    assert torch.equal(ops.softmax(x), y)


def test_a_reversed_tensor_reaches_torch(x):
    values = x.cpu().numpy()
    assert torch.equal(torch.from_dlpack(opgen.asarray(values[::-1], device=x.device.type)), x.flip(0))
    assert torch.equal(torch.from_dlpack(opgen.asarray(x)[::-1, ::-2][:1]), x[-1:].flip(1)[:, ::2])


def test_a_tensor_follows_its_storage_when_torch_moves_it(x):
    expected, tensor = torch.softmax(x[1:], -1), opgen.asarray(x)[1:]
    x.resize_(10**8)
    x.new_full((6, 37), 7)
    torch.testing.assert_close(torch.from_dlpack(opgen.softmax(tensor)), expected)
    opgen.softmax(tensor, out=tensor).wait()
    torch.testing.assert_close(x[37:222].view(5, 37), expected)
    x.set_(x.new_zeros(3))  # The old storage lives on in the tensor.
    np.testing.assert_allclose(tensor.numpy(), expected.cpu(), rtol=2e-6)


def test_a_storage_that_was_shrunk_is_refused(x):
    tensor, part = opgen.asarray(x), x[1:]
    opgen.softmax(part)
    x.untyped_storage().resize_(0)
    for use in (lambda: opgen.softmax(tensor), tensor.numpy, lambda: torch.from_dlpack(tensor)):
        with pytest.raises(opgen.InvalidArgument, match="shrunk"):
            use()
    with pytest.raises(opgen.InvalidArgument, match="no memory"):
        opgen.softmax(part)


def test_memory_that_numpy_has_seen_cannot_be_resized():
    x = torch.ones(5)
    values = opgen.asarray(x).numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        x.untyped_storage().resize_(10**8)
    assert values.tolist() == [1] * 5


def test_no_library_is_imported():
    script = "import sys, opgen; opgen.softmax([1.0]); assert not {'torch', 'jax', 'cupy'} & set(sys.modules)"
    script += "; assert not {'opgen_runtime._devices.gpu', 'opgen_runtime._devices.streams'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
