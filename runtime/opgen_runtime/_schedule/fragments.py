"""The table of fragments: the smallest product that each target makes at once, and the tiles built of it."""

from typing import Literal, NamedTuple

from .._devices import Target

# A GPU moves its tiles in pieces of this size.
UNIT_BYTES = 16


class Tile(NamedTuple):
    """What a workgroup makes: `rows` by `columns` sums, `depth` terms at a time.

    On a GPU it is shared among `down` by `across` owners of fragments, and `stages` turns are in workgroup memory.
    With one stage the next turn waits in registers. With none the factors stay there, and `deep` owners share the
    terms of each sum.
    """

    rows: int
    columns: int
    depth: int
    down: int = 1
    across: int = 1
    stages: int = 1
    deep: int = 1


class Fragment(NamedTuple):
    """`lanes` threads multiply `rows` by `depth` elements with `depth` by `columns`. `tiles` are the largest first.

    `turns` says that a factor may lie in workgroup memory either way round. On AMD's chips, sum `n` of the lanes of
    group `g`, which has 16, is in the row `g * places[0] + n * places[1]`; and `repeats` groups hold the same terms.
    Tensor cores take the `dtypes`, and some devices of a target lack one that `is_optional`.
    """

    instruction: Literal["panels", "dots", "fma", "mma.sync", "wgmma", "cooperative", "mfma", "wmma"]
    rows: int
    columns: int
    depth: int
    lanes: int
    tiles: tuple[Tile, ...]
    turns: bool = True
    places: tuple[int, int] = (0, 0)
    repeats: int = 1
    dtypes: tuple[str, ...] = ("f16", "bf16")
    is_optional: bool = False


def _cpu_fragments(family: str, vector_bytes: int, registers: int) -> dict[str, Fragment]:
    """A tile's sums and its packed factors take under 100 KB of the stack, of which IREE's workers have 128."""
    found: dict[str, Fragment] = {}
    for dtype, size in (("f32", 4), ("f64", 8)):
        lanes = vector_bytes // size
        tiles = Tile(240, 256 // size, 128), Tile(18, 1024 // size, 32)
        panels = Fragment("panels", 6, registers // 8 * lanes, 1, 1, tiles)
        dots = Fragment("dots", 4 if registers > 16 else 3, 4, lanes, 1, (Tile(24, 16, 128),))
        found |= {f"{family} {dtype}": panels, f"{family} {dtype} dots": dots}
    return found


# Within the 99 KB of workgroup memory that every chip from sm_80 on has.
_NVIDIA_TILES = (Tile(128, 128, 32, 2, 2, 4), Tile(64, 64, 64, 2, 2, 3), Tile(16, 64, 128, 1, 4, 3))
_HOPPER_TILES = (
    Tile(128, 256, 64, 2, 1, 4),
    Tile(128, 128, 64, 2, 1, 3),
    Tile(128, 128, 64, 2, 1, 5),
    Tile(128, 64, 64, 2, 1, 3),
    Tile(64, 128, 64, 1, 1, 4),
    Tile(64, 64, 64, 1, 1, 4),
)
# Within 48 KB.
_SMALL_TILES = (Tile(128, 128, 32, 2, 2, 2), Tile(64, 64, 32, 2, 2, 2), Tile(16, 64, 64, 1, 4, 2))
_WMMA_TILES = (Tile(128, 128, 32, 2, 4, 2), *_SMALL_TILES[1:])

FRAGMENTS = {
    **_cpu_fragments("avx512", 64, 32),
    **_cpu_fragments("avx2", 32, 16),
    **_cpu_fragments("sse", 16, 16),
    **_cpu_fragments("neon", 16, 32),
    # Within the 32 KB that every Vulkan device has. The last tile suits the smallest workgroups, of 64 threads.
    "fma f32": Fragment(
        "fma", 1, 1, 1, 1, (Tile(128, 64, 16, 16, 16, 2), Tile(64, 64, 16, 16, 16, 2), Tile(16, 64, 16, 4, 16, 2))
    ),
    "fma f64": Fragment("fma", 1, 1, 1, 1, (Tile(64, 64, 8, 16, 16, 2), Tile(16, 32, 8, 4, 16, 2))),
    "mma.sync": Fragment("mma.sync", 16, 8, 16, 32, _NVIDIA_TILES),
    "wgmma": Fragment("wgmma", 64, 8, 16, 128, _HOPPER_TILES, is_optional=True),
    "cooperative": Fragment("cooperative", 16, 16, 16, 32, _SMALL_TILES, dtypes=("f16",), is_optional=True),
    "mfma": Fragment("mfma", 16, 16, 16, 64, _SMALL_TILES, turns=False, places=(4, 1)),
    "mfma f32": Fragment("mfma", 16, 16, 4, 64, _SMALL_TILES, turns=False, places=(4, 1)),
    "wmma rdna3": Fragment("wmma", 16, 16, 16, 32, _WMMA_TILES, turns=False, places=(1, 2), repeats=2),
    "wmma rdna4": Fragment("wmma", 16, 16, 16, 32, _WMMA_TILES, turns=False, places=(8, 1)),
}

# Lines of 128 bytes and more gain NVIDIA's chips more than a further stage does. They leave registers only for factors
# that are read as they are, in whole units.
DEEPER_TILES = {
    ("mma.sync", _NVIDIA_TILES[0]): Tile(128, 128, 64, 2, 2, 2),
    **{("cooperative", it): it._replace(depth=64 if it.rows > 64 else 128, stages=1) for it in _SMALL_TILES},
}

_CPU_FAMILIES = {"x86-64-v4": "avx512", "x86-64-v3": "avx2", "x86-64-v2": "sse", "aarch64": "neon"}
# By a target's chip and by its kind, best first. On gfx90a only the instruction for f32 keeps subnormals.
TENSOR_CORES = {
    "sm_90": "wgmma",
    "cuda": "mma.sync",
    "nvidia": "cooperative",
    "gfx90a": "mfma f32",
    **dict.fromkeys(("gfx942", "gfx950"), "mfma"),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1103", "gfx1150", "gfx1151"), "wmma rdna3"),
    **dict.fromkeys(("gfx1200", "gfx1201"), "wmma rdna4"),
}


def fragments_for(target: Target, dtype: str) -> list[tuple[str, str]]:
    """The names of the fragments for factors of this type, best first, each with the type in which it takes them."""
    names = (TENSOR_CORES[it] for it in (target.arch, target.kind) if it in TENSOR_CORES)
    usable = (
        it for it in names if dtype in FRAGMENTS[it].dtypes and (target.matrices_fit or not FRAGMENTS[it].is_optional)
    )
    wide = "f64" if dtype == "f64" else "f32"
    return [*((it, dtype) for it in usable), (f"{'fma' if target.is_gpu else _CPU_FAMILIES[target.arch]} {wide}", wide)]
