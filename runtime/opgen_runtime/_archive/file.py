"""The bundle file. Nothing leaves it unchecked, and no name in it is ever used as a path."""

import contextlib
import hashlib
import io
import json
import mmap
import os
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._devices import Target, get_device, missing_cpu_features, parse_target, runtime_version
from .._errors import BundleError, DeviceError, InvalidArgument
from .._fork import no_fork
from .._revisions import UNNAMED
from .._version import __version__

FORMAT = 3
MAX_JSON_BYTES = 32 << 20
MAX_MODULE_BYTES = 64 << 20
MAX_BUNDLE_BYTES = 1 << 30  # Beside the weights.

MANIFEST = "manifest.json"
MANIFEST_CHECKSUM = "manifest.sha256"
WEIGHTS = "weights.safetensors"

# Of a zip member's own header: the lengths of the name and of the extra field, which follow it.
_MEMBER_HEADER = struct.Struct("<26xHH")


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def seal(crc: int) -> bytes:
    """The zip's comment, from the CRC-32 of all that comes between the weights and the comment."""
    return b"opgen crc32 %08x" % crc


def module_member(digest: str) -> str:
    return f"modules/{digest}.vmfb"


def target_stem(target: object) -> str:
    return str(target).replace(":", "-")


class _Mapped(mmap.mmap):
    def seekable(self) -> bool:
        return True


def _contents(path: str) -> bytes | _Mapped:
    """A file that starts with weights is mapped, so that they are not held twice."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise BundleError(f"{path} is not a file")
        with open(path, "rb") as file:
            if file.peek(_MEMBER_HEADER.size)[_MEMBER_HEADER.size :].startswith(WEIGHTS.encode()):
                return _Mapped(file.fileno(), 0, access=mmap.ACCESS_READ)
            if status.st_size > MAX_BUNDLE_BYTES:
                raise BundleError(f"{path} has {status.st_size:,} bytes; a bundle has at most {MAX_BUNDLE_BYTES:,}")
            return file.read()
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from None


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


class BundleFile:
    """Held in memory or mapped, so that replacing the file, or a fork, does not disturb a running program."""

    def __init__(self, path: str | os.PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(f"a bundle is given by its path, not as {type(path).__name__}")
        self.path = os.fsdecode(path)
        self._data = data = _contents(self.path)
        self.nbytes = len(data)
        with self.reading():
            self._zip = zipfile.ZipFile(io.BytesIO(data) if isinstance(data, bytes) else data)  # type: ignore[arg-type]
            self._read_manifest()
            start = 0 if isinstance(data, bytes) else self._start_of(WEIGHTS) + self._zip.getinfo(WEIGHTS).compress_size
        comment = self._zip.comment
        # Another tool may have repacked the file; then its members must speak for themselves.
        if comment != seal(zlib.crc32(memoryview(data)[start : len(data) - len(comment)])):
            self.check()

    @property
    def checksum(self) -> str:
        """Of the manifest, which holds the checksums of all else."""
        return checksum(self._member(MANIFEST, MAX_JSON_BYTES))

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except BundleError:
            raise
        except Exception as error:  # Damage comes out of zipfile, zlib and json as a dozen kinds of error.
            reason = f"{error} is missing" if type(error) is KeyError else str(error) or "it ends early"
            raise self.damaged(reason) from None

    def damaged(self, reason: str) -> BundleError:
        return BundleError(f"{self.path} is damaged or is not an opgen bundle: {reason}")

    def _member(self, name: str, limit: int, digest: str | None = None) -> bytes:
        with no_fork, self.reading():
            if name not in self._zip.NameToInfo:
                raise KeyError(name)
            info = self._zip.getinfo(name)
            if info.file_size > limit:
                raise BundleError(f"{name} in {self.path} has {info.file_size:,} bytes, and the limit is {limit:,}")
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise self.damaged(f"{name} is neither stored nor deflated")
            with self._zip.open(info) as member:
                data = member.read(info.file_size + 1)
        if digest is not None and checksum(data) != digest:
            raise self.damaged(f"{name} does not match its checksum")
        return data

    def _read_manifest(self) -> None:
        text = self._member(MANIFEST, MAX_JSON_BYTES)
        self.manifest = manifest = json.loads(text)
        if manifest["format"] not in range(1, FORMAT + 1):
            raise BundleError(
                f"{self.path} has bundle format {manifest['format']!r}, but opgen {__version__} reads formats up to "
                f"{FORMAT}; upgrade the runtime, or build the bundle with this version"
            )
        self.format, self.opgen, self.iree = manifest["format"], str(manifest["opgen"]), str(manifest["iree"])
        if checksum(text).encode() != self._member(MANIFEST_CHECKSUM, 256)[:64]:
            raise self.damaged(f"{MANIFEST}, for IREE {self.iree}, does not match its checksum")
        self._checksums: dict[str, str] = dict(manifest["checksums"])
        self.revision: int = manifest.get("revision", UNNAMED)
        if type(self.revision) is not int or self.revision < UNNAMED:
            raise self.damaged(f"its revision is {self.revision!r}")
        self._operations = [(it["family"], it["op"]) for it in manifest["formulas"]]
        self.program_names: list[str] = [*map(str, manifest.get("programs", ()))]
        self.targets: list[Target] = []
        for name in manifest["targets"]:
            with contextlib.suppress(InvalidArgument):  # A later release may build for chips that this one lacks.
                self.targets.append(parse_target(name))

    def part(self, name: str) -> bytes:
        """A member whose checksum the manifest has."""
        with self.reading():
            return self._member(name, MAX_JSON_BYTES, self._checksums[name])

    def json(self, name: str) -> Any:
        with self.reading():
            return json.loads(self.part(name))

    def module(self, digest: str) -> bytes:
        return self._member(module_member(digest), MAX_MODULE_BYTES, digest)

    def module_sizes(self, digest: str) -> tuple[int, int]:
        """The bytes of a module, and what it takes in the file."""
        with self.reading():
            info = self._zip.getinfo(module_member(digest))
        return info.file_size, info.compress_size

    def _start_of(self, name: str) -> int:
        header = self._zip.getinfo(name).header_offset
        return header + _MEMBER_HEADER.size + sum(_MEMBER_HEADER.unpack_from(self._data, header))

    def weight(self, name: str) -> np.ndarray:
        """Its bytes, which are not copied unless another tool has compressed them."""
        with self.reading():
            start, nbytes, crc = self.manifest["weights"][name]
            if self._zip.getinfo(WEIGHTS).compress_type == zipfile.ZIP_STORED:
                data = np.frombuffer(self._data, np.uint8, nbytes, self._start_of(WEIGHTS) + start)
            else:
                with no_fork, self._zip.open(WEIGHTS) as member:
                    member.seek(start)
                    data = np.frombuffer(member.read(nbytes), np.uint8)
        if zlib.crc32(data.data) != crc:
            raise self.damaged(f"the weight {name} does not match its checksum")
        return data

    def weights_header(self) -> dict[str, Any]:
        """What the safetensors file says of each weight."""
        with no_fork, self.reading(), self._zip.open(WEIGHTS) as member:
            return json.loads(member.read(min(int.from_bytes(member.read(8), "little"), MAX_JSON_BYTES)))

    def modules_in(self, name: str) -> set[str]:
        """The checksums of those that a member with a target's kernels, or with a program's steps, names."""
        with self.reading():
            listed = self.json(name)
            if name.startswith("steps/"):
                listed = [it for each in (listed, *listed["relayouts"]) for it in each["modules"]]
            return {it["module"] for it in listed}

    def check(self) -> None:
        """Compare every member with its checksum."""
        with self.reading():
            for name in self._checksums:
                self.part(name)
                if name.startswith(("kernels/", "steps/")):
                    for it in self.modules_in(name):
                        self.module(it)
            for name in self.manifest.get("weights", ()):
                self.weight(name)

    def check_runtime(self) -> None:
        """IREE's bytecode and its executables' interface change between minor versions."""
        if _series(self.iree) != _series(runtime_version()):
            raise BundleError(
                f"{self.path} was compiled by IREE {self.iree}, but the runtime here is {runtime_version()}; "
                f"build the bundle again, or run it with opgen {self.opgen}, which built it"
            )


def usable_targets(file: BundleFile, targets: Sequence[Target]) -> list[Target]:
    """Those of a device's targets that the bundle has, best first."""
    if usable := [target for target in targets if target.as_built() in file.targets]:
        return usable
    lacks = "".join(
        f"; {target} needs {', '.join(missing_cpu_features(target))}, which this processor lacks"
        for target in file.targets
        if not target.is_gpu and not targets[0].is_gpu
    )
    raise DeviceError(
        f"{file.path} was built for {', '.join(map(str, file.targets))}, and this device runs none of them"
        f"{lacks}. Build it with --target {targets[0]}"
    )


def device_for(file: BundleFile, asked: str | None) -> str:
    """The device asked for; else the CPU, or the first GPU that the bundle runs on if the CPU does not."""
    file.check_runtime()
    kinds = sorted({target.kind for target in file.targets})
    errors = []
    for name in [asked] if asked is not None else kinds or ["cpu"]:
        try:
            device = get_device(name)
            usable_targets(file, device.targets)
            return device.name
        except DeviceError as error:
            errors.append(str(error))
    raise DeviceError("\n".join(errors))
