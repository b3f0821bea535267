"""Sharing memory with libraries that speak only DLPack, on the CPU and on a pretend GPU."""

import weakref

import numpy as np
import pytest

import opgen
from isolation import with_jax
from opgen_runtime._arrays import dlpack
from opgen_runtime._arrays.host import bytes_at
from opgen_runtime._devices import registry
from pretend_gpu import NAME, Capsule, PretendArray, PretendGpu

VIEWS = {
    "whole": lambda x: x,
    "offset": lambda x: x[1:, 3:],
    "strided": lambda x: x[::2, 1::3],
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[1], x.shape),
    "empty": lambda x: x[:0],
}


def data(seed=0):
    return np.random.default_rng(seed).standard_normal((6, 37)).astype(np.float32)


def assert_softmax(y, x):
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(-1, keepdims=True), rtol=2e-6)


class Old:
    """A producer from before DLPack 1.0, without the array API."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


@pytest.fixture(scope="module")
def pretend_device():
    registry._open[NAME] = PretendGpu()
    yield registry._open[NAME]
    del registry._open[NAME]


@pytest.fixture
def pretend(pretend_device):
    pretend_device.release_idle()
    return pretend_device


@pytest.mark.parametrize("view", ["whole", "offset", "strided", "transposed", "empty"])
@pytest.mark.parametrize("version", [None, (1, 0)])
def test_numpy_shares_a_tensor(view, version):
    x = VIEWS[view](data())
    y = np.from_dlpack(Capsule(opgen.asarray(x).__dlpack__(max_version=version)))
    np.testing.assert_array_equal(y, x, strict=True)
    assert x.size == 0 or (y.ctypes.data, y.strides) == (x.ctypes.data, x.strides)


def flags_of(capsule):
    return dlpack._contents(capsule).flags


def test_a_reversed_tensor_is_exported_as_a_read_only_copy():
    x = data()
    tensor = opgen.asarray(x[::-1, ::-2])
    y = np.from_dlpack(tensor)
    np.testing.assert_array_equal(y, x[::-1, ::-2])
    assert min(y.strides) > 0 and not y.flags.writeable
    # In older NumPy nothing that comes through DLPack is writable.
    assert np.from_dlpack(tensor, copy=True).flags.writeable == np.from_dlpack(x, copy=True).flags.writeable
    with pytest.raises(BufferError, match="negative stride"):
        np.from_dlpack(tensor, copy=False)
    assert np.shares_memory(np.from_dlpack(opgen.asarray(x[::-1][:1])), x)


def test_copies_say_that_they_are(pretend):
    is_copied, tensor, version = 2, opgen.asarray(data(), device=NAME), {"max_version": (1, 0)}
    assert flags_of(tensor.__dlpack__(**version)) == 0
    assert flags_of(tensor.__dlpack__(copy=True, **version)) == is_copied
    assert flags_of(tensor.__dlpack__(dl_device=(1, 0), **version)) == is_copied
    assert flags_of(tensor[::-1].__dlpack__(**version)) & is_copied


def test_an_export_keeps_its_memory_alive_and_no_longer():
    x = data()
    alive, exported, unused = weakref.ref(x), np.from_dlpack(opgen.asarray(x)), opgen.asarray(x).__dlpack__()
    del x, unused
    assert alive() is not None
    del exported
    assert alive() is None


def test_a_copy_is_made_only_on_request(device):
    x = data()
    tensor = opgen.asarray(x, device=device)[1:, ::2]
    y = np.from_dlpack(tensor, device="cpu", copy=True)
    np.testing.assert_array_equal(y, x[1:, ::2])
    assert not np.shares_memory(x, y)
    if device != "cpu":
        with pytest.raises(BufferError, match="only as a copy"):
            np.from_dlpack(tensor, device="cpu", copy=False)


def test_a_blocked_tensor_is_not_exported():
    with pytest.raises(BufferError, match="blocked"):
        opgen.empty((2, 19, 3, 3), layout="nChw16c").__dlpack__()


def test_an_unknown_library_gets_a_tensor():
    x, out = data(), data()
    assert_softmax(opgen.softmax(Old(x)).numpy(), x)
    given = Old(out)
    assert opgen.softmax(x, out=given) is given
    assert_softmax(out, x)


def test_a_type_that_we_lack_is_named():
    with pytest.raises(opgen.Unimplemented, match="code 5"):
        opgen.softmax(Old(np.ones(3, np.complex64)))


@pytest.mark.parametrize("view", VIEWS)
def test_views_on_a_gpu(pretend, view):
    x = VIEWS[view](data())
    y = opgen.softmax(PretendArray(x))
    assert isinstance(y, PretendArray)
    assert_softmax(y.values, x)


@pytest.mark.parametrize("start", range(5))
def test_an_output_on_a_gpu_keeps_its_gaps(pretend, start):
    x, whole = data(), np.full((6, 80), 7, np.float32)
    window = np.s_[:, start : start + 74 : 2]
    opgen.softmax(PretendArray(x), out=PretendArray(whole[window]))
    assert_softmax(whole[window], x)
    whole[window] = 7
    assert (whole == 7).all()


def test_a_call_waits_for_the_callers_stream(pretend):
    x = data()
    pretend.other.queued.append(lambda: np.copyto(x, data(1)))
    assert_softmax(opgen.softmax(PretendArray(x)).values, data(1))
    pretend.other.queued.append(lambda: np.copyto(x, data(2)))
    np.testing.assert_array_equal(opgen.asarray(PretendArray(x)).numpy(), data(2))


def test_an_export_waits_for_our_queue(pretend):
    y = opgen.softmax(opgen.asarray(data(3), device=NAME))
    assert pretend.queued
    assert_softmax(PretendArray.from_dlpack(y).values, data(3))


def test_borrowed_memory_lives_until_the_kernel_is_done(pretend):
    x = data()
    alive, y = weakref.ref(x), opgen.softmax(opgen.asarray(PretendArray(x)))
    del x
    assert pretend.queued and alive() is not None
    assert_softmax(y.numpy(), data())
    assert alive() is None


def test_a_call_keeps_nothing_alive(pretend):
    x = data()
    alive = weakref.ref(x)
    opgen.softmax(PretendArray(x))
    del x
    assert alive() is None


def test_lent_memory_is_reused_only_after_the_other_stream_is_done(pretend):
    y, seen = opgen.softmax(opgen.asarray(data(), device=NAME)), []
    address = PretendArray.from_dlpack(y).values.ctypes.data
    late_reader = bytes_at(address, data().nbytes, None).view(np.float32).reshape(data().shape)
    pretend.other.queued.append(lambda: seen.append(late_reader.copy()))
    del y
    others = [opgen.asarray(data(1), device=NAME) for _ in range(3)]
    assert address in [PretendArray.from_dlpack(it).values.ctypes.data for it in others]
    assert_softmax(seen[0], data())


def test_aliases_of_our_tensors_are_seen(pretend):
    tensor = opgen.asarray(data(), device=NAME)
    alias = PretendArray.from_dlpack(tensor).values
    with pytest.raises(opgen.InvalidArgument, match="overlaps"):
        opgen.softmax(tensor[:5], out=PretendArray(alias[1:]))
    with pytest.raises(opgen.InvalidArgument, match="overlaps"):
        opgen.softmax(PretendArray(alias[1:]), out=tensor[:5])
    opgen.softmax(tensor[:3], out=PretendArray(alias[3:]))
    assert_softmax(alias[3:], data()[:3])
    opgen.softmax(PretendArray(alias[:3]), out=tensor[:3])
    assert_softmax(alias[:3], data()[:3])


def test_read_only_arrays_stay_so(pretend):
    frozen = PretendArray(data(), writable=False)
    for out in (frozen, opgen.asarray(frozen), opgen.asarray(frozen)[:]):
        with pytest.raises(opgen.InvalidArgument, match="read-only"):
            opgen.softmax(data(), out=out)
    assert not PretendArray.from_dlpack(opgen.asarray(frozen)).values.flags.writeable


def test_arrays_on_two_devices_are_refused(pretend):
    with pytest.raises(opgen.InvalidArgument, match=f"different devices, cpu and {NAME}"):
        opgen.softmax_backward(PretendArray(data()), Old(data()))


def test_results_return_to_where_the_arrays_live(pretend):
    assert_softmax(opgen.softmax(PretendArray(data()), device="cpu").values, data())


def test_jax_arrays_make_the_round_trip():
    with_jax(round_trip_of_jax_arrays)


def round_trip_of_jax_arrays():
    jax = pytest.importorskip("jax")
    x = jax.device_put(data(), jax.devices("cpu")[0]) * 2
    assert jax.numpy.from_dlpack(opgen.asarray(x)).unsafe_buffer_pointer() == x.unsafe_buffer_pointer()
    for layout in (None, "ba"):
        y = opgen.softmax(x, layout=layout)
        assert isinstance(y, jax.Array)
        assert_softmax(y + 0, 2 * data())
    np.testing.assert_array_equal(opgen.argmax(x), data().argmax(-1))
    assert opgen.softmax(x.astype("bfloat16")).dtype == "bfloat16"
    with pytest.raises(opgen.InvalidArgument, match="read-only"):
        opgen.softmax(x, out=x)
    with pytest.raises(opgen.InvalidArgument, match="jax_enable_x64"):
        opgen.transform_reduce(lambda v: v, jax.numpy.full(100, 2**30, "int32", device=x.device))
    with pytest.raises(opgen.InvalidArgument, match="DLPack"):
        jax.jit(opgen.softmax)(x)
