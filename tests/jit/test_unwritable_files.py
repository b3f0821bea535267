"""A file that cannot be written is an error of opgen's own, which says what to do."""

import resource
import tempfile

import pytest

import opgen
from opgen._jit import save_choice
from opgen._jit.compiler import Compiler
from opgen._jit.tuning_file import read_entries
from opgen.compile import Source, compile_module
from opgen_runtime._devices import parse_target
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Case
from opgen_runtime._schedule import geometry_of


def test_a_temporary_folder_that_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(opgen.CompileError, match=r"temporary file \(No such file or directory\).*TMPDIR"):
        compile_module(Source("module {}", ()))


def test_a_temporary_file_that_has_no_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(opgen.CompileError, match=r"temporary file \(File too large\)"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4, limits[1]))
        try:
            compile_module(Source("module {}", ()))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_compilers_own_error_survives_if_its_input_cannot_be_kept(tmp_path, monkeypatch):
    named = tempfile.NamedTemporaryFile
    monkeypatch.setattr(tempfile, "NamedTemporaryFile", lambda *it, **more: named(*it, dir=tmp_path / "gone", **more))
    with pytest.raises(opgen.CompileError, match=r"(?s)IREE ended with status 1.*could not be kept.*TMPDIR"):
        compile_module(Source("nonsense", ()))


def test_a_recipe_that_cannot_be_saved(tmp_path):
    with opgen.record() as calls, pytest.raises(opgen.OpgenError, match=r"No such file.*gone/ops\.toml") as raised:
        calls.save(tmp_path / "gone" / "ops.toml", ["cpu"])
    assert isinstance(raised.value, OSError)


def test_a_tuning_file_that_cannot_be_written_or_read(tmp_path, monkeypatch):
    (problem,) = Case.from_entry({"op": "prelu", "shape": "40x300"}).planned()[0].problems
    choice = Scheduled(problem, Compiler(), [parse_target("cpu")]).choice
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPGEN_TUNING_FILE", str(tmp_path / "file" / "tuning.json"))
    with pytest.raises(opgen.OpgenError, match=r"file/tuning\.json"):
        save_choice(geometry_of(problem), choice, {})
    monkeypatch.setenv("OPGEN_TUNING_FILE", str(tmp_path))
    with pytest.raises(opgen.OpgenError, match="Is a directory"):
        read_entries()
