"""Programs called from C: the cost of a small call, MiniLM's first answer, and decoding beside Python's player.

    python benchmarks/from_c.py {call,first-answer,decode} [--device cuda] [--random] [--keep FOLDER]

The last two download their models, unless those are to have random weights. With --keep, the bundle that an earlier run
left in the folder is used again.
"""

import argparse
import contextlib
import resource
import runpy
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import opgen
import opgen_runtime
from opgen._c import emit_c
from opgen_runtime._devices import get_device

HERE = Path(__file__).resolve().parent
BUNDLE, OUT = Path("ops.opgen"), Path("out")
RUNS, TOKENS, WARM_UP = 5, 40, 8


def build(source: str, *flags: str, without: str = "") -> None:
    emit_c(BUNDLE, OUT)
    sources = [HERE / "c" / source, *(it for it in OUT.glob("*.c") if it.name != without)]
    subprocess.run(["cc", *flags, f"-I{OUT}", *sources, "-o", "main", "-ldl", "-lm", "-lpthread"], check=True)


def printed(device: str) -> list[str]:
    return subprocess.run(["./main", device], stdout=subprocess.PIPE, text=True, check=True).stdout.split()


def model_in_f32(name: str, auto: str, is_random: bool) -> Any:
    import torch
    import transformers
    from exported_cases import model_of

    return model_of(name, getattr(transformers, auto), is_random, torch.float32)


def call(device: str, target: str, is_random: bool) -> None:
    if device.startswith("vulkan"):
        raise SystemExit("a call on Vulkan copies its arrays and waits, so it has no bare launch to compare with")
    shapes = ({0: opgen.Dim("rows", min=1, max=64)},)
    program = opgen.export(opgen.softmax, (np.ones((4, 1024), np.float32),), dynamic_shapes=shapes)
    opgen.save({"softmax": program}, BUNDLE, ["cpu", target])
    print("| softmax of 1,024 elements, us | call | kernel alone | more | ratio |\n|---|--:|--:|--:|--:|")
    for level in "-O0", "-O2":
        build("small_call.c", level, *["-DWITH_STREAMS"] * (device != "cpu"), without="ops-cpu.c")
        whole, bare = map(float, printed(device))
        print(f"| `{level}` | {whole:.2f} | {bare:.2f} | {whole - bare:.2f} | {whole / bare:.2f} |")


def first_answer(device: str, target: str, is_random: bool) -> None:
    """The binary has every vendor's kernels, and is not optimised or stripped."""
    if not BUNDLE.exists():
        import torch

        model = model_in_f32("minilm", "AutoModel", is_random)
        axes = {0: opgen.Dim("batch", min=1, max=256), 1: opgen.Dim("length", min=1, max=512)}
        example = torch.arange(18).reshape(2, 9), torch.ones(2, 9, dtype=torch.long)
        opgen.save({"encode": opgen.export(model, example, dynamic_shapes=(axes, axes))}, BUNDLE)
    build("first_answer.c")
    times = []
    for _ in range(RUNS):
        before, start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        pooled = [*map(float.fromhex, printed(device))]
        times.append((time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before))
    ids = 1000 + 37 * np.arange(16)[None]
    wanted = opgen_runtime.load(BUNDLE, device).programs["encode"](ids, np.ones_like(ids))["pooler_output"]
    assert pooled == wanted[0].tolist(), "C and Python disagree"
    elapsed, busy = np.median(times, 0)
    print(f"The binary has {Path('main').stat().st_size / 1e6:.1f} MB. From its start to its end, the median of {RUNS}")
    print(f"runs took {elapsed:.3f} s, and {busy:.3f} s of the processor. Its answer has Python's bits.")


def decode(device: str, target: str, is_random: bool) -> None:
    """Both sides fetch each token to the host. They take turns, so that a busy machine slows both."""
    if not BUNDLE.exists():
        example = runpy.run_path(str(HERE.parent / "examples/c_language_model/export.py"))
        example["save"](model_in_f32("smollm2", "AutoModelForCausalLM", is_random), BUNDLE, [target])
    build("decode.c", "-O2", f"-DTOKENS={TOKENS}")
    ops = opgen_runtime.load(BUNDLE, device)

    def from_python() -> np.ndarray:
        ops.reset()
        token, rows = 504, []
        for position in range(TOKENS):
            start, busy = time.perf_counter(), time.process_time()
            token = int(ops.programs["step"](np.array([token]), np.array([position]))["next"])
            rows.append((token, time.perf_counter() - start, time.process_time() - busy))
        return np.array(rows)

    runs = np.array([(np.array(printed(device), float).reshape(-1, 3), from_python()) for _ in range(RUNS)])
    assert (runs[..., 0] == runs[0, 0, :, 0]).all(), "C and Python write different tokens"
    print("| SmolLM2-135M in f32, median ms a token | by the clock | of the processor |\n|---|--:|--:|")
    for name, (elapsed, busy) in zip(("C", "Python"), np.median(runs[:, :, WARM_UP:, 1:], (0, 2)) * 1e3):
        print(f"| {name} | {elapsed:.3f} | {busy:.3f} |")


def main() -> None:
    benchmarks = {"call": call, "first-answer": first_answer, "decode": decode}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random", action="store_true")
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(options.keep or scratch, options.benchmark)).mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(folder):
            benchmarks[options.benchmark](options.device, str(get_device(options.device).targets[0]), options.random)


if __name__ == "__main__":
    main()
