"""The bundle file. Nothing leaves it unchecked, and no name in it is ever used as a path."""

import contextlib
import functools
import io
import json
import os
import stat
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from .._devices import Target, parse_target, runtime_version
from .._errors import BundleError, InvalidArgument
from .._fork import no_fork
from .._problems import Formula
from .._revisions import NEWEST, UNNAMED
from .._version import __version__
from . import records
from .records import Entry, Stored


def _read_file(path: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise BundleError(f"{path} is not a file")
        if status.st_size > records.MAX_BUNDLE_BYTES:
            raise BundleError(f"{path} has {status.st_size:,} bytes; a bundle has at most {records.MAX_BUNDLE_BYTES:,}")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise BundleError(f"cannot read {path}: {error.strerror}") from None


def _series(version: str) -> str:
    return ".".join(version.split(".")[:2])


class Archive:
    """Held in memory, so that replacing the file, or a fork, does not disturb a running program."""

    def __init__(self, path: str | os.PathLike) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(f"a bundle is given by its path, not as {type(path).__name__}")
        self.path = os.fsdecode(path)
        data = _read_file(self.path)
        self.nbytes = len(data)
        self._records: dict[Target, list[dict[str, Any]]] = {}
        with self._reading():
            self._zip = zipfile.ZipFile(io.BytesIO(data))
            self._read_manifest()
        comment = self._zip.comment
        # Another tool may have repacked the file; then its members must speak for themselves.
        if comment != records.seal(zlib.crc32(memoryview(data)[: len(data) - len(comment)])):
            self.check()

    @property
    def checksum(self) -> str:
        """Of the manifest, which holds the checksums of all else."""
        return records.checksum(self._member(records.MANIFEST, records.MAX_JSON_BYTES))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except BundleError:
            raise
        except Exception as error:  # Damage comes out of zipfile, zlib and json as a dozen kinds of error.
            reason = f"{error} is missing" if type(error) is KeyError else str(error) or "it ends early"
            raise self._damaged(reason) from None

    def _damaged(self, reason: str) -> BundleError:
        return BundleError(f"{self.path} is damaged or is not an opgen bundle: {reason}")

    def _member(self, name: str, limit: int, digest: str | None = None) -> bytes:
        with no_fork, self._reading():
            if name not in self._zip.NameToInfo:
                raise KeyError(name)
            info = self._zip.getinfo(name)
            if info.file_size > limit:
                raise BundleError(f"{name} in {self.path} has {info.file_size:,} bytes, and the limit is {limit:,}")
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise self._damaged(f"{name} is neither stored nor deflated")
            with self._zip.open(info) as member:
                data = member.read(info.file_size + 1)
        if digest is not None and records.checksum(data) != digest:
            raise self._damaged(f"{name} does not match its checksum")
        return data

    def _read_manifest(self) -> None:
        text = self._member(records.MANIFEST, records.MAX_JSON_BYTES)
        manifest = json.loads(text)
        if manifest["format"] not in range(1, records.FORMAT + 1):
            raise BundleError(
                f"{self.path} has bundle format {manifest['format']!r}, but opgen {__version__} reads formats up to "
                f"{records.FORMAT}; upgrade the runtime, or build the bundle with this version"
            )
        self.format, self.opgen, self.iree = manifest["format"], str(manifest["opgen"]), str(manifest["iree"])
        if records.checksum(text).encode() != self._member(records.MANIFEST_CHECKSUM, 256)[:64]:
            raise self._damaged(f"{records.MANIFEST}, for IREE {self.iree}, does not match its checksum")
        self.revision: int = manifest.get("revision", UNNAMED)
        if type(self.revision) is not int or self.revision < UNNAMED:
            raise self._damaged(f"its revision is {self.revision!r}")
        self._checksums: dict[str, str] = manifest["checksums"]
        # Fused formulas are long, so each is decoded when a call might need it.
        self._operations = [(it["family"], it["op"]) for it in manifest["formulas"]]
        self._formula = functools.cache(lambda number: records.read_formula(manifest["formulas"][number]))
        self.targets: list[Target] = []
        for name in manifest["targets"]:
            with contextlib.suppress(InvalidArgument):  # A later release may build for chips that this one lacks.
                self.targets.append(parse_target(name))

    @property
    def formulas(self) -> list[Formula]:
        with self._reading():
            return [*map(self._formula, range(len(self._operations)))]

    def _number_of(self, formula: Formula) -> int | None:
        key = records.formula_key(formula)
        kin = (number for number, it in enumerate(self._operations) if it == (formula.family, formula.op))
        return next((number for number in kin if records.formula_key(self._formula(number)) == key), None)

    def _json(self, name: str) -> Any:
        with self._reading():
            return json.loads(self._member(name, records.MAX_JSON_BYTES, self._checksums[name]))

    def check_runtime(self) -> None:
        """IREE's bytecode and its executables' interface change between minor versions."""
        if _series(self.iree) != _series(runtime_version()):
            raise BundleError(
                f"{self.path} was compiled by IREE {self.iree}, but the runtime here is {runtime_version()}; "
                f"build the bundle again, or run it with opgen {self.opgen}, which built it"
            )

    def check_revision(self) -> None:
        """Kernels are looked up by planning a call as the version that built them did."""
        if self.revision > NEWEST:
            raise BundleError(
                f"{self.path} has the kernels of planner revision {self.revision}, but opgen {__version__} knows "
                f"revisions up to {NEWEST} and cannot look them up; run it with opgen {self.opgen}, which built it, "
                "or build the bundle with this version"
            )

    def check(self) -> None:
        """Compare every member with its checksum."""
        self._json(records.CASES)
        with self._reading():
            for digest in {stored.module for target in self.targets for stored in self.kernels(target)}:
                self.module(digest)

    def kernels(self, target: Target, formula: Formula | None = None) -> list[Stored]:
        """A target's kernels, or those of one formula. Only what is asked for is decoded."""
        with self._reading():
            if target not in self._records:
                listed = self._json(records.kernels_member(target))
                if len(listed) > records.MAX_KERNELS:
                    raise BundleError(f"{self.path} has {len(listed):,} kernels; the limit is {records.MAX_KERNELS:,}")
                self._records[target] = listed
            number = formula and self._number_of(formula)
            return [
                records.read_kernel(record, self._formula(record["formula"]))
                for record in self._records[target]
                if formula is None or record["formula"] == number
            ]

    def module(self, digest: str) -> bytes:
        return self._member(records.module_member(digest), records.MAX_MODULE_BYTES, digest)

    def module_sizes(self, digest: str) -> tuple[int, int]:
        """The bytes of a module, and what it takes in the file."""
        with self._reading():
            info = self._zip.getinfo(records.module_member(digest))
        return info.file_size, info.compress_size

    @functools.cached_property
    def cases(self) -> dict[str, list[Entry]]:
        """The kernels' `witnesses` and the `benchmarks`: recipe entries with fixed shapes, or fused problems."""
        return self._json(records.CASES)
