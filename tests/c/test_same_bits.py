"""C gives the bits that Python does, and passes the stored cases. OPGEN_TEST_GRAPHS=500 runs so many random graphs."""

import os
import sys

import ml_dtypes
import numpy as np
import pytest
from from_c import FOLDER, Library, needs

import opgen
from opgen import Dim
from opgen_runtime._devices import get_device

sys.path.append(str(FOLDER.parent / "graph"))
from open_graphs import Opened

pytestmark = [needs("cc"), pytest.mark.slow_cases, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SEEDS = range(*map(int, os.environ.get("OPGEN_TEST_GRAPHS", "8").split(":")))
FEW = dict.fromkeys(("cpu", "vulkan", "cuda"), 2)
ROWS, COLUMNS = Dim("rows", min=1, max=4096), Dim("columns", min=1, max=100_000)
MATRIX = {0: ROWS, 1: COLUMNS}


def normal(*shape, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * 3).astype(dtype)


def compare(programs, calls, device, folder, **options):
    bundle = opgen.save(programs, folder / "ops.opgen", [str(get_device(device).targets[0])])
    library = Library(bundle, folder / "out", **options)
    library.assert_same_bits(device, calls)
    return library


def verify(library, device):
    with library.on(device):
        library.check("verify", library.handle)


def test_the_upstream_families(device, tmp_path):
    x, weights = normal(4, 6), normal(6)
    exports = {
        "softmax": (opgen.softmax, (x,), {}, (MATRIX,)),
        "prelu": (opgen.prelu, (x, weights), {}, (MATRIX, {0: COLUMNS})),
        "soft_margin_loss": (opgen.soft_margin_loss, (x, x), {}, (MATRIX, MATRIX)),
        "max": (opgen.max, (x,), {"axis": 1}, (MATRIX,)),
        "transform": (opgen.transform, (lambda a: a * a + 5, x), {}, (None, MATRIX)),
    }
    programs = {name: opgen.export(*it[:3], dynamic_shapes=it[3], variants=FEW) for name, it in exports.items()}
    calls = []
    for shape in (1, 1), (37, 1001), (2, 70_001), (1024, 512):
        x = normal(*shape)
        calls += [(it, [x]) for it in ("softmax", "max", "transform")]
        calls += [("prelu", [x, normal(shape[1])]), ("soft_margin_loss", [x, np.sign(x[::-1])])]
    verify(compare(programs, calls, device, tmp_path), device)


@pytest.mark.parametrize("first", SEEDS[::8])
def test_random_graphs(first, device, tmp_path):
    programs, calls = {}, []
    for seed in range(first, min(first + 8, SEEDS.stop)):
        graph = Opened(seed)
        program = graph.exported(variants=FEW)
        try:
            program(*graph.function.inputs, device=device)
        except opgen.Unimplemented as error:
            assert device == "vulkan" and "f64" in str(error)
            continue
        programs[f"graph{seed}"] = program
        calls += [(f"graph{seed}", inputs) for inputs in graph.calls()]
    compare(programs, calls, device, tmp_path)


@pytest.mark.slow
def test_minilms_architecture(device, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    model = transformers.BertModel(
        transformers.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    )

    def inputs(batch, length):
        ids = np.random.default_rng(0).integers(0, model.config.vocab_size, (batch, length))
        return [ids, (np.arange(length) < np.linspace(length, 1, batch)[:, None]).astype(np.int64)]

    axes, example = {0: Dim("batch", max=256), 1: Dim("length", max=512)}, tuple(map(torch.from_numpy, inputs(2, 9)))
    program = opgen.export(model.eval(), example, dynamic_shapes=(axes, axes))
    shapes = [(1, 1), (1, 16), (3, 7), *[(5, 130)] * (get_device(device).targets[0].arch != "llvmpipe")]
    compare({"encode": program}, [("encode", inputs(*it)) for it in shapes for _ in range(5)], device, tmp_path)


def test_arrays_are_row_major_whatever_the_export_had(device, tmp_path):
    record = np.dtype([("a", np.int16), ("b", np.float32)])
    example, shapes = normal(3, 4, 5).transpose(2, 0, 1), ({0: ROWS, 2: COLUMNS},)
    records = np.zeros((6, 7), record)
    records["a"], records["b"] = normal(6, 7), normal(7, 6).T
    programs = {
        "turned": opgen.export(lambda x: (x * 2, x.sum(1).T), (example,), dynamic_shapes=shapes, variants=FEW),
        "records": opgen.export(opgen.transform, (lambda it: it, records.T.copy().T)),
    }
    calls = [("turned", [normal(*it)]) for it in ((5, 3, 4), (1, 3, 1), (1, 3, 9), (70, 3, 33))]
    verify(compare(programs, [*calls, ("records", [records])], device, tmp_path), device)


def test_layouts_can_be_kept(tmp_path):
    x, weights = normal(2, 19, 3, 5), normal(19)
    programs = {
        it.lower(): opgen.export(opgen.prelu, (opgen.asarray(x, layout=it), weights)) for it in ("nhwc", "nChw16c")
    }
    library = Library(opgen.save(programs, tmp_path / "ops.opgen", ["cpu"]), tmp_path / "out", keep_layouts=True)
    header = (library.folder / "ops.h").read_text()
    assert "y: f32[2, 19, 3, 5], its axes lie in the order 0, 2, 3, 1\n" in header
    assert "y: f32[2, 19, 3, 5], its axes lie in the order 0, 1, 2, 3, then a block of 16 along axis 1\n" in header

    def blocked(it):
        return np.pad(it, [(0, 0), (0, 13), (0, 0), (0, 0)]).reshape(2, 2, 16, 3, 5).transpose(0, 1, 3, 4, 2).copy()

    with library.on("cpu"):
        for name, laid_out in ("nhwc", lambda it: it.transpose(0, 2, 3, 1).copy()), ("nchw16c", blocked):
            arrays = [laid_out(x), weights, y := np.ones_like(laid_out(x))]
            library.check(name, library.handle, None, *(it.ctypes.data_as(type(library.handle)) for it in arrays))
            assert np.array_equal(y, laid_out(opgen.prelu(x, weights)))
        library.check("verify", library.handle)


def test_numbers_that_follow_from_extents(device, tmp_path):
    def scaled(x, small, flags):
        n = len(x)
        return x * n**-0.5, small * ml_dtypes.bfloat16(3) / n, flags + np.int64(n) * -(2**33)

    def inputs(n):
        return [normal(n), normal(n, dtype=ml_dtypes.bfloat16), np.arange(n)]

    programs = {"scaled": opgen.export(scaled, inputs(5), dynamic_shapes=[{0: ROWS}] * 3, variants=FEW)}
    compare(programs, [("scaled", inputs(n)) for n in (1, 7, 333, 4096)], device, tmp_path)


def test_tables_of_words_and_packed_inputs(device, tmp_path):
    def weighted(*terms):
        return sum(it * (n + 1.5) for n, it in enumerate(terms))

    def inputs(n):
        return [normal(n + place)[:n] for place in range(40)]

    program = opgen.export(
        opgen.transform, (weighted, *inputs(5)), dynamic_shapes=[None] + [{0: ROWS}] * 40, variants=FEW
    )
    steps = program.program_on(get_device(device).targets[0].as_built()).variants[0].steps
    assert any(hasattr(it, "nbytes") for it in steps) and all(it.uses_table for it in steps[-1].alternatives)
    verify(compare({"weighted": program}, [("weighted", inputs(n)) for n in (1, 333, 7)], device, tmp_path), device)
