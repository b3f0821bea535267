"""The templates of performance lines."""

import re
from collections.abc import Mapping

from opgen_runtime._errors import check_choice

_NAMED = {
    "def": "perf,%engine%,%impl%,%name%,%prb%,%Gops%,%+ctime%,%-time%,%-Gflops%,%0time%,%0Gflops%",
    "csv": "perf,%engine%,%impl%,%name%,%dir%,%sdt%,%ddt%,%stag%,%dtag%,%alg%,%axis%,%DESC%,%-time%,%0time%",
}
TEXTS = ("engine", "impl", "name", "prb", "desc", "DESC", "driver", "idx")
OPTIONS = ("dir", "sdt", "ddt", "stag", "dtag", "alg", "axis")
NUMBERS = ("time", "ctime", "ops", "flops", "bw", "iobytes")
_UNITS = {"": 1, "K": 1e3, "M": 1e6, "G": 1e9}
# A field may start with - (from the least time, the default), 0 (the mean) or + (the most), and then a unit.
_FIELD = re.compile(r"%([-0+]?)([KMG]?)([^%]*)%")


def check_template(template: str) -> str:
    for field in _FIELD.finditer(template):
        check_choice("field", field[3], (*TEXTS, *OPTIONS, *NUMBERS))
    return template


def perf_line(template: str, texts: Mapping[str, str], numbers: Mapping[str, Mapping[str, float]]) -> str:
    """`numbers` has a table for each of -, 0 and +."""

    def fill(field: re.Match[str]) -> str:
        which, unit, name = field.groups()
        return f"{numbers[which or '-'][name] / _UNITS[unit]:g}" if name in NUMBERS else texts.get(name, "")

    return _FIELD.sub(fill, _NAMED.get(template, template))
