"""The table of fragments: the smallest product that each target makes at once, and the tiles built of it."""

from typing import Literal, NamedTuple

from .._arrays import DTYPES
from .._devices import Target

# A GPU moves its tiles in pieces of this size.
UNIT_BYTES = 16


class Tile(NamedTuple):
    """What a workgroup makes: `rows` by `columns` sums, `depth` terms at a time.

    On a GPU it is shared among `down` by `across` owners of fragments, and `stages` turns are in workgroup memory.
    """

    rows: int
    columns: int
    depth: int
    down: int = 1
    across: int = 1
    stages: int = 1


class Fragment(NamedTuple):
    """`lanes` threads multiply `rows` by `depth` elements with `depth` by `columns`. `tiles` are the largest first.

    `turns` says that a factor may lie in workgroup memory either way round. On AMD's chips, sum `n` of the lanes of
    group `g`, which has 16, is in the row `g * places[0] + n * places[1]`; and `repeats` groups hold the same terms.
    """

    instruction: Literal["registers", "fma", "mma.sync", "mfma", "wmma"]
    rows: int
    columns: int
    depth: int
    lanes: int
    tiles: tuple[Tile, ...]
    turns: bool = True
    places: tuple[int, int] = (0, 0)
    repeats: int = 1


def _registers(rows: int, columns: int, blocks: int) -> Fragment:
    """A tile's sums and its packed factors take under 100 KB of the stack, of which IREE's workers have 128."""
    return Fragment("registers", rows, columns, 1, 1, (Tile(192, columns * blocks, 128),))


# Within the 99 KB of workgroup memory that every chip from sm_80 on has.
_NVIDIA_TILES = (Tile(128, 128, 32, 2, 2, 4), Tile(64, 64, 64, 2, 2, 3), Tile(16, 64, 128, 1, 4, 3))
_AMD_TILES = (Tile(128, 128, 32, 2, 2, 2), Tile(64, 64, 32, 2, 2, 2), Tile(16, 64, 64, 1, 4, 2))
_WMMA_TILES = (Tile(128, 128, 32, 2, 4, 2), *_AMD_TILES[1:])

FRAGMENTS = {
    "avx512 f32": _registers(8, 32, 2),
    "avx512 f64": _registers(8, 16, 2),
    "avx2 f32": _registers(4, 24, 3),
    "avx2 f64": _registers(4, 12, 3),
    "sse f32": _registers(4, 8, 8),
    "sse f64": _registers(4, 4, 8),
    "neon f32": _registers(8, 8, 8),
    "neon f64": _registers(8, 4, 8),
    # Within the 32 KB that every Vulkan device has. The last tile suits the smallest workgroups, of 64 threads.
    "fma f32": Fragment(
        "fma", 1, 1, 1, 1, (Tile(128, 64, 16, 16, 16, 2), Tile(64, 64, 16, 16, 16, 2), Tile(16, 64, 16, 4, 16, 2))
    ),
    "fma f64": Fragment("fma", 1, 1, 1, 1, (Tile(64, 64, 8, 16, 16, 2), Tile(16, 32, 8, 4, 16, 2))),
    "mma.sync": Fragment("mma.sync", 16, 8, 16, 32, _NVIDIA_TILES),
    "mfma": Fragment("mfma", 16, 16, 16, 64, _AMD_TILES, turns=False, places=(4, 1)),
    "wmma rdna3": Fragment("wmma", 16, 16, 16, 32, _WMMA_TILES, turns=False, places=(1, 2), repeats=2),
    "wmma rdna4": Fragment("wmma", 16, 16, 16, 32, _WMMA_TILES, turns=False, places=(8, 1)),
}

_CPU_FAMILIES = {"x86-64-v4": "avx512", "x86-64-v3": "avx2", "x86-64-v2": "sse", "aarch64": "neon"}
# For f16 and bf16, by a target's chip or its kind. Those of gfx90a flush subnormals, and gfx908 lacks one for bf16.
TENSOR_CORES = {
    "cuda": "mma.sync",
    **dict.fromkeys(("gfx942", "gfx950"), "mfma"),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1103", "gfx1150", "gfx1151"), "wmma rdna3"),
    **dict.fromkeys(("gfx1200", "gfx1201"), "wmma rdna4"),
}


def fragment_for(target: Target, dtype: str) -> tuple[str, str]:
    """The name of the fragment for factors of this type, and the type in which it takes them."""
    if DTYPES[dtype].itemsize == 2 and (name := TENSOR_CORES.get(target.arch) or TENSOR_CORES.get(target.kind)):
        return name, dtype
    wide = "f64" if dtype == "f64" else "f32"
    return f"{'fma' if target.is_gpu else _CPU_FAMILIES[target.arch]} {wide}", wide
