"""What a Tensor has in common with NumPy's arrays."""

import numpy as np
import pytest

import opgen

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_length_item_and_transpose(device):
    tensor = opgen.asarray(VALUES, device=device)
    assert (len(tensor), len(tensor[:0]), [it.shape for it in tensor]) == (2, 0, [(3, 4)] * 2)
    assert tensor[1, 2, 3].item() == int(tensor[1:, 2, 3]) == 23 and type(tensor[0, 0, :1].item()) is float
    np.testing.assert_array_equal(tensor.T, VALUES.T)
    assert tensor[:0] and tensor[0, 0, 0]
    with pytest.raises(TypeError, match="rank 0"):
        len(tensor[0, 0, 0])
    with pytest.raises(opgen.InvalidArgument, match="2x3x4"):
        tensor.item()


@pytest.mark.parametrize("shape", [(-1,), ((4, 6),), (1, 2, -1, 2)])
def test_reshape_is_a_view_where_it_can_be(device, shape):
    tensor = opgen.asarray(VALUES, device=device)
    assert tensor.reshape(*shape)._memory is tensor._memory
    for pick in (lambda it: it, lambda it: it.T, lambda it: it[:, ::-1]):
        reshaped = pick(tensor).reshape(*shape)
        np.testing.assert_array_equal(reshaped, pick(VALUES).reshape(*shape), strict=True)
        assert reshaped.device == tensor.device


def test_reshape_of_blocked_empty_and_unfitting_tensors():
    blocked = opgen.asarray(VALUES[..., None], layout="nChw16c")
    np.testing.assert_array_equal(blocked.reshape(6, 4), VALUES.reshape(6, 4))
    assert opgen.empty((0, 3)).reshape(3, 0).shape == (3, 0)
    with pytest.raises(opgen.InvalidArgument, match=r"2x3x4.*\(5,"):
        opgen.asarray(VALUES).reshape(5, -1)


def test_a_tensor_prints_its_values(device):
    tensor = opgen.asarray(np.float32([[1, 2.5], [3, 4]]), device=device)
    facts = f"shape=(2, 2), dtype=f32, device={tensor.device})"
    assert str(tensor) == repr(tensor) == f"Tensor([[1. , 2.5],\n        [3. , 4. ]], {facts}"
    large = np.arange(2**20, dtype=np.int32).reshape(8, 2**10, 2**7)
    for pick in (lambda it: it, lambda it: it.T, lambda it: it[:, 5, 5]):
        text = np.array2string(pick(large), separator=", ", prefix="Tensor(")
        assert repr(pick(opgen.asarray(large, device=device))).startswith(f"Tensor({text}, shape=")
