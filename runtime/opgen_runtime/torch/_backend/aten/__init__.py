"""ATen's operators as NumPy functions of traced values, with torch's semantics."""

from . import maps, movement, pooling, pooling_gradients, reductions, runs, upsampling, views, writes
from .overflow import why_overflows
from .site import Declined, Site, Table, Translation, element_type, is_supported, working_type

VIEWS = views.TABLE
REDUCTIONS = reductions.TABLE
TRANSLATIONS: dict[object, Translation] = maps.TABLE | movement.TABLE | REDUCTIONS | VIEWS
TRANSLATIONS |= pooling.TABLE | pooling_gradients.TABLE | runs.TABLE | upsampling.TABLE | writes.TABLE
COSTLY = maps.COSTLY
LOOKUPS = movement.LOOKUPS

__all__ = [
    "COSTLY",
    "LOOKUPS",
    "REDUCTIONS",
    "TRANSLATIONS",
    "VIEWS",
    "Declined",
    "Site",
    "Table",
    "element_type",
    "is_supported",
    "why_overflows",
    "working_type",
]
