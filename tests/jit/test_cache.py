"""The cache of compiled modules, and the compiler's subprocess."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opgen
from opgen import compile as _compile
from opgen._jit import cache as _cache
from opgen._jit.cache import cache_directory, cache_key, cached_module, entries
from opgen._jit.compiler import Compiler
from opgen.compile import Source, compile_module, target_flags
from opgen_runtime._devices.targets import parse_target
from opgen_runtime._ops.operators import Operators

SOURCE = Source("some IR", ("--a-flag",))
FLAGS = target_flags(parse_target("cpu"))
DOUBLING = "func.func @main(%x: i32) -> i32 { %y = arith.addi %x, %x : i32\n return %y : i32 }"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


class CountingCompiler:
    def __init__(self):
        self.calls = []

    def __call__(self, source):
        self.calls.append(source)
        time.sleep(0.05)
        return f"module of {source.ir}".encode()


def test_the_folder_follows_the_environment(tmp_path, monkeypatch):
    assert cache_directory() == tmp_path / "cache"
    monkeypatch.delenv("OPGEN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if sys.platform == "linux":
        assert cache_directory() == tmp_path / "opgen"


def test_the_key_covers_the_ir_the_flags_and_the_compiler(monkeypatch):
    sources = [SOURCE, SOURCE._replace(ir="other"), SOURCE._replace(flags=()), Source("some IR--a-flag", ())]
    keys = {cache_key(source) for source in sources}
    monkeypatch.setattr(_cache, "compiler_version", lambda: "99.0")
    assert len(keys | {cache_key(SOURCE)}) == len(sources) + 1


def test_the_key_names_real_cpu_features():
    levels = ("x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64")
    assert len({cache_key(Source("", target_flags(parse_target(f"cpu:{it}")))) for it in levels}) == len(levels)
    assert not any("host" in flag for flag in target_flags(parse_target("cpu:host")))


def test_a_new_engine_is_served_from_disk(monkeypatch):
    x = np.zeros(4, np.float32)
    Operators(Compiler()).prelu(x, 1)
    assert len(entries()) == 1
    monkeypatch.setattr(_compile, "_compiler", lambda: pytest.fail("compiled again"))
    assert Operators(Compiler()).prelu(x - 4, 0.5).tolist() == [-2] * 4


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data * 2],
    ids=["emptied", "cut", "one-bit", "doubled"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(damage):
    compiler = CountingCompiler()
    module = cached_module(SOURCE, compiler)
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [cached_module(SOURCE, compiler) for _ in range(2)] == [module] * 2
    assert len(compiler.calls) == 2


def test_an_entry_under_another_name_is_not_served():
    cached_module(SOURCE, CountingCompiler())
    (entry,), other = entries(), SOURCE._replace(ir="other IR")
    entry.rename(entry.with_stem(cache_key(other)))
    assert cached_module(other, CountingCompiler()) == b"module of other IR"


def test_racing_threads_compile_once():
    compiler = CountingCompiler()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(cached_module, [SOURCE] * 8, [compiler] * 8)) == {b"module of some IR"}
    assert len(compiler.calls) == 1


RACER = """
import os, sys, time
from opgen._jit.cache import cached_module
from opgen.compile import Source
print("ready", flush=True)
sys.stdin.read()
print(cached_module(Source("", ()), lambda source: time.sleep(0.3) or b"made by %d" % os.getpid()))
"""


def test_racing_processes_compile_once():
    racers = [
        subprocess.Popen([sys.executable, "-c", RACER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)
    ]
    assert [racer.stdout.readline().strip() for racer in racers] == [b"ready"] * 3
    for racer in racers:
        racer.stdin.close()
    assert len({racer.stdout.read() for racer in racers}) == 1
    assert [racer.wait() for racer in racers] == [0] * 3
    assert list(entries()[0].parent.iterdir()) == entries()


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "cache").write_text("A file in the folder's place stops even the superuser.")
    with pytest.warns(UserWarning, match="cannot write to the cache"):
        assert cached_module(SOURCE, CountingCompiler()) == b"module of some IR"


def test_a_compile_error_keeps_the_ir_and_says_how_to_repeat_it():
    source = Source(DOUBLING.replace("addi", "nonsense"), FLAGS)
    with pytest.raises(opgen.CompileError, match="nonsense") as raised:
        cached_module(source)
    message = str(raised.value)
    assert Path(re.search(r"The IR is in (.*\.mlir)", message)[1]).read_text() == source.ir
    repeated = subprocess.run(shlex.split(message.splitlines()[-1]), capture_output=True, text=True)
    assert repeated.returncode and "nonsense" in repeated.stderr
    assert entries() == [] and cached_module(source, CountingCompiler())  # Nor is its lock still held.


def test_a_compiler_past_its_time_limit_is_ended(tmp_path, monkeypatch):
    stuck, pid_file = tmp_path / "stuck", tmp_path / "pid"
    stuck.write_text(f"#!/bin/sh\necho $$ > {shlex.quote(str(pid_file))}\nexec sleep 600\n")
    stuck.chmod(0o755)
    monkeypatch.setattr(_compile, "_compiler", lambda: str(stuck))
    monkeypatch.setenv("OPGEN_COMPILE_SECONDS", "1")
    with pytest.raises(opgen.CompileError, match="did not finish in 1 s"):
        compile_module(SOURCE)
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


@pytest.mark.parametrize("setting", ["soon", "0", "-1", "nan", "inf"])
def test_a_bad_time_limit_is_refused(monkeypatch, setting):
    monkeypatch.setenv("OPGEN_COMPILE_SECONDS", setting)
    with pytest.raises(opgen.InvalidArgument, match="OPGEN_COMPILE_SECONDS"):
        compile_module(SOURCE)


def test_equal_sources_give_equal_modules():
    assert compile_module(Source(DOUBLING, FLAGS)) == compile_module(Source(DOUBLING, FLAGS))
