"""Kernels that check their data, from a bundle."""

import os
import subprocess
import sys

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen_runtime._verify import fused_problem

TABLE = np.arange(160, dtype=np.float32).reshape(5, 32)


def last_row(table, at):
    return table[at][-1]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    with opgen.record() as recording:
        opgen.fuse(last_row)(TABLE, np.array([0, -5, 4, 2]))
    recording.save(recipe := tmp_path_factory.mktemp("checks") / "checks.toml")
    opgen.build(recipe, path := recipe.with_suffix(".opgen"))
    return path


def test_a_recorded_function_raises_from_its_bundle(bundle):
    function = opgen_runtime.load(bundle).fuse(last_row)
    with pytest.raises(opgen_runtime.BadIndex):
        function(TABLE, np.array([0, 5, 4, 2]))
    assert (function(TABLE, np.array([0, 1, 4, 2])) == TABLE[2]).all()


def test_it_verifies(bundle, command):
    status, out, _ = command(f"verify {bundle}")
    assert status == 0 and " 0 unsupported" in out, out


def test_verify_notices_a_fault_that_is_not_recorded(bundle, command, monkeypatch):
    monkeypatch.setattr(fused_problem, "FAULTS", {"check_index": fused_problem.FAULTS["check_label"]})
    status, out, _ = command(f"verify {bundle}")
    assert status == 1 and "misses a bad index" in out


def test_an_extracted_kernel_writes_its_status(bundle, command, tmp_path):
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    for number in range(2):
        script = command(f"inspect {bundle} --extract {number} -o {tmp_path}")[1]
        subprocess.run(script, shell=True, check=True, env=os.environ | {"PATH": path})
    # The made-up indices of a kernel that only checks are mostly out of bounds.
    assert np.fromfile(tmp_path / "status.bin", np.uint32)[:3].tolist() == [0, 1, 0]
