"""Whole models as programs: the time and the size of their export, and their speed and results beside their peers'.

    python benchmarks/exported.py FOLDER --build               # exports each for every vendor
    python benchmarks/exported.py FOLDER                       # beside eager and ONNX Runtime on the CPU
    python benchmarks/exported.py FOLDER --random --dtype bfloat16 --models minilm llama --build --target cuda
    python benchmarks/exported.py FOLDER --random --dtype bfloat16 --models minilm llama --device cuda

On a GPU the peer is Inductor. The program runs in a process of its own, without torch. It and its peers take
turns, and each figure is a median.
"""

import argparse
import contextlib
import functools
import inspect
import json
import statistics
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
from exported_player import NEW_TOKENS, median_seconds

import opgen

PROMPT = "The old lighthouse keeper climbed the stairs every evening, and"
# Long enough for a pool of threads that spins after its work to go to sleep.
SETTLE_SECONDS = 0.3

Peer = Callable[[str], Callable[[], object]]


def build(case: Case, path: Path, targets: list[str] | None) -> None:
    start = time.perf_counter()
    example = max(case.calls.values(), key=lambda it: it[0].shape[0] > 1)
    example = tuple(it[:8] if case.plain else it[:2] for it in example)
    program = opgen.export(case.model, example, dynamic_shapes=case.dynamic_shapes)
    opgen.save({"model": program}, path, targets)
    weights = zipfile.ZipFile(path).getinfo("weights.safetensors").file_size
    sizes = f"{weights / 1e6:,.0f} MB of weights and {(path.stat().st_size - weights) / 1e6:.1f} MB beside them"
    print(f"{path.stem}: {time.perf_counter() - start:.0f} s, {sizes}", flush=True)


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
    compiled = torch.compile(case.model, mode="reduce-overhead", dynamic=False)

    def call_of(title: str) -> Callable[[], object]:
        inputs = [it.cuda() for it in case.calls[title]]
        for _ in range(3):
            compiled(*inputs)
        return lambda: (compiled(*inputs), torch.cuda.synchronize())

    return call_of


@contextlib.contextmanager
def player(path: Path, device: str, calls: dict[str, Any]) -> Iterator[Callable[[str], Any]]:
    np.save(arrays := path.with_suffix(".npy"), np.array(calls))
    command = [sys.executable, Path(__file__).with_name("exported_player.py"), path, device, arrays]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(request: str) -> Any:
            print(request, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return opgen.asarray(tensor.cpu()).numpy() if tensor.dtype is torch.bfloat16 else tensor.cpu().numpy()


def compare(name: str, case: Case, options: argparse.Namespace) -> None:
    path, home = options.folder / f"{name}.opgen", next(case.model.parameters()).device
    calls: dict[str, Any] = {
        title: ([*map(as_numpy, it)], as_numpy(case.model(*(each.to(home) for each in it)).float()))
        for title, it in case.calls.items()
    }
    if writes := case.plain is not None and not options.random:
        calls["prompt"] = np.array(transformers.AutoTokenizer.from_pretrained(ARCHITECTURES[name][0]).encode(PROMPT))
    makers = {"eager": eager, "onnx": lambda it: onnx_runtime(it, path.with_suffix(".onnx")), "inductor": inductor}
    peers = {it: makers[it](case) for it in options.peers}
    start = time.perf_counter()
    with player(path, options.device, calls) as ask:
        for place, title in enumerate(case.calls):
            error = ask(f"error {title}")
            first = f", first answer after {time.perf_counter() - start:.2f} s" * (not place)
            timers = {"opgen": lambda: ask(title)}  # noqa: B023
            timers |= {it: functools.partial(median_seconds, peer(title)) for it, peer in peers.items()}
            rounds = [[time.sleep(SETTLE_SECONDS) or it() for it in timers.values()] for _ in range(options.rounds)]
            ours, *theirs = map(statistics.median, zip(*rounds)) if rounds else [np.nan] * len(timers)
            times = "".join(f"; {peer} {it * 1e3:.2f} ms ({ours / it:.2f})" for peer, it in zip(peers, theirs))
            print(f"{name} {title}: {ours * 1e3:.2f} ms{times}; error {error:.1e}{first}", flush=True)
        if writes:
            settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "cache_implementation": None}
            expected = case.plain.generate(torch.tensor(calls["prompt"])[None], **settings)[0, -NEW_TOKENS:].tolist()
            print(f"{name} writes {'the same' if ask('tokens') == expected else 'OTHER'} {NEW_TOKENS} tokens as torch")
        print(f"{name} took at most {ask('memory') / 1e6:,.0f} MB of the host's memory", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the bundles are")
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=[*ARCHITECTURES][:-1])
    parser.add_argument("--build", action="store_true", help="export them, and time nothing")
    parser.add_argument("--target", action="append", help="by default, every vendor's")
    parser.add_argument("--random", action="store_true", help="download no weights")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peers", nargs="*", choices=["eager", "onnx", "inductor"])
    parser.add_argument("--large", type=int, help="the large batch; by default 8 on the CPU and 64 elsewhere")
    parser.add_argument("--rounds", type=int, default=3, help="with 0, results are only compared")
    options = parser.parse_args()
    on_gpu = options.device != "cpu" and torch.cuda.is_available() and not options.build
    options.peers = (["inductor"] if on_gpu else ["eager", "onnx"]) if options.peers is None else options.peers
    options.folder.mkdir(exist_ok=True)
    transformers.logging.set_verbosity_error()
    for name in options.models:
        large, dtype = options.large or (64 if on_gpu else 8), getattr(torch, options.dtype)
        case = case_of(name, options.random, dtype, large, "cuda" if on_gpu else "cpu")
        with torch.no_grad():
            build(case, options.folder / f"{name}.opgen", options.target) if options.build else compare(
                name, case, options
            )


if __name__ == "__main__":
    main()
