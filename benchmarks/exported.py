"""Whole models as programs: the time and the size of their export, and their speed and results beside their peers'.

    python benchmarks/exported.py FOLDER --build               # exports each for every vendor
    python benchmarks/exported.py FOLDER                       # beside eager and ONNX Runtime on the CPU
    python benchmarks/exported.py FOLDER --random --dtype bfloat16 --models llama minilm --devices cuda vulkan --jobs 4

On a GPU the peer is Inductor with CUDA graphs, and each call is awaited. The program runs in a process of its own,
without torch. It and its peers take turns, and each figure is a median. A bundle that the folder lacks is exported
first. Decoding is also set against a copy of as many bytes as the weights have. The exit status is 1 after a failure.
"""

import argparse
import contextlib
import functools
import inspect
import json
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from exported_cases import ARCHITECTURES, Case, case_of
from exported_player import NEW_TOKENS, budget_on, median_seconds
from workers import Failure, in_turns, reason_of, side_by_side

import opgen

PROMPT = "The old lighthouse keeper climbed the stairs every evening, and"
# Long enough for a pool of threads that spins after its work to go to sleep.
SETTLE_SECONDS = 0.3
COPY_BYTES = {"cpu": 2**28, "cuda": 2**30}

Peer = Callable[[str], Callable[[], object]]


def made(name: str, options: argparse.Namespace, home: str) -> tuple[Case, Path]:
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    case = case_of(name, options.random, getattr(torch, options.dtype), options.large, home)
    return case, options.folder / f"{name}.opgen"


def build(name: str, options: argparse.Namespace) -> None:
    (case, path), start = made(name, options, "cpu"), time.perf_counter()
    example = max(case.calls.values(), key=lambda it: it[0].shape[0] > 1)
    example = tuple(it[:8] if case.plain else it[:2] for it in example)
    program = opgen.export(case.model, example, dynamic_shapes=case.dynamic_shapes)
    opgen.save({"model": program}, path, options.target)
    weights = zipfile.ZipFile(path).getinfo("weights.safetensors").file_size
    sizes = f"{weights / 1e6:,.0f} MB of weights and {(path.stat().st_size - weights) / 1e6:.1f} MB beside them"
    print(f"{name}: {time.perf_counter() - start:.0f} s, {sizes}", flush=True)


def cache_keyword(model: torch.nn.Module, cache: Any) -> dict[str, Any]:
    """transformers has renamed it."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


class WithPast(torch.nn.Module):
    """A language model whose cache is among its arguments and results."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, pair in enumerate(zip(past[::2], past[1::2])):
            cache.update(*pair, layer)
        logits = self.model(ids[None], use_cache=True, logits_to_keep=1, **cache_keyword(self.model, cache)).logits[
            0, -1
        ]
        return logits, [it for layer in cache.layers for it in (layer.keys, layer.values)]


def plain_form(case: Case) -> tuple[torch.nn.Module, dict[str, tuple]]:
    """As eager and ONNX Runtime are quickest: with a cache that holds only the tokens so far."""
    if case.plain is None:
        return case.model, case.calls
    model, (prompt, _) = WithPast(case.plain).eval(), case.calls["prefill"]
    past = model(prompt, [])[1]
    return model, {"prefill": (prompt, [it[:, :, :0] for it in past]), "decoding": (case.calls["decoding"][0], past)}


def eager(case: Case) -> Peer:
    model, calls = plain_form(case)
    if case.plain is None:
        return lambda title: lambda: model(*calls[title])
    cache = case.plain(calls["prefill"][0][None], use_cache=True)[1]

    keyword = cache_keyword(case.plain, cache)

    def decode() -> None:
        case.plain(calls["decoding"][0][None], use_cache=True, **keyword)
        cache.crop(-1)

    return lambda title: decode if title == "decoding" else lambda: model(*calls[title])


def onnx_runtime(case: Case, path: Path) -> Peer:
    import onnxruntime

    (model, calls), free = plain_form(case), torch.export.Dim.AUTO
    if not path.exists():
        example = max(calls.values(), key=lambda it: it[0].shape[0] > 1)
        example = (example[0], calls["decoding"][1]) if case.plain else example
        if case.plain:
            shapes: Any = ({0: free}, [{2: free}] * len(example[1]))
        else:
            shapes = (tuple(dict.fromkeys(it, free) for it in case.dynamic_shapes),)
        torch.onnx.export(model.eval(), example, path, dynamic_shapes=shapes, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(path)

    def call_of(title: str) -> Callable[[], object]:
        leaves = torch.utils._pytree.tree_leaves(calls[title])
        feed = {it.name: leaf.contiguous().numpy() for it, leaf in zip(session.get_inputs(), leaves, strict=True)}
        return lambda: session.run(None, feed)

    return call_of


def inductor(case: Case) -> Peer:
    torch._dynamo.config.recompile_limit = 256  # The models share a function; past the limit torch runs eagerly.
    compiled = torch.compile(case.model, mode="reduce-overhead", dynamic=False)

    def call_of(title: str) -> Callable[[], object]:
        inputs, counters = [it.cuda() for it in case.calls[title]], torch._dynamo.utils.counters
        counters.clear()
        for _ in range(3):
            compiled(*inputs)
        if counters["graph_break"] or counters["inductor"]["cudagraph_skips"]:
            print(f"Inductor's {title} of {type(case.model).__name__} is NOT ONE CUDA GRAPH.", flush=True)
        return lambda: (compiled(*inputs), torch.cuda.synchronize())

    return call_of


@contextlib.contextmanager
def player(path: Path, device: str) -> Iterator[Callable[[str], Any]]:
    """If it dies, its traceback is on standard error, and all further answers are NaN."""
    command = [sys.executable, Path(__file__).with_name("exported_player.py"), path, device, path.with_suffix(".npy")]
    with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(request: str) -> Any:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(f"{request}\n".encode())
            return json.loads(process.stdout.readline() or "NaN")

        yield ask


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return opgen.asarray(tensor.cpu()).numpy() if tensor.dtype is torch.bfloat16 else tensor.cpu().numpy()


def copy_speed(home: str) -> float:
    """In bytes read and written a second, by the clock, since a profiler would slow the peers' later launches."""
    source, target = torch.rand(2, COPY_BYTES[home] // 4, device=home)
    wait = torch.cuda.synchronize if home == "cuda" else int
    return 8 * source.nbytes / median_seconds(lambda: ([target.copy_(source) for _ in range(4)], wait()), 0.1)


class Comparison:
    """Making one compiles the peers, and calling it times them beside the program. That tells whether all ran."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._name, self._options, self._peers, self._is_whole = name, options, {}, True
        self._case, self._path = case, path = made(name, options, options.home)
        calls: dict[str, Any] = {
            title: ([*map(as_numpy, it)], as_numpy(case.model(*(each.to(options.home) for each in it)).float()))
            for title, it in case.calls.items()
        }
        self._tokens = None
        if case.plain is not None and not options.random and (weights := ARCHITECTURES[name][0]):
            calls["prompt"] = np.array(transformers.AutoTokenizer.from_pretrained(weights).encode(PROMPT))
            settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "cache_implementation": None}
            prompt = torch.tensor(calls["prompt"], device=options.home)[None]
            self._tokens = case.plain.generate(prompt, **settings)[0, -NEW_TOKENS:].tolist()
        np.save(path.with_suffix(".npy"), np.array(calls))
        makers = {"eager": eager, "onnx": lambda it: onnx_runtime(it, path.with_suffix(".onnx")), "inductor": inductor}
        for peer in options.peers:
            try:
                self._peers[peer] = dict(zip(case.calls, map(makers[peer](case), case.calls)))
            except Exception as error:
                self._is_whole = False
                print(f"{name}: {peer} FAILED: {reason_of(error)}", flush=True)

    def _medians(self, timers: dict[str, Callable[[], float]]) -> dict[str, float]:
        settle = SETTLE_SECONDS * (self._options.home == "cpu")
        rounds = [[time.sleep(settle) or it() for it in timers.values()] for _ in range(self._options.rounds)]
        return dict(zip(timers, np.median(rounds, 0) if rounds else [np.nan] * len(timers)))

    def _time(self, title: str, players: dict[str, Callable[[str], Any]], notes: dict[str, str]) -> None:
        timers = {device: functools.partial(ask, title) for device, ask in players.items()}
        budget = budget_on(self._options.home)
        timers |= {peer: functools.partial(median_seconds, it[title], budget) for peer, it in self._peers.items()}
        times, floor = self._medians(timers), 0.0
        if title == "decoding" and self._options.rounds:
            floor = sum(it.nbytes for it in self._case.model.parameters()) / copy_speed(self._options.home)

        def shown(seconds: float) -> str:
            return f"{seconds * 1e3:.3f} ms" + f" at {floor / seconds:.2f} of copy speed" * bool(floor)

        for device, ask in players.items():
            parts = [shown(times[device])]
            parts += [f"back to back {shown(ask(f'queued {title}'))}"] if floor and device != "cpu" else []
            parts += [f"{times[device] / times[it]:.2f} times {it}'s {shown(times[it])}" for it in self._peers]
            print(f"{self._name} {title} on {device}: {'; '.join(parts)}; {notes[device]}", flush=True)

    def __call__(self) -> bool:
        with contextlib.ExitStack() as stack:
            players: dict[str, Callable[[str], Any]] = {}
            for title in self._case.calls:
                notes = {}
                for device in self._options.devices:
                    start, is_first = time.perf_counter(), device not in players
                    if is_first:
                        players[device] = stack.enter_context(player(self._path, device))
                    error = players[device](f"error {title}")
                    self._is_whole &= bool(np.isfinite(error))
                    first = f", first answer after {time.perf_counter() - start:.2f} s" * is_first
                    notes[device] = f"error {error:.1e}{first}"
                self._time(title, players, notes)
            for device, ask in players.items():
                if self._tokens:
                    self._is_whole &= (is_same := ask("tokens") == self._tokens)
                    verdict = f"{'the same' if is_same else 'OTHER'} {NEW_TOKENS} tokens as torch"
                    print(f"{self._name} on {device} writes {verdict}")
                print(f"{self._name} on {device} took at most {ask('memory') / 1e6:,.0f} MB of the host's", flush=True)
        return self._is_whole


def exporting(name: str, options: argparse.Namespace) -> Callable[[], bool]:
    """Beside the comparisons' preparations. It leaves nothing to time."""
    if not (options.folder / f"{name}.opgen").exists():
        build(name, options)
    return lambda: True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the bundles are")
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=[*ARCHITECTURES][:-1])
    parser.add_argument("--build", action="store_true", help="export them, and time nothing")
    parser.add_argument(
        "--target", action="append", help="by default every vendor's with --build, and else the devices'"
    )
    parser.add_argument("--random", action="store_true", help="download no weights")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--devices", nargs="+", default=["cpu"], help="the CPU, or ways to one GPU")
    parser.add_argument("--peers", nargs="*", choices=["eager", "onnx", "inductor"])
    parser.add_argument("--large", type=int, help="the large batch; by default 8 on the CPU and 64 elsewhere")
    parser.add_argument("--rounds", type=int, default=3, help="with 0, results are only compared")
    parser.add_argument("--jobs", type=int, default=1, help="processes that export and compile side by side")
    options = parser.parse_args()
    on_gpu = options.devices != ["cpu"] and torch.cuda.is_available()
    options.home, options.large = "cuda" if on_gpu else "cpu", options.large or (64 if on_gpu else 8)
    options.peers = (["inductor"] if on_gpu else ["eager", "onnx"]) if options.peers is None else options.peers
    options.target = options.target or (None if options.build else options.devices)
    options.folder.mkdir(parents=True, exist_ok=True)
    stages = [build] if options.build else [exporting, Comparison]
    works = [functools.partial(stage, name, options) for stage in stages for name in options.models]
    outcomes = [*(side_by_side if options.build else in_turns)(works, options.jobs)]
    for work, outcome in zip(works, outcomes):
        if isinstance(outcome, Failure):
            print(f"{work.args[0]} FAILED: {outcome.reason}")
    return int(any(it is False or isinstance(it, Failure) for it in outcomes))


if __name__ == "__main__":
    sys.exit(main())
