"""The real launchers, IREE's and ours, on the mock driver. test_mock_drivers.py runs these in a process that has it.

The mock's memory is the host's, and it records kernels without running them.
"""

import contextlib
import ctypes
import gc
import os
import threading
import time
import types
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import opgen
import opgen_runtime
from chains import chain, dispatcher, through_iree
from opgen_runtime._arrays import bytes_at, frozen, strided_array, view_of
from opgen_runtime._devices import Copy, get_device, graphs, registry, stream_launcher
from opgen_runtime._devices.executables import read_exports
from opgen_runtime._devices.launches import load_kernels
from opgen_runtime._graph import graph_of
from opgen_runtime._launch import engine
from opgen_runtime._partition import Request, partition
from opgen_runtime._program import launcher_for
from opgen_runtime._tensors import OpenLibrary, foreign

KIND = os.environ["MOCK_KIND"]
DEVICE, STREAM = f"{KIND}:1", 7 << 40
MOCK = ctypes.CDLL(os.environ["MOCK_LIBRARY"])
vars(os).pop("memfd_create", None)  # As in conda's Pythons.


def variable(name, kind=ctypes.c_int):
    return kind.in_dll(MOCK, f"mock_{name}")


@contextlib.contextmanager
def setting(name, value, kind=ctypes.c_int):
    before, variable(name, kind).value = variable(name, kind).value, value
    try:
        yield
    finally:
        variable(name, kind).value = before


def calls():
    """What the driver was asked since the last look, as lists of words."""
    log = variable("log", ctypes.c_char * 2**20)
    text, log.value = log.value.decode(), b""
    return [line.split(" ") for line in text.splitlines()]


def kinds():
    return [call[0] for call in calls()]


class Launch(NamedTuple):
    stream: int
    pointers: list
    rest: tuple  # The name, the grid, the block, the workgroup memory and the words.


def launches(log=None):
    found = (it for it in log or calls() if it[0] == "launch")
    return [Launch(int(it[1]), [*map(int, it[6].split(",")[:-1])], (*it[2:6], it[7])) for it in found]


class Array:
    """An array of a library with a stream and an allocator, as PyTorch is."""

    def __init__(self, values):
        self.values, self.address = values, values.ctypes.data

    def __dlpack__(self):
        """Marks it as an array."""


class Library(OpenLibrary):
    current_stream, room = STREAM, 2**40
    address = staticmethod(lambda array: array.address)

    def locate(self, name, array):
        values = array.values
        steps = tuple(it // values.itemsize for it in values.strides)
        return *self.place(DEVICE, array.address, values.shape, values.dtype, steps), array

    def stream(self, device):
        return lambda: self.current_stream

    def allocate(self, device, nbytes):
        if nbytes > self.room:
            raise MemoryError("the library's own")
        kept.append(np.empty(nbytes, np.uint8))
        return kept[-1].ctypes.data, kept[-1]

    def allocator(self, view, device):
        return lambda: Array(strided_array(view, self.allocate(device, view.nbytes)[1]))


kept = []
foreign._BY_PACKAGE[Array.__module__] = Library


def array(*shape):
    return Array(np.random.default_rng(0).standard_normal(shape, np.float32))


@pytest.fixture(autouse=True, params=[0, 1], ids=["another_is_current", "it_is_current"])
def current(request):
    """No call leaves the thread with another device, context or capture mode than it had."""
    MOCK.mock_set_current(request.param)
    calls()
    yield request.param
    assert (MOCK.mock_current(), MOCK.mock_depth()) == (request.param, 0)


@pytest.fixture
def recorded(monkeypatch):
    """Has the mock record all arguments of the one module that the test goes on to use."""
    source, module = opgen._operators._source, opgen._operators._source.module

    def noting(kernel, target):
        export = read_exports(module(kernel, target))[0]
        variable("pointers").value, variable("words").value = export.bindings, export.constants
        return module(kernel, target)

    operators = type(opgen._operators)(source)
    monkeypatch.setattr(source, "module", noting)
    yield operators
    variable("pointers").value = variable("words").value = 0


@pytest.fixture
def on_irees_queue():
    with through_iree(DEVICE):
        yield


def test_the_device_opens_with_only_the_versioned_library():
    assert get_device(DEVICE).model == "Mock"
    values = np.arange(6.0)
    assert (opgen.asarray(values, device=DEVICE).numpy() == values).all()


def total(*values):
    return sum(values[1:], values[0])


CALLS = {
    "a view": (lambda ops, x: ops.softmax(x), [array(9, 41).values[1:, 3:]], 1),
    "two dispatches": (lambda ops, x: ops.softmax(x), [array(2, 300007).values], 2),
    "a size limit": (lambda ops, x: ops.transform(lambda v: v * 3.5, x, size_limit=9000), [array(40000).values], None),
    "a table and packed inputs": (
        lambda ops, *xs: ops.transform(total, *xs),
        [array(6, 9, 7).values[::2, ::2, ::2] for _ in range(16)],
        1,
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_all_launchers_make_the_same_launches(recorded, name):
    call, inputs, count = CALLS[name]
    arrays = [Array(it) for it in inputs]
    with through_iree(DEVICE):
        call(type(recorded)(recorded._source), *map(opgen.asarray, arrays)).wait()
    theirs = launches()
    call(recorded, *map(opgen.asarray, arrays)).wait()
    on_own_stream, result, ours = launches(), call(recorded, *arrays), launches()
    assert len(ours) == count or (count is None and len(ours) > 2)
    assert [it.rest for it in ours] == [it.rest for it in theirs] == [it.rest for it in on_own_stream]
    assert {it.stream for it in ours} == {STREAM}
    assert ours[0].pointers[0] == theirs[0].pointers[0] == on_own_stream[0].pointers[0] == arrays[0].address // 16 * 16
    assert result.address in ours[0].pointers
    if len(inputs) > 1:
        packed, table = (bytes_at(it, 256, None).tobytes() for it in ours[0].pointers[-2:])
        assert [packed, table] == [bytes_at(it, 256, None).tobytes() for it in theirs[0].pointers[-2:]]


def test_a_repeated_call_only_launches_on_the_stream_that_is_current(monkeypatch):
    x, weights = array(8, 128), np.float32([0.25])
    opgen.prelu(x, weights)
    calls()
    assert opgen.prelu(x, weights, out=x) is x
    assert kinds() == ["launch"]
    monkeypatch.setattr(Library, "current_stream", STREAM + 1)
    opgen.prelu(x, weights)
    assert {it[-1] if it[0] == "upload" else it[1] for it in calls() if it[0] != "allocate"} == {str(STREAM + 1)}


def test_large_constants_are_uploaded_once_and_again_if_they_change(recorded):
    x, values = array(4, 5000), array(1, 5000).values

    def uploads(weights):
        recorded.prelu(x, weights)
        log = calls()
        address = int(log[-1][6].split(",")[1])
        assert bytes_at(address, weights.nbytes, None).tobytes() == weights.tobytes()
        return [it[0] for it in log].count("upload")

    assert [uploads(it) for it in [frozen(values)] * 3] == [1, 0, 0]
    assert [uploads(values) for _ in range(2)] == [1, 1]
    for _ in range(2):
        values.flags.writeable = True
        values += 1
        values.flags.writeable = False
        assert [uploads(values) for _ in range(2)] == [1, 0]


def test_changing_constants_reuse_memory_and_wait_for_nothing(monkeypatch):
    x = array(8, 128)
    for count in (300, 600):
        calls()
        for number in range(count):
            opgen.prelu(x, count + number / 1024)
    assert set(kinds()) == {"upload", "launch"}
    monkeypatch.setattr(stream_launcher, "IDLE_BYTES", 0)
    before = variable("used", ctypes.c_size_t).value
    for length in range(5000, 50000, 5000):
        opgen.prelu(array(2, length), frozen(np.ones((1, length), np.float32)))
    assert variable("used", ctypes.c_size_t).value - before < 2 * 4 * 50000


def test_a_capture_survives_loading_and_keeps_its_constants(recorded, current):
    x = array(8, 128)
    load_kernels.cache_clear()
    with setting("capturing", STREAM, ctypes.c_void_p):
        recorded.prelu(x, 7.5 + current)
        log = calls()
        with pytest.raises(opgen.DeviceError, match="capture of a graph"):
            recorded.prelu(x, 0.5, out=np.empty((8, 128), np.float32))
    assert [it[0] for it in log if str(STREAM) in it] == ["launch"]
    for number in range(600):
        recorded.prelu(x, float(number))
    gc.collect()
    assert bytes_at(int(log[-1][6].split(",")[1]), 4, None).view(np.float32) == 7.5 + current


def test_a_fused_function_with_a_table_starts_in_a_capture_after_work_on_shared_memory():
    table, x, gpu = np.linspace(1, 2, 4096, dtype=np.float32), array(8, 4096), get_device(DEVICE)
    gpu.share((shared := opgen.empty((8, 128), device=DEVICE))._memory)
    opgen.softmax(shared)
    calls()
    with setting("capturing", STREAM, ctypes.c_void_p):
        opgen.fuse(lambda v: v * table - v.mean(-1, keepdims=True))(x)
    assert [it[0] for it in calls() if str(STREAM) in it] == ["launch"] and gpu.finished >= gpu.shared_step
    del shared
    gpu.release_idle()


def test_collecting_an_engine_calls_no_driver_since_a_capture_may_be_running(on_irees_queue):
    operators, tensor = type(opgen._operators)(opgen._operators._source), opgen.empty((8, 128), device=DEVICE)
    operators.softmax(tensor).wait()
    time.sleep(0.05)  # IREE's own threads let go of the module.
    calls()
    del operators
    gc.collect()
    assert kinds() == []
    tensor.wait()
    assert "unload" in kinds()


def test_the_two_launchers_wait_for_each_other_where_they_share_memory():
    x, gpu = array(8, 128), get_device(DEVICE)
    shared, private = opgen.asarray(x), opgen.asarray(x.values, device=DEVICE)
    opgen.softmax(x, out=x)
    opgen.softmax(private)
    assert ["wait", "all"] not in calls()
    opgen.softmax(shared, out=shared)
    opgen.softmax(x)
    log = calls()
    assert gpu.finished >= gpu.shared_step
    order = [it[1] for it in log if it[0] in ("wait", "launch")]
    assert order[-1] == str(STREAM) and order.index("all") < len(order) - 2


def test_a_failed_launch_gives_the_drivers_reason_and_changes_nothing():
    x = array(8, 128)
    with setting("launch_status", 701), pytest.raises(opgen.DeviceError, match=r"the mock's reason \(.*(MOCK|Mock)"):
        opgen.softmax(x)
    assert KIND == "cuda" or variable("last_error").value == 0
    calls()
    opgen.softmax(x)
    assert kinds() == ["launch"]


def test_running_out_of_memory_raises_the_librarys_error(monkeypatch):
    monkeypatch.setattr(Library, "room", 100)
    for call in (opgen.softmax, lambda x: opgen.softmax(x, out=x)):
        with pytest.raises(MemoryError, match="library's own"):
            call(array(2, 300007))


def test_a_thread_that_never_chose_a_device():
    x, seen = array(8, 128), types.SimpleNamespace()

    def work():
        seen.before = MOCK.mock_current()
        opgen.softmax(x)
        seen.after = MOCK.mock_current()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen.after == seen.before and kinds()[-1] == "launch"


def test_the_retry_after_running_out_of_memory_waits_for_slow_frees():
    get_device(DEVICE).release_idle()
    opgen.empty((2**20,), device=DEVICE)
    used = variable("used", ctypes.c_size_t).value
    with setting("capacity", used + 2**20, ctypes.c_size_t), setting("free_microseconds", 100_000):
        opgen.empty((2**19,), device=DEVICE)
        assert KIND == "cuda" or variable("last_error").value == 0
        with pytest.raises(opgen.DeviceError, match="cannot allocate"):
            opgen.empty((2**24,), device=DEVICE)
    assert KIND == "cuda" or variable("last_error").value == 0


STEPS, LENGTH = 12, 40
ADDRESSES = [1 << 20, 2 << 20, 3 << 20]


@pytest.fixture
def play(recorded):
    """Plays a chain of dispatches on the library's stream, checks its launches, and gives what else the driver did."""
    gpu = get_device(DEVICE)
    launcher = launcher_for(Library(), gpu)
    dispatch = dispatcher(launcher, gpu, LENGTH)
    commands = [*chain(dispatch, LENGTH, STEPS)[:-1], dispatch((2, 512), (1, 0))]
    sequence = launcher.sequence(commands)
    launcher.sequence(commands[:1])(ADDRESSES)
    (first,) = launches()

    def played(addresses=ADDRESSES):
        sequence(addresses)
        log = calls()
        places = [[addresses[n] + at for n, at in it.bindings] for it in commands]
        assert launches(log) == [Launch(Library.current_stream, it, first.rest) for it in places]
        return [it[0] for it in log if it[0] not in ("launch", "destroy")]

    return played


def test_a_sequence_becomes_a_graph_once_it_has_been_repeated(play):
    assert [play() for _ in range(5)] == [[], [], [], ["build", "graph"], ["graph"]]


@pytest.mark.parametrize("starts_early", [False, True])
def test_only_a_kernel_that_waits_by_itself_gets_a_programmatic_edge(play, monkeypatch, starts_early):
    if starts_early:
        monkeypatch.setattr(get_device(DEVICE).streams, "early_starters", range(2**64))
    with setting("programmatic_edges", 0):
        assert [play() for _ in range(4)][-1] == ["build", "graph"]
        assert variable("programmatic_edges").value == STEPS * (starts_early and KIND == "cuda")


def test_a_graph_follows_an_output_that_moves(play):
    done = [play([ADDRESSES[0], (4 + number % 2) << 20, ADDRESSES[2]]) for number in range(12)]
    assert done[-2:] == [["update", "graph"] if KIND == "cuda" else ["graph"]] * 2


def test_addresses_that_keep_changing_get_no_graph_and_few_that_change_often(play):
    assert not any(play([*ADDRESSES[:2], number << 24]) for number in range(1, 30))
    done = [play([*ADDRESSES[:2], (100 + number // 4) << 24]) for number in range(200)]
    assert 1 <= done.count(["build", "graph"]) <= 7


def test_each_stream_has_its_graph_and_a_capture_gets_plain_launches(play, monkeypatch):
    assert [play() for _ in range(4)][-1] == ["build", "graph"]
    with setting("capturing", STREAM, ctypes.c_void_p):
        assert play() == []
        monkeypatch.setattr(Library, "current_stream", STREAM + 1)
        assert [play() for _ in range(4)][-1] == ["build", "graph"]


def test_a_graph_that_the_driver_refuses_leaves_plain_launches(play):
    with setting("graph_status", 2):
        assert not any(play() for _ in range(8))
    assert KIND == "cuda" or variable("last_error").value == 0


def test_a_dropped_graph_is_destroyed_later_and_keeps_no_memory(monkeypatch):
    gpu = get_device(DEVICE)
    launcher = launcher_for(Library(), gpu)
    commands = chain(dispatcher(launcher, gpu, LENGTH), LENGTH, STEPS)
    monkeypatch.setattr(graphs, "PLAIN_PLAYS", 0)
    for is_second in (False, True):
        sequence, memories = launcher.sequence(commands), [launcher.allocate(4096) for _ in range(3)]
        sequence(memories)
        owner = weakref.ref(kept.pop())
        del memories
        assert owner() is None
        assert {"graph", *["destroy"] * is_second} <= set(kinds())
        del sequence
        assert kinds() == []


def test_a_sequence_on_tensors_is_the_same_through_a_graph_and_through_iree(recorded):
    def done_by(gpu):
        dispatch = dispatcher(gpu, gpu, LENGTH)
        commands = [*chain(dispatch, LENGTH, STEPS), Copy((1, 4), (2, 12), 20), dispatch((2, 0), (1, 0))]
        sequence = gpu.sequence(commands)
        for _ in range(5):
            calls()
            sequence([gpu.borrow(it.ctypes.data, it.nbytes, it) for it in memories])
            gpu.synchronize()
        log = calls()
        order = [it[:2] if it[0] == "copy" else it[2:] for it in log if it[0] in ("copy", "launch")]
        return order, ["graph"] in log

    memories = [np.zeros(4096, np.uint8) for _ in range(3)]
    order, has_graph = done_by(get_device(DEVICE))
    assert len(order) == STEPS + 3 and has_graph
    with through_iree(DEVICE) as gpu:
        assert done_by(gpu) == (order, False)


@pytest.mark.parametrize("launcher", [contextlib.nullcontext, through_iree], ids=["driver", "iree"])
def test_a_fault_that_a_kernel_records_is_raised_by_its_result(recorded, launcher):
    with launcher(DEVICE):
        table, at = (opgen.asarray(it, DEVICE) for it in (array(5, 8).values, np.arange(3)))
        lookup = recorded.fuse(lambda x, i: x[i])
        sound = lookup(table, at).wait()
        with setting("fault", 1):
            spoilt = lookup(table, at)
            get_device(DEVICE).synchronize()
        for take in (spoilt.numpy, spoilt.wait, spoilt.__dlpack__):
            with pytest.raises(opgen.BadIndex):
                take()
        for result in (sound, lookup(table, at)):
            result.wait().numpy()


def test_on_the_callers_stream_a_kernel_is_asked_to_trap(recorded):
    lookup, arrays = recorded.fuse(lambda x, i: x[i]), (array(5, 8), Array(np.arange(3)))
    with setting("capturing", STREAM, ctypes.c_void_p):
        lookup(*arrays)
    status = bytes_at(launches()[0].pointers[-1], 256, None).tobytes()
    assert status[0] & 2 and status[127:].startswith(b"\0opgen: an index is out of bounds")
    lookup(*arrays)
    assert kinds() == ["launch"]


def test_a_program_with_weights_never_waits_for_the_stream_and_may_start_in_a_capture():
    weights, rows = np.arange(128, dtype=np.float32), opgen.Dim("rows", min=2, max=4)
    program = opgen.export(lambda x: x * weights, (array(2, 128).values,), dynamic_shapes=({0: rows},))
    opgen.softmax(array(8, 128))
    with setting("capturing", STREAM, ctypes.c_void_p):
        program(array(2, 128))
    assert [it.stream for it in launches()][-1] == STREAM
    program(array(3, 128))
    assert kinds() == ["launch"]


def test_an_unknown_launcher_is_refused(monkeypatch):
    monkeypatch.setenv("OPGEN_LAUNCHER", "graphs")
    with pytest.raises(opgen.InvalidArgument, match="OPGEN_LAUNCHER is 'graphs', but must be driver or iree"):
        registry._open_gpu(KIND, 0)


def test_borrowed_memory_is_held_until_its_work_is_done_and_ctrl_c_ends_a_wait(monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    x = array(8, 128)
    owner = weakref.ref(x.values)
    result = opgen.softmax(opgen.asarray(x))
    del x
    with monkeypatch.context() as patch, setting("event_status", 600), pytest.raises(KeyboardInterrupt):
        patch.setattr(time, "sleep", interrupt)
        result.wait()
    assert owner() is not None
    with setting("event_status", 700), pytest.raises(opgen.DeviceError, match="the device failed: the mock's reason"):
        result.wait()
    for _ in range(130):
        opgen.softmax(result)
    assert owner() is None


if KIND == "cuda":

    def test_a_bundle_of_format_1_runs_on_the_stream():
        opgen_runtime.load(Path(__file__).parents[2] / "data" / "format1.opgen", DEVICE).softmax(array(21, 40))
        assert [it.stream for it in launches()] == [STREAM]

    @pytest.mark.parametrize("count", [-1, 0, 16], ids=["refused", "none", "some"])
    def test_the_driver_says_whether_a_cluster_fits(count):
        with setting("capability", 90), setting("active_clusters", count):
            kept.append(gpu := registry._open_gpu("cuda", 1))
        assert [it.has_clusters for it in gpu.targets if it.arch == "sm_90"] == [count > 0]


class Aligned(Library):
    """It hands out the same addresses again once `kept` is emptied."""

    device_name, memory = staticmethod(str), np.empty(2**23, np.uint8)

    def allocate(self, device, nbytes):
        start = -self.memory.ctypes.data % 256 + sum(-(-len(it) // 256) * 256 for it in kept)
        kept.append(self.memory[start:][:nbytes])
        return kept[-1].ctypes.data, kept[-1]


def bound_call(operators, monkeypatch, function, arrays):
    """With the general function's calls, and the unrolled function."""
    monkeypatch.setattr(engine, "library_named", lambda name: Aligned())
    graph, views, general = graph_of(function, arrays), [view_of(it) for it in arrays], []
    bound = operators.bind(partition, Request(graph.results), views, [None] * len(graph.results), DEVICE, graph.scalars)
    return bound, general, bound.unrolled(lambda *inputs: general.append(inputs) or bound(*inputs))


BOUND = {
    "a scalar": (lambda x: x * 3.5, [array(40, 9).values]),
    "a workspace": (lambda x: x.sum(), [array(300007).values]),
    "a check": (lambda x, at: x[at], [array(9, 8).values, np.arange(4)]),
    "a table": (lambda *xs: total(*xs), [array(6, 9, 7, 5).values[::2, ::2, ::2, ::2] for _ in range(12)]),
}


@pytest.mark.parametrize("name", BOUND)
def test_an_unrolled_call_makes_the_same_launches(recorded, monkeypatch, current, name):
    bound, general, unrolled = bound_call(recorded, monkeypatch, *BOUND[name])
    inputs, seen = [types.SimpleNamespace(address=4096 * (n + 1)) for n in range(len(BOUND[name][1]))], []
    for call in (bound, unrolled):
        kept.clear()
        calls()
        seen.append(([it.address for it in call(*inputs)], launches()))
    assert seen[0] == seen[1] and seen[0][1] and len(general) == 1 - current


def test_an_unrolled_call_leaves_odd_addresses_to_the_general_one_and_outlasts_an_error(recorded, monkeypatch, current):
    _, general, unrolled = bound_call(recorded, monkeypatch, *BOUND["a scalar"])
    with setting("launch_status", 1), pytest.raises(opgen.DeviceError, match="could not be launched"):
        unrolled(types.SimpleNamespace(address=4096))
    unrolled(types.SimpleNamespace(address=4096))
    assert len(general) == 2 * (1 - current)
    unrolled(odd := types.SimpleNamespace(address=4100))
    assert general[-1] == (odd,)
