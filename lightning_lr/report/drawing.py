"""Charts: in the terminal with plotext, as pictures with matplotlib, and as CSV."""

import csv
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_lr.extras import require
from lightning_lr.report import text

MOST_LINES = 6
_MOST_MARKS = 12
_ASCII = str.maketrans("─│┌┐└┘┬┴├┤┼", "-|+++++++++")


@dataclass
class Line:
    name: str
    steps: Sequence[float]
    values: Sequence[float]
    dashed: bool = False


@dataclass
class Chart:
    title: str
    unit: str
    lines: list[Line]
    marks: list[tuple[float, str]] = field(default_factory=list)
    of_trials: bool = False  # A few scores against a logarithmic axis, in place of a curve over a run.
    band: tuple[float, float] | None = None  # The good range of peaks, which is shaded.


def spread(count: int) -> list[int]:
    """Which of that many groups to draw: a few, from the first to the last."""
    return sorted({round(index * (count - 1) / (MOST_LINES - 1)) for index in range(MOST_LINES)}) if count else []


def in_terminal(chart: Chart) -> str:
    """Without colours, so that it reads the same in a file. Users' names never reach the plotting library."""
    plotext = require("plotext", "plot")
    lines = [line for line in chart.lines if line.steps]
    if not lines:
        return ""
    blocks = text.can_print("▚─")
    figure = plotext.figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(text.width() - 1, 15)
    for line in lines:
        figure.draw(figure.signal(list(line.steps), list(line.values), marker="hd" if blocks else "*").lines())
    first = min(line.steps[0] for line in lines)
    last = max(line.steps[-1] for line in lines) + 1
    top = max(max(line.values) for line in lines) or 1.0
    steps = sorted({round(first + (last - first) * quarter / 4) for quarter in range(5)})
    figure.ruler("x").lim(first, last).ticks(steps, [f"{step:,}" for step in steps])
    heights = [top * quarter / 4 for quarter in range(5)]
    figure.ruler("y").lim(0, top).ticks(heights, [f"{height:.3g}" for height in heights])
    figure.label(chart.unit)
    drawn = "\n".join(row.rstrip() for row in figure.build().string(colorless=True).rstrip().splitlines())
    return drawn if blocks else drawn.translate(_ASCII)


def picture(charts: Sequence[Chart], kind: str) -> bytes:
    matplotlib = require("matplotlib", "plot")
    figures = require("matplotlib.figure", "plot")
    image = io.BytesIO()
    literal = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}
    with matplotlib.rc_context(literal), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = figures.Figure(figsize=(8, 3.2 * len(charts)), layout="constrained")
        for chart, axes in zip(charts, figure.subplots(len(charts), squeeze=False).flat, strict=True):
            _draw(chart, axes)
        figure.savefig(image, format=kind, dpi=110)
    return image.getvalue()


def _draw(chart: Chart, axes: Any) -> None:
    solid = "o-" if chart.of_trials else "-"
    drawn = [axes.plot(line.steps, line.values, "--" if line.dashed else solid)[0] for line in chart.lines]
    for step, label in chart.marks:
        axes.axvline(step, color="0.6", linewidth=0.7, linestyle=":")
        if len(chart.marks) <= _MOST_MARKS:
            where = axes.get_xaxis_transform()
            axes.text(step, 0.03, label, transform=where, rotation=90, ha="right", va="bottom", fontsize=8, color="0.3")
    names = [text.plain(line.name) for line in chart.lines]
    if chart.band is not None and 0 < chart.band[0] < chart.band[1]:
        drawn.append(axes.axvspan(*chart.band, color="tab:green", alpha=0.1))
        names.append("good range")
    title = text.plain(chart.title)
    axes.set_title(title if len(title) <= 90 else f"{title[:87]}...", fontsize=10)
    axes.set_xlabel(chart.unit)
    if chart.of_trials:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")  # The default writes formulas, which are switched off.
        axes.xaxis.set_minor_formatter("")
    else:
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.25)
    axes.legend(drawn, names, fontsize=8, loc="upper right")


def check_can_save(path: str | Path) -> str:
    """The kind of file. Call it before long work, too."""
    kind = Path(path).suffix.lower().lstrip(".")
    if kind not in ("png", "svg", "csv"):
        raise ValueError(f"Cannot write {path}: give a name that ends in .png, .svg or .csv.")
    if kind != "csv":
        require("matplotlib", "plot")
    return kind


def save(path: str | Path, charts: Callable[[], list[Chart]], rows: Callable[[], Iterable[Sequence[object]]]) -> None:
    kind = check_can_save(path)
    path = Path(path).expanduser()
    try:
        if kind != "csv":
            path.write_bytes(picture(charts(), kind))
            return
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([_cell(cell) for cell in row] for row in rows())
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}. Give a file in a folder that can be written.") from None


def _cell(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(cell, str):
        return cell
    return f"'{text.plain(cell)}" if cell.lstrip().startswith(("=", "+", "-", "@")) else text.plain(cell)
