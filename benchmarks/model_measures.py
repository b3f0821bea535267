"""What `models.py` measures of one model under one back end, in the process that has it."""

import copy
import functools
import itertools
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import model_cases
import torch
from peers import backend_named
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

HEAVY = re.compile(
    r"gemm|gemv|nvjet|cutlass|cublas|splitK|xmma|fmha|flash|sdpa|cudnn|conv(?!ert)|[wd]grad|attention|^aten::\w*mm$",
    re.IGNORECASE,
)
# Both back ends name a kernel after its operations, and Inductor after its neighbours too.
GENERATED = ("triton_", "fused_")
# A region's kind is the first of these that one of its operators has in its name.
KINDS = "nll_loss softmax batch_norm group_norm layer_norm pool upsample index_add scatter gather index embedding"
KINDS += " topk cumsum mean sum cat pad gelu silu"
PROFILED_CALLS = 3


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x, dtype=torch.float32))


class Contender:
    """`reports` has opgen's report of each graph."""

    def __init__(self, name: str, trains: bool, backend: str, device: str, batch: int | None) -> None:
        self._trains, self._is_cuda, self._device, self.reports = trains, device == "cuda", device, []
        self._model, self._inputs = model_cases.made(name, trains, device, batch)
        self._cotangent: Tensor | None = None
        options = {"report": self.reports.append} if backend == "opgen" else None
        compile = functools.partial(torch.compile, backend=backend_named(backend), dynamic=False, options=options)
        self._run = self._model if backend == "eager" else compile(self._model)

    def _step(self, run: Any, inputs: dict[str, Any]) -> Tensor:
        """Gives the loss, or else the model's first result."""
        with torch.set_grad_enabled(self._trains):
            result = run(**inputs)
        result = result if isinstance(result, Tensor) else result[0]
        if self._trains:
            if self._cotangent is None:
                self._cotangent = torch.randn_like(result) if result.dim() else torch.ones_like(result)
            result.backward(self._cotangent.to(result.dtype))
        return result.detach()

    def _wait(self) -> None:
        if self._is_cuda:
            torch.cuda.synchronize()

    def seconds(self, calls: int) -> float:
        """For each of so many calls."""
        self._wait()
        start = time.perf_counter()
        for _ in range(calls):
            self._step(self._run, self._inputs)
            self._model.zero_grad()
        self._wait()
        return (time.perf_counter() - start) / calls

    def release(self) -> None:
        """Leave the GPU's memory to the other processes."""
        if self._is_cuda:
            torch.cuda.empty_cache()

    def _values(self, run: Any, inputs: dict[str, Any]) -> dict[str, Tensor]:
        result, model = self._step(run, inputs), getattr(run, "_orig_mod", run)
        gradients = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
        model.zero_grad()
        return {"result": result} | gradients

    def error(self) -> tuple[float, str]:
        """The largest distance from eager in f32, as a share of what is allowed, and which tensor has it.

        Allowed are three times that of eager in bf16, a rounding, and a little for a gradient that cancels to nothing.
        """
        wide = {key: it.float() if it.is_floating_point() else it for key, it in self._inputs.items()}
        exact = self._values(copy.deepcopy(self._model).float(), wide)
        eager, own = self._values(self._model, self._inputs), self._values(self._run, self._inputs)
        # Under torch.compile, a weight that only an unused result needs gets a gradient of zeros.
        if odd := [it for it in own.keys() ^ eager.keys() if it not in own or own[it].any()]:
            return float("inf"), min(odd)
        sizes = sorted(_norm(it) / it.numel() ** 0.5 for name, it in exact.items() if name != "result") or [0.0]

        def share(name: str) -> float:
            wanted, typical = exact[name], sizes[len(sizes) // 2] * (name != "result")
            allowed = 3 * _norm(eager[name] - wanted) + _norm(wanted) / 256 + typical * wanted.numel() ** 0.5 / 1000
            found = _norm(own[name] - wanted) / max(allowed, 1e-30)
            return found if found == found else float("inf")

        return max((share(name), name) for name in exact)

    def peak_bytes(self) -> int | None:
        """torch counts only a GPU's."""
        if not self._is_cuda:
            return None
        torch.cuda.reset_peak_memory_stats()
        self.seconds(1)
        return torch.cuda.max_memory_allocated()

    def _gpu_events(self, work: Callable[[], Any]) -> list[tuple[str, float]]:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            work()
            self._wait()
        events = (it for it in profiler.profiler.kineto_results.events() if it.device_type().name == "CUDA")
        return [(it.name(), it.duration_ns() / 1e9) for it in sorted(events, key=lambda it: it.start_ns())]

    def other_seconds(self) -> dict[str, float]:
        """A call's time outside products, convolutions and attention: on a GPU by kernel, and on the CPU in all."""
        if not self._is_cuda:
            with profile(activities=[ProfilerActivity.CPU]) as profiler:
                whole = self.seconds(1)
            heavy = [it for it in profiler.events() if it.name.startswith("aten::") and HEAVY.search(it.name)]
            outermost = (it for it in heavy if not any(map(set(heavy).__contains__, _callers(it))))
            return {"all": whole - sum(it.cpu_time_total for it in outermost) / 1e6}
        found: dict[str, float] = {}
        for name, seconds in self._gpu_events(lambda: self.seconds(PROFILED_CALLS)):
            if name.startswith(GENERATED) or not HEAVY.search(name):
                found[name] = found.get(name, 0) + seconds / PROFILED_CALLS
        return found

    def _marked_seconds(self, work: Callable[[Callable[[], Any]], Any]) -> list[float]:
        """`work` calls its argument before and after each stretch that it wants timed."""
        if not self._is_cuda:
            marks: list[float] = []
            work(lambda: marks.append(time.perf_counter()))
            return [end - start for start, end in zip(marks[::2], marks[1::2])]
        stretches = [0.0]
        for name, seconds in self._gpu_events(lambda: work(lambda: torch.cuda._sleep(1))):
            if "spin_kernel" in name:
                stretches.append(0.0)
            else:
                stretches[-1] += seconds
        return stretches[1::2]

    def regions(self) -> list[dict[str, Any]]:
        """Each run of a region in one call. Its floor is a copy of the bytes that it needs, after the least kernel."""
        from opgen_runtime._ops import explanation_of
        from opgen_runtime.torch._backend import regions

        ran, large = [], torch.zeros(2, 2**27, dtype=torch.uint8, device=self._device)
        planned = [it for it in regions._all if isinstance(it, regions.Region) and it._planned]

        def marked(mark: Callable[[], Any], region: Any, run: Callable[..., Any], *tensors: Any) -> Any:
            ran.append(region)
            mark()
            results = run(*tensors)
            mark()
            return results

        def work(mark: Callable[[], Any]) -> None:
            for target, source in (large, large, large[:, :16]):
                mark()
                target.copy_(source)
                mark()
            originals = [it.known.copy() for it in planned]
            for it in planned:
                it.known.update({key: functools.partial(marked, mark, it, run) for key, run in it.known.items()})
            self.seconds(1)
            for it, original in zip(planned, originals):
                it.known.update(original)

        _, copying, least, *times = self._marked_seconds(work)
        if len(times) != len(ran):
            raise RuntimeError("the profiler lost events")
        found = []
        for region, seconds in zip(ran, times):
            explained = explanation_of(next(iter(region._planned.values()))[1])
            floor, names = least + explained.bytes_needed * copying / large.numel(), region.title.partition("(")[2]
            kind = next((it for it in KINDS.split() if it in names), "other maps")
            found.append({"kind": kind, "title": region.title, "seconds": seconds, "floor": floor})
            found[-1] |= {"kernels": len(explained.kernels), "bytes": explained.bytes_moved}
        return found

    def left_to_torch(self) -> list[tuple[str, str, int]]:
        """The operator, the reason and the count, but for products, convolutions and attention."""
        left = itertools.chain.from_iterable(it.left.items() for it in self.reports)
        usual = ("a matrix product", "a convolution", "attention")
        return [(name, reason, count) for (name, reason), count in left if reason not in usual]


def _callers(event: Any) -> Iterator[Any]:
    while (event := event.cpu_parent) is not None:
        yield event
