"""AMD's matrix instructions get each element in the right lane, and each sum goes to its place."""

import ml_dtypes
import numpy as np
import pytest
from simulator import dispatches_of, simulate

from opgen._jit.compiler import Compiler
from opgen_runtime._devices import parse_target
from opgen_runtime._launch import Scheduled
from opgen_runtime._ops import Case
from opgen_runtime._schedule import product_rules


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100", "gfx1201"])
@pytest.mark.parametrize(
    ("rows", "depth", "tile_rows", "order"), [(9, 72, 16, "F"), (50, 37, 64, "C"), (140, 40, 128, "F")]
)
def test_a_simulated_product_is_right(chip, rows, depth, tile_rows, order, monkeypatch):
    monkeypatch.setattr(product_rules, "_FEWEST_LARGE_TILES", 1)
    random, target = np.random.default_rng(0), parse_target(f"rocm:{chip}")
    x, w = (random.integers(-9, 9, it).astype(ml_dtypes.bfloat16) for it in ((rows, depth), (depth, 136)))
    arrays = [x, w := np.asarray(w, order=order), y := np.zeros((rows, 136), np.float32)]
    (problem,) = Case.from_call("fuse", (np.matmul, x, w), {}).planned()[0].problems
    scheduled = Scheduled(problem, Compiler(), [target])
    kernel, buffers = scheduled.choice.kernel, [arrays[it.array].ravel("K").view(np.uint8) for it in problem.bindings]
    assert kernel.tiling.dtype == "bf16" and kernel.tiling.tile.rows == tile_rows
    simulate(
        dispatches_of(kernel, target), kernel.schedule.threads, buffers, scheduled.launch.counts + scheduled.words(())
    )
    assert np.array_equal(y, x.astype(np.float32) @ w.astype(np.float32))
