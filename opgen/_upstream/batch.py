"""Reading benchdnn's words from left to right into problems."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from opgen_runtime._arrays import Shape, shape_text
from opgen_runtime._errors import InvalidArgument

from .._build import blaming
from . import values
from .options import DRIVER_OPTIONS, FILTERS, GLOBAL_OPTIONS, defaults, spelled, unknown_option
from .words import Word, quoted

MAX_PROBLEMS = 1_000_000


class Combination(NamedTuple):
    """One combination. `options` are the driver's, and `settings` the filters and the global ones."""

    driver: str
    shapes: tuple[Shape, ...]
    options: Mapping[str, str]
    name: str = ""
    settings: Mapping[str, str] = defaults(FILTERS | GLOBAL_OPTIONS)
    place: str = ""

    @property
    def descriptor(self) -> str:
        return ":".join(map(shape_text, self.shapes)) + (f"_n{self.name}" if self.name else "")

    def text(self) -> str:
        canonical = self.settings["canonical"] == "true"
        return " ".join([*spelled(DRIVER_OPTIONS[self.driver], self.options, canonical), self.descriptor])

    def command(self) -> str:
        """The arguments that run this problem alone."""
        lasting = {name: GLOBAL_OPTIONS[name] for name in ("mode", "engine", "device", "canonical")}
        return " ".join([*spelled(lasting, self.settings), f"--{self.driver}", self.text()])


class _Product(NamedTuple):
    """A problem as written, and the lists that were in force."""

    written: Combination
    lists: Mapping[str, list[str]]

    def _combinations(self) -> Iterator[Combination]:
        driver, shapes, _, name, settings, place = self.written
        for combination in itertools.product(*self.lists.values()):
            options = dict(zip(self.lists, combination))
            batch = int(options.get("mb", 0))
            yield Combination(driver, ((batch, *shapes[0][1:]),) if batch else shapes, options, name, settings, place)

    def problems(self) -> Iterator[Combination]:
        if not self.written.settings["match"]:
            return self._combinations()
        search = values.basic_regex(self.written.settings["match"]).search
        return itertools.takewhile(lambda problem: search(problem.text()), self._combinations())


def parse_problem(driver: str, text: str) -> tuple[tuple[Shape, ...], str]:
    """The shapes and the name."""
    written, named, name = text.partition("n")
    parts = (written.removesuffix("_") if named else written).split(":")
    form = "2x19x17x13" if driver == "softmax" else "4x16x3x4:1x16x1x1"
    if len(parts) != 1 + (driver == "prelu") or not all(re.fullmatch("[0-9]+(x[0-9]+)*", it) for it in parts):
        raise InvalidArgument(f"{quoted(text)} is not a {driver} problem such as {form}")
    first, *others = map(values.dims, parts)
    return (first, *(shape + (1,) * (len(first) - len(shape)) for shape in others)), name


class Batch:
    """All the input is checked before anything runs; lists are multiplied only while iterating."""

    def __init__(self, words: Iterable[Word]) -> None:
        self._products: list[_Product] = []
        self._driver: str | None = None
        self._lists: dict[str, list[str]] = {}
        self._settings = defaults(FILTERS | GLOBAL_OPTIONS)
        self._combinations = 0
        # The options after the last problem, which have no effect.
        self.trailing: list[Word] = []
        for word in words:
            with blaming(word.place):
                self._read(word)

    def __iter__(self) -> Iterator[Combination]:
        return itertools.chain.from_iterable(product.problems() for product in self._products)

    def _read(self, word: Word) -> None:
        if not word.text.startswith("-"):
            self._add(word)
            return
        self.trailing.append(word)
        name, equals, text = re.sub("^-v(?=[0-9])", "--verbose=", word.text).removeprefix("--").partition("=")
        if not equals and (name in DRIVER_OPTIONS or name == "reset"):
            self._driver = self._driver if name == "reset" else name
            self._lists = {key: [it] for key, it in defaults(DRIVER_OPTIONS.get(self._driver or "", {})).items()}
            self._settings = self._settings | defaults(FILTERS)
            return
        option = (DRIVER_OPTIONS.get(self._driver or "", {}) | FILTERS | GLOBAL_OPTIONS).get(name)
        if not equals and (option or name == "batch"):
            raise InvalidArgument(f"--{name} takes its value after an equals sign, as in --{name}=VALUE")
        if option is None:
            raise unknown_option(name, self._driver)
        with blaming(f"--{name}"):
            # Each is replaced and never changed, since earlier problems share it.
            if name in self._lists:
                members = [option.read(it) if it else option.default for it in text.split(",")]
                self._lists = self._lists | {name: members}
            else:
                self._settings = self._settings | {name: option.read(text) if text else option.default}

    def _add(self, word: Word) -> None:
        if self._driver is None:
            raise InvalidArgument(f"--softmax or --prelu must come before the problem {quoted(word.text)}")
        shapes, name = parse_problem(self._driver, word.text)
        self._combinations += math.prod(map(len, self._lists.values()))
        if self._combinations > MAX_PROBLEMS:
            raise InvalidArgument(
                f"the lists multiply to {self._combinations:,} problems so far, and the limit is {MAX_PROBLEMS:,}"
            )
        self._products.append(
            _Product(Combination(self._driver, shapes, {}, name, self._settings, word.place), self._lists)
        )
        self.trailing = []
