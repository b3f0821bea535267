"""ATen's operators as NumPy functions of traced values, with torch's semantics."""

from . import maps, movement, reductions, views
from .site import Declined, Site, Translation, element_type, is_supported

VIEWS = views.TABLE
REDUCTIONS = reductions.TABLE
TRANSLATIONS: dict[object, Translation] = maps.TABLE | movement.TABLE | REDUCTIONS | VIEWS
COSTLY = maps.COSTLY

__all__ = ["COSTLY", "REDUCTIONS", "TRANSLATIONS", "VIEWS", "Declined", "Site", "element_type", "is_supported"]
