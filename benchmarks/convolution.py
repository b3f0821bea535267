"""Convolution beside PyTorch's, on layers drawn by a seed from ResNet-50 and MobileNet."""

import argparse
import random
import statistics

import torch
from attention import seconds

import opgen

# The channels before and after, the image's side, the window's, and the stride.
RESNET = [
    (3, 64, 224, 7, 2),
    *((size, size, 3584 // size, 3, 1) for size in (64, 128, 256, 512)),
    *((size, size, 7168 // size, 3, 2) for size in (128, 256, 512)),
    *((size, 4 * size, 3584 // size, 1, 1) for size in (64, 128, 256, 512)),
    *((4 * size, size, 3584 // size, 1, 1) for size in (64, 128, 256, 512)),
    *((size, 2 * size, 14336 // size, 1, 2) for size in (256, 512, 1024)),
]
DEPTHWISE = [(32, 32, 112, 3, 1), (96, 96, 112, 3, 2), (144, 144, 56, 3, 1), (240, 240, 28, 5, 1)]
LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def share_of_torch(layer: tuple[int, ...], batch: int, options: argparse.Namespace) -> float:
    before, after, side, window, stride = layer
    groups, dtype = before if layer in DEPTHWISE else 1, getattr(torch, options.dtype)
    x, w = (
        torch.randn(shape, device=options.device).to(dtype, memory_format=LAYOUTS[options.layout])
        for shape in ((batch, before, side, side), (after, before // groups, window, window))
    )
    settings = {"stride": stride, "padding": window // 2, "groups": groups}
    calls = {"opgen": lambda: opgen.conv(x, w, **settings), "torch": lambda: torch.conv2d(x, w, **settings)}
    wanted = calls["torch"]()
    torch.testing.assert_close(calls["opgen"](), wanted, rtol=0, atol=0.01 * wanted.abs().max().item())
    times = seconds(calls, options.device)
    share, shapes = times["torch"] / times["opgen"], ("x".join(map(str, it.shape)) for it in (x, w))
    print(f"| {' | '.join(shapes)} | {stride} | {times['opgen'] * 1e6:.0f} | {share:.2f} |", flush=True)
    return share


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--layout", default="nhwc", choices=[*LAYOUTS])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=10)
    options = parser.parse_args()
    draw, batches = random.Random(options.seed), (32, 50, 64, 128) if options.device == "cuda" else (1, 3, 8)
    print("| x | w | stride | us | share of torch's speed |\n|---|---|--:|--:|--:|")
    shares = [share_of_torch(it, draw.choice(batches), options) for it in draw.sample(RESNET, options.count)]
    for layer in draw.sample(DEPTHWISE, 2):
        share_of_torch(layer, draw.choice(batches), options)
    print(f"\nGeometric mean over ResNet-50's layers: {statistics.geometric_mean(shares):.2f} of torch's speed")


if __name__ == "__main__":
    main()
