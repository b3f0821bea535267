"""How many rows go into each row of a tally.

That decides the size of a temporary, and a plan is the same for every target. So all get what suits a large GPU.
"""

from .._extents import branchless, ceil_div, largest, power_of_two, round_up, smallest
from .gpu_spread import MULTIPROCESSORS

_SHORTEST_BAND = 8
# A workgroup takes as many bands side by side as have about this many columns.
_GROUP_ELEMENTS = 4096


@branchless
def balanced_band(rows: int, length: int, longest: int) -> int:
    """Bands take equally long, so their number should be a multiple of the multiprocessors."""
    # A single band would need no adding up, and a bundle recorded so would lack the kernel for that.
    bands = largest(2, ceil_div(rows, smallest(longest, largest(_SHORTEST_BAND, rows * length >> 20))))
    wave = MULTIPROCESSORS * largest(1, _GROUP_ELEMENTS // power_of_two(length / 1.5))
    if wave > MULTIPROCESSORS and bands > wave:
        band = ceil_div(rows, (bands + wave // 2) // wave * wave)
        if band <= longest:
            return band
    return ceil_div(rows, round_up(bands, MULTIPROCESSORS) if bands > MULTIPROCESSORS else bands)
