"""A benchmark run as a summary, a table and a chart."""

import json
from collections.abc import Mapping
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Row = Mapping[str, Any]
LARGE_BYTES = 100e6
OURS = ("opgen", "bundle", "fuse")


def label(entry: Row) -> str:
    extras = [
        str(entry[key]).rpartition(":")[2] for key in ("function", "reduction", "layout", "out_dtype") if key in entry
    ]
    extras += [f"{key} {entry[key]}" for key in ("axis", "weights") if key in entry] + ["strided"] * (
        "strides" in entry
    )
    return " ".join([entry["op"], entry["shape"], entry["dtype"], *extras])


def _times(row: Row) -> Row:
    return row.get("kernel", row["wall"])


def _floor(run: Row, row: Row) -> float:
    return _times(row)["copy"] * row["bytes"] / run["copy_bytes"]


def _names(run: Row) -> list[str]:
    return list(dict.fromkeys(name for row in run["rows"] for name in _times(row) if name != "copy"))


def _best_peer(row: Row) -> float | None:
    return min((time for name, time in _times(row).items() if name not in (*OURS, "copy")), default=None)


def summary(run: Row) -> list[str]:
    rows, lines = run["rows"], []
    large = [row for row in rows if row["bytes"] >= LARGE_BYTES]
    for name in _names(run):
        if shares := [_floor(run, row) / _times(row)[name] for row in large if name in _times(row)]:
            lines.append(
                f"{name}: {geometric_mean(shares):.2f} of copy speed over {len(shares)} cases "
                f"of 100 MB and more, {min(shares):.2f} at worst."
            )
    seeds = dict.fromkeys(row["seed"] for row in large)
    for seed in seeds if len(seeds) > 1 else ():
        shares = [_floor(run, row) / _times(row)["opgen"] for row in large if row["seed"] == seed]
        lines.append(f"With seed {seed} alone, opgen has {geometric_mean(shares):.2f}, and {min(shares):.2f} at worst.")
    for name in _names(run)[1:]:
        ratios = [_times(row)[name] / _times(row)["opgen"] for row in rows if name in _times(row)]
        lines.append(f"{name} takes {geometric_mean(ratios):.2f} times as long as opgen over {len(ratios)} cases.")
    if pairs := [(best, _times(row)["opgen"]) for row in rows if (best := _best_peer(row))]:
        ratios, behind = [best / ours for best, ours in pairs], sum(ours > 1.05 * best + 1e-6 for best, ours in pairs)
        lines.append(
            f"The best peer of each case takes {geometric_mean(ratios):.2f} times as long, "
            f"{min(ratios):.2f} at the least; "
            f"opgen is behind it by more than 5% plus 1 us in {behind} of {len(pairs)} cases."
        )
    if extra := [row["wall"]["opgen"] / row["kernel"]["opgen"] - 1 for row in large if "kernel" in row]:
        lines.append(
            f"Wall time is {sum(extra) / len(extra):.1%} over kernel time on the large cases "
            f"on average, {max(extra):.1%} at worst."
        )
    passed = sum(not row["faults"] for row in rows)
    return [*lines, *run["failed"], f"{passed} of {len(rows) + len(run['failed'])} cases passed verification."]


def write(run: Row, stem: Path) -> None:
    stem.with_suffix(".json").write_text(json.dumps(run, indent=1) + "\n")
    stem.with_suffix(".md").write_text(_page(run, stem.with_suffix(".svg").name))
    _chart(run, stem.with_suffix(".svg"))


def _page(run: Row, chart_name: str) -> str:
    names, on_kernels = _names(run), "kernel" in run["rows"][0]
    heads = ["case", "MB", "floor", *names, "share of copy speed"] + [f"{name} wall" for name in names if on_kernels]
    peers = "".join(f", {name} {run[name]}" for name in ("torch", "onednn") if name in names)
    lines = [
        f"# Benchmark: {run['target']}",
        "",
        f"`{run['command']}`",
        "",
        f"{run['device']}, {run['driver']}{peers}. Microseconds of {'kernel' if on_kernels else 'wall'} time. "
        "Ratios are geometric means.",
        "",
    ]
    lines += [f"- {line}" for line in summary(run)]
    lines += ["", f"![The share of copy speed in each case]({chart_name})"]
    lines += ["", "| " + " | ".join(heads) + " |", "|---|" + "--:|" * (len(heads) - 1)]
    for row in run["rows"]:
        times, floor = _times(row), _floor(run, row)
        cells = [
            label(row["case"]),
            f"{row['bytes'] / 1e6:.0f}",
            _micro(floor),
            *(_micro(times.get(name)) for name in names),
        ]
        cells += [f"{floor / times['opgen']:.2f}"] + [_micro(row["wall"].get(name)) for name in names if on_kernels]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines) + "\n"


def _micro(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


def _chart(run: Row, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = run["rows"]
    figure = Figure(figsize=(9, 0.26 * len(rows) + 1.4), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip([name for name in _names(run) if name != "bundle"], "ox+^v"):
        points = [
            (_floor(run, row) / _times(row)[name], place) for place, row in enumerate(rows) if name in _times(row)
        ]
        axes.scatter(*zip(*points), label=name, marker=marker, zorder=2)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_yticks(range(len(rows)), [label(row["case"]) for row in rows], fontsize=8)
    axes.set(xlim=(0, None), ylim=(len(rows) - 0.5, -0.5), xlabel="share of copy speed", title=run["device"])
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "opgen"}):
        figure.savefig(path, metadata={"Date": None})
