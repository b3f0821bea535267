"""Matrix products with each size of tile, each way round, with edges everywhere and with maps on all sides."""

from collections.abc import Iterator
from typing import Any

from ..._ops import Case
from ..runner import Check, case_check

# Weights of four bits, with their types and how many elements make a row.
_UNPACKED = (
    ("stack([x1 & 15, x1 >> 4], -1)", "u8", 128),
    ("(x1[..., None] >> 4 * arange(8).astype(s32)) & 15", "s32", 32),
)
_HOPPER_SHAPES = ((1416, 2056, 392), (1416, 2056, 1544), (2056, 2056, 264), (1416, 1032, 1032), (520, 1544, 1032))
_WINDOWS = "stack([pad(x0, ((0, 0), (0, 0), (1, 1)))[..., 0:50], pad(x0, ((0, 0), (0, 0), (1, 1)))[..., 2:52]], -1)"


def _entry(function: str, dtype: str, first: Any, *others: Any, **more: Any) -> dict[str, Any]:
    first = {"shape": first} if isinstance(first, str) else first
    return {"op": "fuse", "function": function, "dtype": dtype, **first, "inputs": [{}, *others], **more}


def _layouts(dtype: str, m: int, n: int, k: int) -> Iterator[dict[str, Any]]:
    yield _entry("x0 @ x1.T", dtype, f"{m}x{k}", f"{n}x{k}")
    yield _entry("x0 @ x1", dtype, f"{m}x{k}", f"{k}x{n}")
    yield _entry("x0.T @ x1", dtype, f"{k}x{m}", f"{k}x{n}")


def _few_rows(dtype: str) -> Iterator[dict[str, Any]]:
    """With enough terms for tensor cores to take the factors straight from memory."""
    for m, n, k in ((5, 40, 1096), (13, 72, 2312), (16, 71, 601), (3, 6152, 520)):
        yield from _layouts(dtype, m, n, k)
    yield _entry("x0 @ x1", dtype, "2x3x520", "2x520x2056")
    yield _entry("(x0 @ x1.T + x2).astype(x0.dtype)", dtype, "50x520", "9x520", "9")
    yield _entry(
        "x0 @ (x1.astype(x0.dtype) * x2).astype(x0.dtype).T",
        dtype,
        "4x528",
        {"shape": "136x528", "dtype": "s8"},
        "136x1",
    )
    for rows, offset in ((1, 8), (11, 8), (4, 7.5)):
        integers = f"{_UNPACKED[0][0]}.reshape(136, 9, 128).astype(x0.dtype) - {offset}"
        weights = f"(({integers}) * x2).astype(x0.dtype).reshape(136, 1152)"
        yield _entry(f"x0 @ {weights}.T", dtype, f"{rows}x1152", {"shape": "136x576", "dtype": "u8"}, "136x9x1")


def _entries(dtype: str) -> Iterator[dict[str, Any]]:
    yield from _layouts(dtype, 200, 136, 328)
    yield from _layouts(dtype, 1416, 1544, 72) if dtype != "f64" else ()
    yield from _layouts(dtype, 8, 200, 264)
    yield from _layouts(dtype, 37, 71, 53)
    yield _entry("x0 @ x1.T", dtype, "24x9000", "40x9000")
    yield _entry("x0 @ x1.T", dtype, "1x1000", "300x1000")
    yield _entry("x0 @ x1", dtype, "1000", "1000x300")
    yield _entry("x0 @ x1", dtype, "300x40", "40x5")
    yield _entry("x0 @ x1", dtype, {"shape": "70x40", "offset": 3, "strides": "-42x1"}, {"shape": "40x36", "offset": 1})
    yield _entry("x0 @ x1", dtype, "3x1x40x24", "5x24x56")
    yield _entry("einsum('bqhd,bkhd->bhqk', x0, x1)", dtype, "2x50x3x64", "2x70x3x64")
    yield _entry("tensordot(x0, x1, ((0, 2), (2, 1)))", dtype, "5x33x7", "41x7x5")
    yield _entry("(maximum(x0 @ x1.T + x2, 0) + x3).astype(x0.dtype)", dtype, "2x75x96", "200x96", "200", "2x75x200")
    yield _entry("(x0 @ x1).reshape(2, 30, 4, 16).transpose(0, 2, 1, 3)", dtype, "60x48", "48x64")
    yield _entry("tanh(x0 @ x1).astype(x0.dtype) @ x2", dtype, "90x8", "8x130", "130x80")
    yield _entry("x1[x2] @ x0", dtype, "64x48", "20x64", {"shape": "70", "dtype": "s32"})
    yield _entry(f"einsum('nchw,ocw->noh', {_WINDOWS}, x1)", dtype, "2x12x50", "24x12x2")
    for rows, (integers, kind, length) in zip((1, 40), _UNPACKED):
        weights = f"((({integers}).astype(x0.dtype) - 8).reshape(136, 4, 64) * x2).astype(x0.dtype).reshape(136, 256)"
        yield _entry(f"x0 @ {weights}.T", dtype, f"{rows}x256", {"shape": f"136x{length}", "dtype": kind}, "136x4x1")
    if dtype in ("f16", "bf16"):
        yield from _few_rows(dtype)
    yield _entry("sum_of_products(x0[:, None], x1[None], 2, scaled=True)", dtype, "50x70", "60x70")
    for shapes in (("0x9", "9x4"), ("5x0", "0x4"), ("5x1", "1x4"), ("100x3x3", "100x3x3")):
        yield _entry("x0 @ x1", dtype, *shapes)
    if dtype == "f32":  # A CPU's dot products with a ragged end, its low tiles, and its stores along the rows.
        yield _entry("x0 @ x1.T", dtype, "13x1203", "37x1203")
        yield _entry("x0 @ x1.T", dtype, "45x150", "5x150")
        yield from (_entry("x0 @ x1", dtype, f"{m}x{k}", f"{k}x531") for m, k in ((15, 131), (1, 777)))
        yield _entry("einsum('ok,bkp->bop', x0, x1) + x2", dtype, "75x133", "7x133x37", "75x1")
    if dtype == "f16":  # Each of Hopper's tiles, with more turns than stages.
        for m, n, k in _HOPPER_SHAPES:
            yield from _layouts(dtype, m, n, k)


def checks(kind: str) -> Iterator[Check]:
    entries = (it for dtype in ("f32", "f16", "bf16", "f64") for it in _entries(dtype))
    return (case_check(Case.from_entry(it)) for it in entries)
