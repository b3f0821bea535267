"""On Hopper the steps of a long program start before those before them are complete, and then wait by themselves."""

import re

import numpy as np
import pytest

import opgen
from opgen._build.programs import alternatives_of
from opgen._jit import Compiler
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._devices.executables import read_exports

WIDTH = 1024


def layers(count):
    random = np.random.default_rng(0)
    weights = (random.standard_normal((count, WIDTH, WIDTH), np.float32) / WIDTH**0.5).astype(np.float16)

    def model(x):
        for it in weights:
            x = np.cumsum((x @ it.T).astype(x.dtype)[:, ::-1], 1) * 0.01 + x
        return x

    return model


def kernels(program, target):
    return {it.module[0] for it in alternatives_of(program.program_on(parse_target(target)))}


@pytest.mark.no_compile
def test_only_long_programs_for_hopper_and_later_start_early():
    short, long = (opgen.export(layers(it), (np.ones((1, WIDTH), np.float16),)) for it in (1, 5))
    found = [any(it.starts_early for it in kernels(long, f"cuda:sm_{chip}")) for chip in (80, 90, 100)]
    assert found == [False, True, True] and not any(it.starts_early for it in kernels(short, "cuda:sm_90"))


@pytest.mark.slow_cases(but="^1$")
@pytest.mark.parametrize("rows", [1, 100])
def test_nothing_touches_global_memory_before_the_wait(rows):
    program = opgen.export(layers(5), (np.ones((rows, WIDTH), np.float16),))
    early, openings = [it for it in kernels(program, "cuda:sm_90") if it.starts_early], []
    for kernel in early:
        exports = read_exports(Compiler().module(kernel, parse_target("cuda:sm_90")))
        entries = exports[0].image.decode().split(".entry ")[1:]
        assert all(it.may_start_early for it in exports) and all("griddepcontrol.wait" in it for it in entries)
        assert [it.shared_bytes for it in exports[1:] if kernel.tiling] in ([], [0])
        openings += [it.partition("griddepcontrol.wait")[0] for it in entries]
    assert openings and set(re.findall(r"\S+\.global\S*", "".join(openings))) <= {"cvta.to.global.u64"}


@pytest.mark.parametrize("rows", [1, 7, 100])
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_overlapping_steps_give_the_bits_of_steps_in_turn(device, rows):
    """The first calls launch step by step, and the later ones replay a graph."""
    if not get_device(device).targets[0].is_hopper_or_later:
        pytest.skip("the steps of this chip do not overlap")
    inputs = np.random.default_rng(1).standard_normal((2, rows, WIDTH)).astype(np.float16)
    program, tensors = opgen.export(layers(12), (inputs[0],)), [opgen.asarray(it, device) for it in inputs]
    wanted = [program(it).numpy() for it in tensors]
    for turn in range(200):
        assert np.array_equal(program(tensors[turn % 2]).numpy(), wanted[turn % 2])
