"""The inputs and outputs of `run`, for an operator and for a program."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import dtype_name, shape_text
from .._errors import InvalidArgument
from .._files import STANDARD_STREAM
from .arguments import output_path
from .array_files import Place, read_array, write_arrays


def _number(text: str) -> int | float | None:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return None


def numbered_results(count: int) -> tuple[str, ...]:
    return ("y",) if count == 1 else tuple(f"y{n}" for n in range(count))


class Files:
    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._places = [Place.parse(text) for text in outputs]
        if "-" in outputs:
            if os.isatty(1):
                raise InvalidArgument("-o - writes binary data, but standard output is a terminal; pipe or redirect it")
            output_path("-")
        if inputs.count("-") > 1:
            raise InvalidArgument("only one input can be -, the standard input")

    def load(self, text: str, name: str | None = None) -> Any:
        """A number, or an array. `name` picks one from a file of several."""
        if (number := _number(text)) is not None:
            return number
        source = Place.parse(text)
        if source.is_archive and any(it.path.resolve() == source.path.resolve() for it in self._places):
            raise InvalidArgument(f"writing {source.path} would lose the arrays in it; choose another output")
        return read_array(source, name)

    def destinations(self, subject: str, names: Sequence[str]) -> list[Place]:
        places, count = self._places, len(names)
        if len(places) == 1 < count and places[0].path == STANDARD_STREAM:
            places = [places[0]._replace(format="npz")]
        if len(places) == 1 and places[0].is_archive and not places[0].name:
            places = [places[0]] * count
        if len(places) != count:
            advice = "give -o once" if count == 1 else "give -o for each, or one .npz or .safetensors file for all"
            raise InvalidArgument(f"{subject} has {count} result{'s' * (count != 1)} ({', '.join(names)}); {advice}")
        return [it._replace(name=it.name or name) if it.is_archive else it for it, name in zip(places, names)]


def write_results(places: Sequence[Place], results: Sequence[Any]) -> None:
    write_arrays(written := [*zip(places, map(np.asarray, results))])
    for place, array in written:
        where = f"{place.path}:{place.name}" if place.name else place.path
        print(f"{where}  {shape_text(array.shape)} {dtype_name(array.dtype)}")
