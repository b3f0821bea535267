"""Two clocks, each applied to all contenders in turn, round after round."""

import statistics
import time
from collections.abc import Sequence

import torch
from contenders import Contender
from torch.profiler import ProfilerActivity, profile

ROUNDS = 5
KERNEL_CALLS = 8
# One call that takes this long is a batch.
SLOW_SECONDS = 0.005
# Long enough for a thread pool that spins after its work to go to sleep.
SETTLE_SECONDS = 0.02


def _batch(contender: Contender, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        contender.call()
    contender.wait()
    return (time.perf_counter() - start) / calls


def wall_seconds(contenders: Sequence[Contender], batch_seconds: float, settle: bool) -> dict[str, float]:
    """The median time a call, over batches of calls made back to back."""
    _ = [_batch(contender, 1) for contender in contenders]
    calls = {it.name: max(1, min(2000, int(batch_seconds / _batch(it, 1 if settle else 8)))) for it in contenders}
    times: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for _ in range(ROUNDS):
        for contender in contenders:
            if sum(times[contender.name]) < 1:  # One slow call says enough.
                time.sleep(SETTLE_SECONDS * settle)
                times[contender.name].append(_batch(contender, calls[contender.name]))
    return {name: statistics.median(seen) for name, seen in times.items()}


def kernel_seconds(contenders: Sequence[Contender], tries: int = 3) -> dict[str, float]:
    """The median of the summed durations of a call's CUDA kernels, as CUPTI reports them."""
    order = [*contenders] * ROUNDS
    _ = [_batch(contender, 1) for contender in contenders]
    calls = {it.name: 1 if _batch(it, 1) > SLOW_SECONDS else KERNEL_CALLS for it in contenders}
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for contender in order:
            _batch(contender, calls[contender.name])
            torch.cuda._sleep(1)  # A kernel that marks the end of the batch.
            torch.cuda.synchronize()
    events = [
        it for it in profiler.profiler.kineto_results.events() if it.device_type() == torch.autograd.DeviceType.CUDA
    ]
    batches = [0.0]
    for event in sorted(events, key=lambda it: it.start_ns()):
        if "spin_kernel" in event.name():
            batches.append(0.0)
        else:
            batches[-1] += event.duration_ns() / 1e9
    if len(batches) != len(order) + 1:
        assert tries > 1, "the profiler lost events"
        return kernel_seconds(contenders, tries - 1)
    count = len(contenders)
    return {it.name: statistics.median(batches[at:-1:count]) / calls[it.name] for at, it in enumerate(contenders)}
