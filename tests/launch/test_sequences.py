"""A launcher plays a list of commands on the memories of each call, in one submission where it can."""

import concurrent.futures
import gc

import numpy as np
import pytest

from chains import chain, dispatcher, expected, through_iree
from conftest import usable
from opgen_runtime._devices import Copy, get_device, hal, queue_gpu
from opgen_runtime._program.library_call import launcher_for
from opgen_runtime._tensors import library_named

LENGTH, STEPS = 40, 11


def played(device, play, values):
    memories = [device.upload(values.view(np.uint8)), *map(device.allocate, (values.nbytes, 2 * values.nbytes + 1024))]
    play(memories)
    result = np.empty_like(values)
    device.download(memories[1], 0, result.view(np.uint8))
    return result


def check_chain(device, launcher=None, starts=range(8), rows=1, parallel=False):
    launcher = launcher or device
    play = launcher.sequence(chain(dispatcher(launcher, device, LENGTH, rows, parallel), rows * LENGTH, STEPS))

    def check(start):
        values = np.arange(start, start + rows * LENGTH, dtype=np.int32)
        assert (played(device, play, values) == expected(values.reshape(rows, -1), STEPS).ravel()).all()

    for start in starts:
        check(start)
    return check


def counting(monkeypatch, name):
    calls, method = [], getattr(hal.Queue, name)
    monkeypatch.setattr(hal.Queue, name, lambda *arguments: calls.append(arguments[0]) or method(*arguments))
    return calls


def test_commands_run_in_order_at_their_offsets_from_any_thread(device):
    check = check_chain(get_device(device))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(40)))


def test_irees_runtime_plays_them_too_in_one_submission(gpu, monkeypatch):
    with through_iree(gpu) as device:
        submissions = counting(monkeypatch, "execute")
        check_chain(device, starts=range(3))
    assert len(submissions) == 3


def test_a_vulkan_chip_starts_on_a_long_sequence_while_the_rest_is_submitted(monkeypatch):
    device = get_device(usable("vulkan"))
    monkeypatch.setattr(device, "_is_vulkan_chip", True)
    monkeypatch.setattr(queue_gpu, "LONG_SEQUENCE", STEPS)
    submissions = counting(monkeypatch, "execute")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(check_chain(device, starts=()), range(20)))
    assert len(submissions) == 40


@pytest.mark.parametrize("parallel", [False, True])
def test_the_cpus_pool_gets_the_whole_call_or_none_of_it(monkeypatch, parallel):
    cpu, submissions = get_device("cpu"), counting(monkeypatch, "execute")
    check = check_chain(cpu, starts=(), rows=5000, parallel=parallel)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(9)))
    assert submissions == [cpu._pool if parallel else cpu._inline] * 9


@pytest.mark.parametrize("threads", [1, 2])
def test_a_sequence_on_torchs_threads(monkeypatch, threads):
    torch, cpu = pytest.importorskip("torch"), get_device("cpu")
    submissions, before = counting(monkeypatch, "execute"), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_chain(cpu, launcher_for(library_named("torch"), cpu), range(2), rows=5000, parallel=True)
    finally:
        torch.set_num_threads(before)
    assert submissions == [cpu._inline] * 2


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_a_call_on_the_same_memories_records_nothing(monkeypatch, name):
    device, recordings = get_device(usable(name)), counting(monkeypatch, "record")
    play = device.sequence(chain(dispatcher(device, device, LENGTH), LENGTH, STEPS))
    memories = [device.allocate(4096) for _ in range(4)]
    for output in (1, 3, 1, 3):
        play([memories[0], memories[output], memories[2]])
    assert len(recordings) == 2


def test_kept_commands_do_not_hold_on_to_idle_memory(gpu):
    def recordings():
        return sum(type(it) is hal.CommandBuffer and it._queue is device.queue for it in gc.get_objects())

    with through_iree(gpu) as device:
        check_chain(device, starts=[0])
        assert recordings()
        device.release_idle()
        assert not recordings()


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_modules_that_have_only_main_play_one_by_one(monkeypatch, name):
    monkeypatch.setattr(hal.Function, "recorder", lambda *_: None)
    recordings = counting(monkeypatch, "record")
    check_chain(get_device(usable(name)), starts=range(2))
    assert not recordings


def test_copies_at_any_offset_and_nothing_at_all(device):
    device, values = get_device(device), np.arange(64, dtype=np.uint8)
    device.sequence([])([])
    copies = [Copy((0, 0), (1, 0), 64), Copy((1, 3), (2, 1), 5), Copy((0, 0), (2, 0), 0), Copy((2, 1), (1, 50), 5)]
    assert played(device, device.sequence(copies), values).tolist() == [*range(50), *range(3, 8), *range(55, 64)]
