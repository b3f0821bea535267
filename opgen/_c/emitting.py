"""`opgen emit-c`: choosing what goes into the folder, and writing it."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from opgen_runtime._archive import BundleFile, Programs
from opgen_runtime._devices import KINDS, Target, parse_target
from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import replacing, writing

from .._codegen import render
from .interface import Function, check_distinct
from .sources import Sources
from .text import prefix_from

# The first line of each file. No file without it is ever replaced or removed.
_MARK = "Written by opgen emit-c, which replaces this file when it runs again."
_CMAKE = "CMakeLists.txt"


def _targets(file: BundleFile, asked: Sequence[str]) -> list[Target]:
    """A kind alone stands for all of the bundle's targets of that kind."""
    chosen = []
    for name in (part.strip().lower() for it in asked for part in it.split(",")):
        found = [it for it in file.targets if (it.kind == name if name in KINDS else it == parse_target(name))]
        if not found:
            raise InvalidArgument(f"{file.path} has no target {name}; it has {', '.join(map(str, file.targets))}")
        chosen += found
    if not file.targets:
        raise InvalidArgument(f"{file.path} has no target that this version knows; upgrade opgen")
    return [it for it in file.targets if it in chosen or not asked]


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _MARK.encode() in file.readline(2 * len(_MARK))


def _write(path: Path, pieces: Iterable[Any]) -> None:
    with replacing(path) as file:
        file.writelines(pieces)


def _libraries(folder: Path) -> dict[str, list[str]]:
    """The sources of each bundle in the folder, by its prefix."""
    found: dict[str, list[str]] = {}
    for path in sorted(folder.glob("*.c")):
        if (prefix := path.stem.partition("-")[0]).isidentifier() and _is_ours(path):
            found.setdefault(prefix, []).append(path.name)
    return found


def emit_c(
    bundle: str | os.PathLike,
    folder: Path,
    targets: Sequence[str] = (),
    programs: Sequence[str] = (),
    prefix: str | None = None,
    keep_layouts: bool = False,
) -> list[Path]:
    """Gives the files, the header first. Without `targets` or `programs`, it takes all that the bundle has."""
    file = BundleFile(bundle)
    if not file.program_names:
        raise InvalidArgument(
            f"{file.path} has no programs, only kernels that Python looks up; give the recipe's entries a name each"
        )
    file.check_runtime()
    prefix, chosen = prefix_from(Path(file.path).stem if prefix is None else prefix), _targets(file, targets)
    stored = Programs(file, "cpu")
    functions = [Function(stored[it], chosen[0], keep_layouts) for it in dict.fromkeys(programs or stored)]
    check_distinct(functions)
    sources = Sources(file, functions, chosen, prefix)
    texts = {folder / name: f"/* {_MARK} */\n{text}" for name, text in sources.files()}
    weights = [folder / f"{prefix}.safetensors"] * bool(sources.residents.header)
    with writing(folder):
        strangers = [it for it in (*texts, folder / _CMAKE) if it.exists() and not _is_ours(it)]
        strangers += [it for it in weights if it.exists() and not sources.residents.may_replace(it)]
        if strangers:
            raise InvalidArgument(f"{strangers[0]} was not written by emit-c; move it, or give another folder with -o")
        folder.mkdir(parents=True, exist_ok=True)
        for path in weights:
            _write(path, sources.residents.pieces())
        for path, text in texts.items():
            _write(path, [text.encode()])
        for path in folder.glob(f"{prefix}-*.[ch]"):  # Of targets that have been dropped.
            if path not in texts and _is_ours(path):
                path.unlink()
        _write(folder / _CMAKE, [f"# {_MARK}\n{render('c/CMakeLists.txt.j2', libraries=_libraries(folder))}".encode()])
    return [*texts, *weights, folder / _CMAKE]
