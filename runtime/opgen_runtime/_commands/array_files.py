"""Arrays in .npy, .npz and .safetensors files. Nothing here reads or writes a pickle."""

import contextlib
import io
import math
import os
import re
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from .._arrays import DTYPES, FLOAT8S, dtype_name
from .._errors import InvalidArgument, suggestion
from .._files import STANDARD_STREAM, is_stream, replacing

_PLACE = re.compile(r"(.*?\.(npy|npz|safetensors))(?::(.+))?", re.IGNORECASE | re.DOTALL)
_FLOAT8_CODES = {"F8_E4M3": DTYPES["f8_e4m3"], "F8_E5M2": DTYPES["f8_e5m2"]}
_PLAIN_CODES = ("F16", "BF16", "F32", "F64", "BOOL", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)))
# What NumPy's header parser and zipfile raise for bytes that make no sense.
_DAMAGE = (
    *(ValueError, TypeError, SyntaxError, OverflowError, EOFError, RuntimeError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error),
)
_NAMES_SHOWN = 20


class Place(NamedTuple):
    """`FILE`, or `FILE:NAME` for one array of a file that holds several."""

    path: Path
    format: str
    name: str | None

    @classmethod
    def parse(cls, text: str) -> "Place":
        if text == "-":
            return cls(STANDARD_STREAM, "npy", None)
        match = _PLACE.fullmatch(text)
        if not match:
            raise InvalidArgument(f"{text} is not a .npy, .npz or .safetensors file")
        place = cls(Path(match[1]), match[2].lower(), match[3])
        if place.name and not place.is_archive:
            raise InvalidArgument(f"{place.path} holds one array without a name; leave out :{place.name}")
        return place

    @property
    def is_archive(self) -> bool:
        return self.format != "npy"


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise InvalidArgument("a .safetensors file needs that library: pip install safetensors") from None
    return safetensors


@contextlib.contextmanager
def _reading(place: Place) -> Iterator[IO[bytes]]:
    damage = (*_DAMAGE, _safetensors().SafetensorError) if place.format == "safetensors" else _DAMAGE
    with io.BytesIO(sys.stdin.buffer.read()) if place.path == STANDARD_STREAM else place.path.open("rb") as file:
        try:
            yield file
        except InvalidArgument:
            raise
        except damage as error:
            reason = str(error).partition("\n")[0][:200]
            raise InvalidArgument(f"{place.path} is damaged, or is no .{place.format} file: {reason}") from None


def _chosen(place: Place, names: Sequence[str], preferred: str | None) -> str:
    wanted = place.name or (names[0] if len(names) == 1 else preferred)
    if wanted is not None and wanted in names:
        return wanted
    if not names:
        raise InvalidArgument(f"{place.path} holds no arrays")
    listing = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
    if place.name:
        hint = suggestion(place.name, names)[:400]
        raise InvalidArgument(f"{place.path} has no array {place.name!r}; {hint}")
    raise InvalidArgument(f"{place.path} holds {listing}; name one, as in {place.path}:{names[0]}")


def _read_npy(file: IO[bytes], size: int, path: Path) -> np.ndarray:
    """The header is checked first, so that a false one allocates nothing."""
    file.seek(0)
    if file.read(1) == b"\x80":
        raise InvalidArgument(f"{path} is a pickle, which opgen never loads; save the array with numpy.save")
    file.seek(0)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise InvalidArgument(f"{path} holds pickled Python objects, which opgen never loads; save numbers")
    if dtype.kind == "V" and dtype.names is None:
        raise InvalidArgument(f"{path} does not say what type it holds: NumPy drops bf16 and f8; use .safetensors")
    promised, present = math.prod(shape) * dtype.itemsize, size - file.tell()
    if promised != present:
        raise ValueError(f"its header promises {promised:,} bytes of data, and it has {present:,}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_npz(file: IO[bytes], place: Place, preferred: str | None) -> np.ndarray:
    with zipfile.ZipFile(file) as archive:
        members = {it.filename.removesuffix(".npy"): it for it in archive.infolist() if it.filename.endswith(".npy")}
        member = members[_chosen(place, list(members), preferred)]
        with archive.open(member) as stored:
            return _read_npy(stored, member.file_size, place.path)


def _read_safetensors(file: IO[bytes], place: Place, preferred: str | None) -> np.ndarray:
    with _safetensors().safe_open(place.path, "np") as archive:
        name = _chosen(place, archive.keys(), preferred)
        code = archive.get_slice(name).get_dtype()
        if code in _PLAIN_CODES:
            return archive.get_tensor(name)
    if code not in _FLOAT8_CODES:
        raise InvalidArgument(f"{name} in {place.path} has type {code}, which opgen does not read")
    # The library's NumPy reader knows no f8.
    stored = dict(_safetensors().deserialize(file.read()))[name]
    return np.frombuffer(stored["data"], _FLOAT8_CODES[code]).reshape(stored["shape"])


def read_array(place: Place, preferred: str | None = None) -> np.ndarray:
    """Of several arrays, the one that the place names, or else `preferred`."""
    with _reading(place) as file:
        if place.format == "npy":
            return _read_npy(file, file.seek(0, os.SEEK_END), place.path)
        return (_read_npz if place.format == "npz" else _read_safetensors)(file, place, preferred)


def _check_storable(place: Place, array: np.ndarray) -> None:
    name = dtype_name(array.dtype)
    if place.format == "safetensors" and name not in DTYPES:
        raise InvalidArgument(f"{place.path} cannot hold records; write a .npy or .npz file")
    if place.format != "safetensors" and name in ("bf16", *FLOAT8S):
        raise InvalidArgument(f"{place.path} cannot hold {name}; write a .safetensors file")


def _write(file: IO[bytes], format: str, arrays: Mapping[str, np.ndarray]) -> None:
    if format == "safetensors":
        # The library copies memory as it lies, whatever the strides are.
        file.write(_safetensors().numpy.save({name: np.asarray(it, order="C") for name, it in arrays.items()}))
    elif format == "npy":
        (array,) = arrays.values()
        # Given a real file, NumPy asks for its position, which a pipe has not.
        npy.write_array(file if file.seekable() else SimpleNamespace(write=file.write), array, allow_pickle=False)
    else:
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would take an array named "file" for its own argument.
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, allow_pickle=False)


def write_arrays(outputs: Sequence[tuple[Place, np.ndarray]]) -> None:
    """No file changes until all are written. Arrays bound for one archive need different names."""
    files: dict[tuple[Path, str], dict[str, np.ndarray]] = {}
    for place, array in outputs:
        _check_storable(place, array)
        if place.path.is_dir():
            raise InvalidArgument(f"{place.path} is a folder")
        path = place.path if is_stream(place.path) else place.path.resolve()
        arrays, name = files.setdefault((path, place.format), {}), place.name or ""
        if name in arrays:
            raise InvalidArgument(f"two results would both go to {place.path}{name and ':'}{name}")
        if name == "__metadata__":
            raise InvalidArgument("the name __metadata__ is reserved")
        arrays[name] = array
    with contextlib.ExitStack() as drafts:
        for (path, format), arrays in files.items():
            file = drafts.enter_context(replacing(path))
            _write(file, format, arrays)
            file.flush()
