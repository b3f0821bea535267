"""Add to support.md, beside this script, the reports of `opgen verify --suite types --json FILE`."""

import argparse
import collections
import json
import re
from pathlib import Path

HEADINGS = {"passed": "verified", "compiled": "compiled only", "unsupported": "unsupported", "failed": "failed"}
INTRODUCTION = """\
# Operators, types and devices

Each cell lists types of the operator's first input. **Verified** ran on the device and matched NumPy.
**Compiled only** built for the chip and has not run. **Unsupported** raises `Unimplemented` there.
An operator does not take a type that is missing from its row. An operator that is missing from a table has not been
through this suite on that device. Intel's and Arm's GPUs are served through Vulkan, but have not been run.

The row `matmul` is a matrix product in `fuse`. AMD's compiled kernels for it, for `attention` and for `conv` have had
[samples checked in an emulator](products.md#what-has-run).

This page is generated from a report for each device. The rows of a report replace any earlier ones for its target:

```sh
opgen verify --suite types --device cuda --json cuda.json
opgen verify --suite types --target rocm:gfx942 --json gfx942.json
python docs/support_table.py cuda.json gfx942.json
```
"""


def table(report: dict) -> str:
    cells: dict[str, dict[str, list[str]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for result in report["results"]:
        cells["matmul" if result["name"].startswith("matmul") else result["op"]][result["status"]] += result["dtypes"][
            :1
        ]
    statuses = [status for status in HEADINGS if report["counts"][status]]
    rows = [["operator", *map(HEADINGS.get, statuses)], ["---"] * (len(statuses) + 1)]
    rows += [[f"`{op}`", *(" ".join(row[status]) for status in statuses)] for op, row in cells.items()]
    driver = "" if report["device"] == "cpu" else f" ({report['driver']})"
    where = f"Run on {report['model']}{driver}" if report["device"] else "Compiled, not run,"
    lines = [f"{where} with opgen {report['opgen']} and IREE {report['iree']}.", ""]
    lines += [f"| {' | '.join(row)} |" for row in rows]
    reasons = dict.fromkeys(it["message"] for it in report["results"] if it["status"] == "unsupported")
    if reasons:
        lines += ["", "Why unsupported:", "", *(f"- {reason}" for reason in reasons)]
    return "\n".join(lines) + "\n\n"


def tables_of(page: str) -> dict[str, list[str]]:
    """By target, each with the line that says where it ran."""
    sections = (it.split("\n\n", 1) for it in f"{page.rstrip()}\n\n".split("## ")[1:])
    return {target: re.split(r"(?m)^(?=Run on |Compiled, not run)", text)[1:] for target, text in sections}


def with_table(tables: list[str], new: str) -> list[str]:
    replaced = tuple(re.findall(r"(?m)^\| `\w+` ", new))
    kept = ("".join(it for it in old.splitlines(True) if not it.startswith(replaced)) for old in tables)
    return [*(it for it in kept if "| `" in it), new]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).with_name("support.md"))
    arguments = parser.parse_args()
    tables = tables_of(arguments.output.read_text("utf-8")) if arguments.output.exists() else {}
    for path in arguments.reports:
        try:
            report = json.loads(path.read_bytes())
            if (report["format"], report["title"], report["form"]) != (1, "types", "scheduled"):
                raise ValueError("it is from another suite or form")
            tables[report["target"]] = with_table(tables.get(report["target"], []), table(report))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"{path} is not a report of the types suite: {error}")
    sections = (f"## {target}\n\n{''.join(it)}" for target, it in tables.items())
    arguments.output.write_text(f"{INTRODUCTION}\n{''.join(sections)}".rstrip() + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
