"""State belongs to the handle."""

import ctypes

import numpy as np
import pytest
from from_c import MOCK, Failure, Library, emit_disguised, needs

import opgen
from opgen_runtime._archive import BundleFile, Programs
from opgen_runtime._devices import get_device

torch = pytest.importorskip("torch")
pytestmark = [needs("cc"), pytest.mark.slow_cases]


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([10.0, 20.0]))
        self.register_buffer("calls", torch.zeros(2))
        self.table = torch.nn.Parameter(torch.tensor([2.0, 3.0, 4.0]))

    def forward(self, ids):
        self.total += self.table[ids]
        self.calls += 1
        return self.total * 100 + self.calls


def check_state(library, device):
    program = Programs(BundleFile(library.bundle), device)["tally"]

    def tally(*ids):
        return library.call(program, [np.array(ids)], [np.zeros(2, np.float32)])[0].tolist()

    with library.on(device):
        assert tally(0, 1) == [1201, 2301]
        with pytest.raises(Failure, match="an index is out of bounds"):
            tally(0, 3)
        library.check("verify", library.handle)
        first, library.handle = library.handle, ctypes.c_void_p()
        with library.on(device):
            assert tally(2, 2) == [1401, 2401]
        library.handle = first
        assert [tally(2, 0) for _ in range(6)][-1] == [3607, 3507]
        library.check("reset", library.handle)
        assert tally(0, 1) == [1201, 2301]


def saved(folder, target):
    return opgen.save({"tally": opgen.export(Tally(), (torch.tensor([0, 1]),))}, folder / "ops.opgen", [target])


def test_state_outlasts_calls_faults_and_verify_until_a_reset(device, tmp_path):
    bundle = saved(tmp_path, str(get_device(device).targets[0]))
    check_state(Library(bundle, tmp_path / "out"), device)


class Step(torch.nn.Module):
    def __init__(self, total, function):
        super().__init__()
        self.register_buffer("total", total)
        self.function = function

    def forward(self, *inputs):
        return self.function(self.total, *inputs)


def test_a_program_may_have_no_results_or_no_inputs(device, tmp_path):
    total, x = torch.ones(3), np.float32([1, 2, 3])
    exports = {
        "add": opgen.export(Step(total, lambda it, x: [it.add_(x), None][1]), (torch.ones(3),)),
        "times": opgen.export(Step(total, lambda it, x: it * x), (torch.ones(3),)),
        "double": opgen.export(Step(total, lambda it: [it.mul_(2), None][1]), ()),
    }
    bundle = opgen.save(exports, tmp_path / "ops.opgen", [str(get_device(device).targets[0])])
    programs = Programs(BundleFile(bundle), device)
    with Library(bundle, tmp_path / "out").on(device) as library:
        assert library.call(programs["add"], [x], []) == library.call(programs["double"], [], []) == []
        assert library.call(programs["times"], [x], [x])[0].tolist() == [4, 12, 24]
        library.check("verify", library.handle)


def test_state_on_the_mock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    library = Library(saved(tmp_path, "cpu"), tmp_path / "out", *MOCK, emit=emit_disguised)
    for device in "cuda", "rocm":
        check_state(library, device)
