"""benchdnn's arguments and batch files as one series of words, each with its place."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from opgen_runtime._errors import InvalidArgument
from opgen_runtime._files import reading

MAX_DEPTH = 32
MAX_WORDS = 500_000
MAX_LINE = 2**24
DRIVERS = ("softmax", "prelu")


class Word(NamedTuple):
    text: str
    place: str


def quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:80]}...")


def numbered_lines(path: Path) -> Iterator[Word]:
    with reading(path) as data, io.TextIOWrapper(data, "utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if "\0" in line:
                raise InvalidArgument(f"{path}:{number}: this is not UTF-8 text; if it is UTF-16, save it as UTF-8")
            if len(line) == MAX_LINE:
                raise InvalidArgument(f"{path}:{number}: a line has at most {MAX_LINE:,} characters")
            yield Word(line, f"{path}:{number}")


def words_of(lines: Iterable[Word]) -> Iterator[Word]:
    """A backslash, alone or at the end of a word, glues the next word to the one before it."""
    held, glue = None, False
    for line, place in lines:
        for text in line.split():
            if text.startswith("#"):
                break
            bare = text.removesuffix("\\")
            if held and (glue or not bare):
                held = held._replace(text=held.text + bare)
            elif bare:
                yield from [held] if held else []
                held = Word(bare, place)
            glue = bare != text
    yield from [held] if held else []


class Splicer:
    """Puts the words of each batch file in the place of its `--batch`."""

    def __init__(self) -> None:
        self._folders: dict[Path, None] = {}
        self._driver = DRIVERS[0]
        self._count = 0
        self._found: dict[tuple, tuple[str, list[Word]]] = {}

    def _open(self, name: str, place: str, within: tuple[str, ...]) -> tuple[str, list[Word]]:
        key = name, within[-1:], self._driver
        if key not in self._found:
            beside = [Path(it).parent for it in within[-1:]]
            folders = dict.fromkeys([Path(), *beside, *self._folders, Path("inputs", self._driver)])
            path = next((folder / name for folder in folders if name and _is_file(folder / name)), None)
            if path is None:
                where = ", ".join(map(str, folders))
                raise InvalidArgument(f"{place}: there is no batch file {quoted(name)}; looked in {where}")
            self._folders[path.parent] = None
            words = [word for word, _ in zip(words_of(numbered_lines(path)), range(MAX_WORDS + 1))]
            self._found[key] = str(path.resolve()), words
        return self._found[key]

    def splice(self, words: Iterable[Word], within: tuple[str, ...] = ()) -> Iterator[Word]:
        """`within` are the full paths of the files that are being read."""
        for word in words:
            self._count += 1
            if self._count > MAX_WORDS:
                raise InvalidArgument(f"{word.place}: the batch files come to more than {MAX_WORDS:,} words")
            if not word.text.startswith("--batch="):
                self._driver = word.text[2:] if word.text[2:] in DRIVERS else self._driver
                yield word
                continue
            path, inner = self._open(word.text.removeprefix("--batch="), word.place, within)
            if path in within:
                cycle = " -> ".join(Path(it).name for it in (*within[within.index(path) :], path))
                raise InvalidArgument(f"{word.place}: the batch files form a cycle: {cycle}")
            if len(within) == MAX_DEPTH:
                raise InvalidArgument(f"{word.place}: batch files nest at most {MAX_DEPTH} deep")
            yield from self.splice(inner, (*within, path))


def _is_file(path: Path) -> bool:
    """Pipes count, and a name that the system refuses does not."""
    try:
        return path.exists() and not path.is_dir()
    except OSError:
        return False
