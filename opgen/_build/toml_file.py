"""Reading a recipe's TOML, at a bounded cost."""

import re
import tomllib
from pathlib import Path
from typing import Any

from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import reading

MAX_BYTES = 4 << 20
MAX_ENTRIES = 10_000
MAX_TABLES = 60_000
MAX_VALUES = 250_000
MAX_KEY_PARTS = 8

# Each may end with the text instead, so that no match fails late.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.?|"(?!""))*+"{0,5}|"(?:[^"\\\n]++|\\.?)*+"?|'
    r"'''(?:[^']++|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{MAX_KEY_PARTS}}}")
_HEADER = re.compile(r"^[ \t]*+\[.*", re.MULTILINE)
_ENTRY = re.compile(r"\[\[[ \t]*+kernel[ \t]*+\]\]")
_KEY_DOT = re.compile(r"\.(?=[\w \t.-]*+=)")


def _check_size(text: str) -> None:
    """tomllib takes a kilobyte for a table, microseconds for a value, and the square of a dotted key's length."""
    bare = _STRING_OR_COMMENT.sub("", text)
    if sum(map(bare.count, "=,[")) > MAX_VALUES:
        raise InvalidArgument(f"it has more than the limit of {MAX_VALUES:,} values")
    if _LONG_KEY.search(bare):
        raise InvalidArgument(f"it has a dotted key of more than the limit of {MAX_KEY_PARTS} parts")
    if len(_ENTRY.findall(bare)) > MAX_ENTRIES:
        raise InvalidArgument(f"it has more than the limit of {MAX_ENTRIES:,} entries")
    headers = _HEADER.findall(bare)
    if len(headers) + "".join(headers).count(".") + bare.count("{") + len(_KEY_DOT.findall(bare)) > MAX_TABLES:
        raise InvalidArgument(f"it has more than the limit of {MAX_TABLES:,} tables")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with reading(path) as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InvalidArgument(f"a recipe has at most {MAX_BYTES:,} bytes")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise InvalidArgument(f"cannot read it: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"a recipe is UTF-8 text, but byte {error.start} is not") from None
    _check_size(text)
    try:
        return tomllib.loads(text)
    except ValueError as error:  # Also for a number of thousands of digits.
        raise InvalidArgument(f"it is not valid TOML: {error}") from None
