"""Runs every kind of CUDA kernel under compute-sanitizer's memcheck and racecheck, on exact allocations.

python tests/sanitizer/sanitize.py
"""

import argparse
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from multiprocessing import get_context

from trials import trials_by_kernel

from opgen._jit.cache import cached_module
from opgen._jit.compiler import compiler_count, kernel_source
from opgen_runtime._devices import Dispatch, get_device, stream_launcher_for

TOOLS = {"memcheck": ["--padding=256"], "racecheck": []}
DONE = "launches ran"


def module_of(kernel, target):
    return cached_module(kernel_source(kernel, target))


def launch_share(device, share, shares):
    """Each array has an allocation of its own, of just its size."""
    gpu = get_device(device)
    vendor, target = gpu.streams, gpu.targets[0]
    launcher, count = stream_launcher_for(gpu, lambda: 0, None), 0
    for kernel, trials in [*trials_by_kernel(target).items()][share::shares]:
        module = launcher.load(module_of(kernel, target), False)
        for trial in trials:
            print("Launching", trial.name, flush=True)
            buffers, numbers = trial.arguments()
            with vendor.current():
                addresses = [vendor.allocate(it.size) for it in buffers]
                for buffer, address in zip(buffers, addresses):
                    vendor.upload(buffer.tobytes(), address, 0)
                places = tuple((number, 0) for number in range(len(buffers)))
                launcher.sequence([Dispatch(module, places, numbers)])(addresses)
                vendor.wait_for_all()
            count += 1
    print(count, DONE)


def sanitized(tool, share, options):
    """How many launches ran, and the sanitizer's report if it has one."""
    own = [sys.executable, __file__, "--device", options.device, "--share", str(share), "--jobs", str(options.jobs)]
    command = ["compute-sanitizer", f"--tool={tool}", *TOOLS[tool], "--error-exitcode=1", "--show-backtrace=no", *own]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = done.stdout.splitlines()
    counts = [int(it.split()[0]) for it in lines if it.endswith(DONE)]
    if counts and not done.returncode:
        return counts[0], ""
    launches = [it.startswith("Launching") for it in lines]
    telling = (line for line, *both in zip(lines, launches, [*launches[1:], False]) if not all(both))
    return sum(counts), "\n".join([f"{tool} ended with status {done.returncode}:", *telling])


def compile_all(kernels, target, jobs):
    with ProcessPoolExecutor(jobs, mp_context=get_context("spawn")) as pool:
        list(pool.map(module_of, kernels, [target] * len(kernels)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--jobs", type=int, default=compiler_count(), help="processes that work side by side")
    parser.add_argument("--share", type=int, help="launch only this process's kernels, without a sanitizer")
    options, start = parser.parse_args(), time.monotonic()
    shares = max(1, options.jobs // len(TOOLS))
    if options.share is not None:
        return launch_share(options.device, options.share, shares)
    if not shutil.which("compute-sanitizer"):
        return "compute-sanitizer, which comes with the CUDA toolkit, is not on the path"

    def say(text):
        print(f"{time.monotonic() - start:3.0f} s: {text}", flush=True)

    target = get_device(options.device).targets[0]
    trials = trials_by_kernel(target)
    compile_all(trials, target, options.jobs)
    say(f"{len(trials)} kernels are compiled for {target}")
    wanted, counts, is_clean = sum(map(len, trials.values())), dict.fromkeys(TOOLS, 0), True
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {pool.submit(sanitized, tool, share, options): tool for tool in TOOLS for share in range(shares)}
        for run in as_completed(runs):
            tool, (count, report) = runs[run], run.result()
            counts[tool] += count
            is_clean &= not report
            say(report or f"{tool} has passed {counts[tool]} of {wanted} launches")
    is_clean &= all(it == wanted for it in counts.values())
    say("clean" if is_clean else "FAILED")
    return int(not is_clean)


if __name__ == "__main__":
    sys.exit(main())
