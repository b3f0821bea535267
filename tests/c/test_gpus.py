"""The launches that C makes of real kernels for CUDA and ROCm, on the mock; and its streams on a real device."""

import ctypes
import types

import numpy as np
import pytest
from from_c import FOLDER, MOCK, Failure, Library, compile_with, needs, run

import opgen
import opgen_runtime
from opgen import Dim
from opgen_runtime._devices import get_device, parse_target
from opgen_runtime._devices.executables import read_exports
from opgen_runtime._devices.launches import Kernels, launches_of
from opgen_runtime._program import input_view

pytestmark = needs("cc")

FAR = 2**56


class Mock(ctypes.Structure):
    _fields_ = (
        *((it, ctypes.c_int) for it in ("is_missing", "capability", "version", "active_clusters")),
        ("chip", ctypes.c_char * 32),
        ("counts", ctypes.c_long * 9),
        ("signatures", ctypes.c_void_p),
        ("log", ctypes.c_void_p),
    )


def pythons_launches(program, target, extents):
    """As its own launcher makes them. Of the bindings, only inputs and outputs lie where they do in C."""
    views = tuple(input_view(it, extents) for it in program.signature.inputs)
    device = types.SimpleNamespace(targets=[target], threads=1)
    commands, modules = program.plan_for(None, (), views, (None,), device), {}
    for wanted in commands.wanted:
        exports = read_exports(program.file.module(wanted[0]))
        shapes = [(it.block[0], it.shared_bytes * (target.kind == "cuda")) for it in exports]
        dispatches = [(None, (2**32 - 2**16) // it[0], it) for it in shapes]
        modules[wanted] = Kernels(dispatches, (exports[0].bindings, exports[0].constants), lambda *words: words)
    launcher = types.SimpleNamespace(named_sequence=lambda dispatches, names: launches_of(dispatches))
    commands._memory("tables")
    for signature, bindings, words, head in commands._sequence(launcher, modules, ())[0]:
        pointers = [(n + 1) * FAR + at if n <= len(views) else None for n, at in bindings]
        yield signature, [*head[1:], *pointers, *(it % 2**32 for it in words)]


@pytest.fixture(scope="module")
def mocked(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("mocked"), np.ones((4, 64), np.float16)
    rows, shapes = Dim("rows", min=1), {"variants": {"cuda": 6, "rocm": 2}}
    programs = {
        "softmax": opgen.export(opgen.softmax, (x,), dynamic_shapes=({0: rows, 1: Dim("n", min=1)},), **shapes),
        "product": opgen.export(
            lambda a, b: a @ b.T, (x, x[:1].repeat(512, 0)), dynamic_shapes=({0: rows}, None), **shapes
        ),
    }
    targets = ["cpu", "cuda:sm_80", "cuda:sm_90", "rocm:gfx942"]
    return Library(opgen.save(programs, folder / "ops.opgen", targets), folder / "out", *MOCK)


@pytest.mark.slow
@pytest.mark.parametrize(
    "target, settings, fits",
    [
        ("cuda:sm_80", {"capability": 89}, {}),
        ("cuda:sm_90", {"capability": 90, "active_clusters": 1}, {}),
        ("cuda:sm_90", {"capability": 90}, {"clusters_fit": False}),
        ("cuda:sm_90", {"capability": 100, "active_clusters": 1}, {"matrices_fit": False}),
        ("cuda:sm_80", {"capability": 90, "version": 12000}, {}),
        ("rocm:gfx942", {}, {}),
    ],
    ids=["ada", "hopper", "part of hopper", "blackwell", "old driver", "amd"],
)
def test_c_makes_pythons_launches(mocked, target, settings, fits):
    mock, target = Mock.in_dll(mocked.c, "mock"), parse_target(target)._replace(**fits)
    for name, value in ({"version": 12040, "active_clusters": 0} | settings).items():
        setattr(mock, name, value)
    programs = opgen_runtime.load(mocked.bundle).programs
    sizes = [1, 3, 100, 4096, 100_000, 2**20, 2**24 + 1]
    calls = [("softmax", {"rows": rows, "n": n}) for rows in sizes for n in (*sizes, 2**29 + 5)]
    with mocked.on(target.kind):
        for name, extents in [*calls, *(("product", {"rows": it}) for it in (*sizes, 2**33))]:
            arrays = [ctypes.c_void_p(FAR * (n + 1)) for n in range(len(programs[name].signature.inputs) + 1)]
            arguments = mocked.handle, None, *map(ctypes.c_int64, extents.values()), *arrays
            try:
                signatures, launches = zip(*pythons_launches(programs[name], target, extents))
            except opgen.Unimplemented:
                with pytest.raises(Failure, match=r"^\(2, "):
                    mocked.check(name, *arguments)
                continue
            wanted, signatures = [it for each in launches for it in each], np.array(signatures, np.uint32)
            log = np.zeros(len(wanted) + 1000, np.uint64)
            mock.signatures, mock.log = signatures.ctypes.data, log.ctypes.data
            mocked.check(name, *arguments)
            assert mock.log == log[len(wanted) :].ctypes.data
            assert [None if own is None else it for it, own in zip(log.tolist(), wanted)] == wanted, (name, extents)


@pytest.mark.slow
@pytest.mark.parametrize("kind, name", [("cuda", "libcuda.so.1"), ("rocm", "libamdhip64.so.7")], ids=["nvidia", "amd"])
def test_a_driver_is_found_under_its_versioned_name(mocked, tmp_path, kind, name):
    """This is the mock of Python's launchers. It lacks some functions, as an older driver does."""
    driver = FOLDER.parent / "launch/mock_drivers/driver.c"
    run("cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", *["-DHIP"] * (kind == "rocm"), driver, "-o", tmp_path / name)
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "ops.h"
        int main(void) {
          ops_t *m;
          void *x;
          int error = ops_open(&m, "auto", NULL) || ops_array_allocate(m, 64, &x) || ops_softmax(m, NULL, 4, 8, x, x);
          printf("%d %s%s", error, ops_device_name(m), ops_error(m));
          ops_close(m);
        }""")
    program = compile_with(mocked.folder, tmp_path / "main", tmp_path / "main.c")
    assert run(program, LD_LIBRARY_PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="") == f"0 {kind}:0"


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_calls_go_on_torchs_streams_and_into_its_graphs(device, tmp_path):
    torch = pytest.importorskip("torch")

    def deep(x, ids):
        x = x[ids]
        for _ in range(5):
            x = x - x.mean(0)
            x = x * (x * x).mean(1, keepdims=True) ** -0.5
        return x

    x, ids = torch.randn(512, 4096, device="cuda"), torch.arange(512, device="cuda").flip(0)
    program = opgen.export(deep, (x.cpu().numpy(), ids.cpu().numpy()))
    bundle = opgen.save({"deep": program}, tmp_path / "ops.opgen", [str(get_device(device).targets[0])])
    wanted, y = opgen_runtime.load(bundle, "cuda").programs["deep"](x, ids), torch.empty_like(x)
    with Library(bundle, tmp_path / "out").on("cuda") as library:

        def call(name, *arrays):
            addresses = (torch.cuda.current_stream().cuda_stream, *(it.data_ptr() for it in arrays))
            library.check(name, library.handle, *map(ctypes.c_void_p, addresses))

        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call("deep", x, ids, y)
        graph.replay()
        assert torch.equal(y, wanted)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for turn in range(6):  # The last ones are the handle's own graph.
                y.zero_()
                torch.cuda._sleep(10**9 if turn == 5 else 0)
                call("deep", x, ids, y)
                assert turn < 5 or not stream.query()
                assert torch.equal(y, wanted)
            call("deep", x, ids + 1, y)
            with pytest.raises(Failure, match="an index is out of bounds"):
                call("synchronize")
            call("deep", x, ids, y)
            call("synchronize")
            assert torch.equal(y, wanted)
        library.check("verify", library.handle)
