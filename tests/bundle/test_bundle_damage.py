"""Damaged bundles and cache entries give a clear error or the right result."""

import hashlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest

import opgen
import opgen_runtime
from opgen._build.writer import zipped
from opgen._jit import cache as _cache
from opgen.compile import Source
from opgen_runtime._archive import MAX_JSON_BYTES
from opgen_runtime._devices.hal import Queue

X = np.random.default_rng(0).standard_normal((4, 8), np.float32)


@pytest.fixture
def bundle(tmp_path):
    return opgen.build({"kernel": [{"op": "softmax", "shape": "4x8"}]}, tmp_path / "ops.opgen")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path / "cache"))


def damaged(data, seed):
    chance = random.Random(seed)
    at = chance.randrange(len(data))
    return data[:at] if seed % 4 == 0 else data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repack(path, contents):
    """As another zip tool would."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)


def with_manifest(path, **changes):
    contents = members(path)
    manifest = json.dumps(json.loads(contents["manifest.json"]) | changes).encode()
    digest = hashlib.sha256(manifest).hexdigest().encode()
    path.write_bytes(*zipped(contents | {"manifest.json": manifest, "manifest.sha256": digest}))


def test_500_truncations_and_bit_flips_of_a_bundle(bundle):
    sound, right, refused = bundle.read_bytes(), opgen.softmax(X).tobytes(), 0
    for seed in range(500):
        bundle.write_bytes(damaged(sound, seed))
        try:
            ops = opgen_runtime.load(bundle)
        except opgen.BundleError as error:
            assert str(bundle) in str(error)
            refused += 1
        else:  # The flip hit a date, or something else that nobody reads.
            assert ops.softmax(X).tobytes() == right
    assert refused > 400


def test_500_truncations_and_bit_flips_of_a_cache_entry(empty_cache):
    source, module = Source("text", ()), random.Random(0).randbytes(200)
    _cache.store(source, module)
    (entry,) = _cache.entries()
    sound = entry.read_bytes()
    for seed in range(500):
        entry.write_bytes(damaged(sound, seed))
        assert _cache.cached_module(source, lambda source: module) == module
        assert entry.read_bytes() == sound


def test_repacking_alone_does_no_harm(bundle):
    repack(bundle, members(bundle))
    assert opgen_runtime.load(bundle).softmax(X).tobytes() == opgen.softmax(X).tobytes()


@pytest.mark.parametrize(
    "change", [lambda data: re.sub(b"[4-8]", b"9", data, count=1), None], ids=["altered", "removed"]
)
def test_any_changed_member_is_refused_before_code_is_loaded(bundle, monkeypatch, change):
    monkeypatch.delattr(Queue, "load")
    for name, data in (contents := members(bundle)).items():
        others = {key: it for key, it in contents.items() if key != name}
        repack(bundle, others | ({name: change(data)} if change else {}))
        with pytest.raises(opgen.BundleError, match="damaged"):
            opgen_runtime.load(bundle)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"format": 4}, "has bundle format 4, but opgen .* reads formats up to 3"),
        ({"iree": "3.99.0"}, "compiled by IREE 3.99.0"),
        ({"formulas": [{"family": 1}]}, "damaged"),
        ({"targets": 7}, "damaged"),
        ({"revision": "1"}, "damaged"),
        ({"padding": " " * MAX_JSON_BYTES}, "the limit is 33,554,432"),
    ],
    ids=["format", "iree", "formulas", "targets", "revision", "size"],
)
def test_a_manifest_that_cannot_be_used(bundle, changes, message):
    with_manifest(bundle, **changes)
    with pytest.raises(opgen.BundleError, match=message):
        opgen_runtime.load(bundle)


def test_kernels_of_an_unknown_revision_are_not_looked_up(bundle, command):
    with_manifest(bundle, revision=99)
    ops = opgen_runtime.load(bundle)
    with pytest.raises(opgen.BundleError, match=r"planner revision 99, but opgen .* knows revisions up to"):
        ops.softmax(X)
    status, _, errors = command(f"verify {bundle}")
    assert status and "planner revision 99" in errors


def test_names_in_a_bundle_never_become_paths(bundle, tmp_path, command):
    repack(bundle, members(bundle) | {"../escaped": b"x"})
    assert command(f"inspect {bundle} --extract 0 -o {tmp_path / 'out'}")[0] == 0
    assert sorted(it.name for it in tmp_path.rglob("*")) == [
        "buffer0.bin",
        "buffer1.bin",
        "module.vmfb",
        "ops.opgen",
        "out",
    ]


def test_replacing_the_file_does_not_disturb_a_loaded_bundle(bundle):
    ops = opgen_runtime.load(bundle)
    bundle.write_bytes(b"")
    assert ops.softmax(X).tobytes() == opgen.softmax(X).tobytes()


SHARER = """
import os, sys
from opgen._jit.cache import cached_module
from opgen.compile import Source

def die(draft, path):
    os.truncate(draft, 100)
    os.kill(os.getpid(), 9)

number = int(sys.argv[1])
if number % 2:
    os.replace = die
for name in [f"only {number}"] * (1 - number % 2) + [*map(str, range(40)), f"last {number}"]:
    assert cached_module(Source(name, ()), lambda it: it.ir.encode() * 9999) == name.encode() * 9999
"""


def test_eight_processes_share_a_cache_while_half_are_killed_mid_write(empty_cache):
    sharers = [subprocess.Popen([sys.executable, "-c", SHARER, str(number)]) for number in range(8)]
    assert [sharer.wait(300) for sharer in sharers] == [0, -signal.SIGKILL] * 4
    assert all(_cache.lookup(Source(str(n), ())) == str(n).encode() * 9999 for n in range(40))
    assert len(_cache.entries()) == 48
    drafts = list(_cache.entries()[0].parent.glob("*.part"))
    assert len(drafts) == 4
    for draft in drafts:
        os.utime(draft, (0, 0))
    assert _cache.prune(10**9) == []
    assert not any(draft.exists() for draft in drafts)


def test_the_cache_keeps_within_its_limit_and_keeps_what_is_used(empty_cache, monkeypatch, command):
    monkeypatch.setenv("OPGEN_CACHE_MB", "1")
    sources = [Source(str(number), ()) for number in range(30)]
    for source in sources:
        _cache.store(source, bytes(100_000))
        assert sum(entry.stat().st_size for entry in _cache.entries()) <= 1e6
        for entry in _cache.entries():
            os.utime(entry, (time.time(), entry.stat().st_mtime - 10))
        assert _cache.lookup(sources[0])
    assert [bool(_cache.lookup(sources[n])) for n in (1, 29)] == [False, True]
    assert "removed 7 modules" in command("cache prune --max-mb 0.25")[1]
    monkeypatch.setenv("OPGEN_CACHE_MB", "plenty")
    assert command("cache prune")[0] == 2
