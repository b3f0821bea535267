"""The kernels of a bundle that calls look up by their formulas."""

import functools
import os
from typing import Any

from .._archive import BundleFile
from .._devices import Target
from .._errors import BundleError
from .._problems import Formula
from .._revisions import NEWEST
from .._version import __version__
from . import records
from .records import Entry, Stored


class Archive(BundleFile):
    """`source` is a path, or a file that is open already."""

    def __init__(self, source: str | os.PathLike | BundleFile) -> None:
        vars(self).update(vars(source if isinstance(source, BundleFile) else BundleFile(source)))
        self._records: dict[Target, list[dict[str, Any]]] = {}
        # Fused formulas are long, so each is decoded when a call might need it.
        self._formula = functools.cache(lambda number: records.read_formula(self.manifest["formulas"][number]))

    @property
    def formulas(self) -> list[Formula]:
        with self.reading():
            return [*map(self._formula, range(len(self._operations)))]

    def _number_of(self, formula: Formula) -> int | None:
        key = records.formula_key(formula)
        kin = (number for number, it in enumerate(self._operations) if it == (formula.family, formula.op))
        return next((number for number in kin if records.formula_key(self._formula(number)) == key), None)

    def check_revision(self) -> None:
        """Kernels are looked up by planning a call as the version that built them did."""
        if self.revision > NEWEST:
            raise BundleError(
                f"{self.path} has the kernels of planner revision {self.revision}, but opgen {__version__} knows "
                f"revisions up to {NEWEST} and cannot look them up; run it with opgen {self.opgen}, which built it, "
                "or build the bundle with this version"
            )

    def check(self) -> None:
        super().check()
        for target in self.targets:
            self.kernels(target)

    def kernels(self, target: Target, formula: Formula | None = None) -> list[Stored]:
        """A target's kernels, or those of one formula. Only what is asked for is decoded."""
        with self.reading():
            if target not in self._records:
                listed = self.json(records.kernels_member(target))
                if len(listed) > records.MAX_KERNELS:
                    raise BundleError(f"{self.path} has {len(listed):,} kernels; the limit is {records.MAX_KERNELS:,}")
                self._records[target] = listed
            number = formula and self._number_of(formula)
            return [
                records.read_kernel(record, self._formula(record["formula"]))
                for record in self._records[target]
                if formula is None or record["formula"] == number
            ]

    @functools.cached_property
    def cases(self) -> dict[str, list[Entry]]:
        """The kernels' `witnesses` and the `benchmarks`: recipe entries with fixed shapes, or fused problems."""
        return self.json(records.CASES)
