"""How long a process with only the runtime takes to a program's first result, beside importing NumPy and IREE."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import opgen

IMPORTS = "import numpy, iree.runtime"
PLAY = """
import sys, numpy as np, opgen_runtime
opgen_runtime.load(sys.argv[1]).programs["norm"](np.ones((7, 4096), np.float32), np.ones(4096, np.float32))
"""


def norm(x, w, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) * w


def seconds(script: str, path: Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", script, path], check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--targets", nargs="+", help="by default, every vendor's")
    options = parser.parse_args()
    example, rows = (np.ones((8, 4096), np.float32), np.ones(4096, np.float32)), opgen.Dim("rows")
    programs = {"norm": opgen.export(norm, example, dynamic_shapes={"x": {0: rows}})}
    with tempfile.TemporaryDirectory() as folder:
        path = opgen.save(programs, Path(folder, "norm.opgen"), options.targets)
        times = [[seconds(it, path) for it in (IMPORTS, PLAY)] for _ in range(options.rounds)]
        imports, played = map(statistics.median, zip(*times))
        print(f"The bundle has {path.stat().st_size:,} bytes.")
    print(
        f"The imports take {imports * 1e3:.0f} ms and the first result {played * 1e3:.0f} ms: {played / imports:.2f}."
    )


if __name__ == "__main__":
    main()
