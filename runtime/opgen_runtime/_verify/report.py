"""The outcomes of a run, as lines, JSON and JUnit."""

import collections
import json
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from .._devices import Device, runtime_version
from .._files import replacing
from .._version import __version__
from .check import Outcome

REPORT_FORMAT = 1
STATUSES = ("passed", "failed", "unsupported", "compiled")


class Result(NamedTuple):
    """`repeat` is a command that runs this check alone. `dtypes` are those of the call's arrays."""

    name: str
    op: str
    dtypes: tuple[str, ...]
    outcome: Outcome
    seconds: float
    repeat: str

    def line(self) -> str:
        status, error, limit, message = self.outcome
        text = f"{'compiled, not run' if status == 'compiled' else status:<11} {self.name}"
        if status == "passed" or error:
            text += f"  error {error:.2g}, limit {limit:.2g}" if limit or error else "  exact"
        if message:
            text += f"\n    {message}"
        return text + f"\n    repeat: {self.repeat}" * (status == "failed")


class Report:
    """`device` is None where kernels were only compiled, for `target`."""

    def __init__(self, title: str, device: Device | None, target: str = "", form: str = "scheduled") -> None:
        self.results: list[Result] = []
        self.about = {
            "title": title,
            "device": device.name if device else "",
            "model": device.model if device else "",
            "driver": device.driver if device else "",
            "target": target or (str(device.targets[0]) if device else ""),
            "form": form,
            "opgen": __version__,
            "iree": runtime_version(),
        }

    @property
    def counts(self) -> dict[str, int]:
        seen = collections.Counter(result.outcome.status for result in self.results)
        return {status: seen[status] for status in STATUSES}  # type: ignore[index]

    @property
    def exit_status(self) -> int:
        """1 if a check failed or nothing could be checked."""
        counts = self.counts
        return int(counts["failed"] > 0 or counts["passed"] + counts["compiled"] == 0)

    def summary(self) -> str:
        text = "{passed} passed, {failed} failed, {unsupported} unsupported, {compiled} compiled but not run"
        about = self.about
        where = f"on {about['device']} ({about['model']})" if about["device"] else f"for {about['target']}"
        return f"{text.format(**self.counts)} {where}"

    def as_json(self) -> dict[str, Any]:
        def row(result: Result) -> dict[str, Any]:
            fields = result._asdict() | result.outcome._asdict()
            # JSON has no infinity.
            return {
                key: min(it, 1e308) if isinstance(it, float) else it for key, it in fields.items() if key != "outcome"
            }

        return {"format": REPORT_FORMAT, **self.about, "counts": self.counts, "results": [*map(row, self.results)]}

    def write_json(self, path: Path) -> None:
        with replacing(path) as file:
            file.write(json.dumps(self.as_json(), indent=1).encode() + b"\n")

    def write_junit(self, path: Path) -> None:
        counts = self.counts
        totals = {
            "tests": len(self.results),
            "failures": counts["failed"],
            "skipped": counts["unsupported"] + counts["compiled"],
        }
        suite = ElementTree.Element("testsuite", {key: str(it) for key, it in totals.items()}, name=self.about["title"])
        properties = ElementTree.SubElement(suite, "properties")
        for name, value in self.about.items():
            ElementTree.SubElement(properties, "property", name=name, value=value)
        for result in self.results:
            case = ElementTree.SubElement(
                suite, "testcase", classname=result.op, name=result.name, time=f"{result.seconds:.3f}"
            )
            status, _, _, message = result.outcome
            if status == "failed":
                ElementTree.SubElement(case, "failure", message=message).text = result.repeat
            elif status != "passed":
                ElementTree.SubElement(case, "skipped", message=message or "compiled, not run")
        with replacing(path) as file:
            ElementTree.ElementTree(suite).write(file, encoding="utf-8", xml_declaration=True)
