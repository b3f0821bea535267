"""A launcher plays a list of commands on the memories of each call."""

import numpy as np
from chains import chain, dispatcher, expected

from opgen_runtime._devices import get_device

LENGTH = 40


def played(device, play, values):
    memories = [device.upload(values.view(np.uint8)), device.allocate(values.nbytes), device.allocate(4096)]
    play(memories)
    result = np.empty_like(values)
    device.download(memories[1], 0, result.view(np.uint8))
    return result


def test_commands_run_in_order_at_their_offsets(device):
    device = get_device(device)
    play = device.sequence(chain(dispatcher(device, device, LENGTH), LENGTH, 5))
    for start in range(6):
        values = np.arange(start, start + LENGTH, dtype=np.int32)
        assert (played(device, play, values) == expected(values, 5)).all()
