"""Draws the catalogue's picture: `make pictures`."""

from pathlib import Path

from matplotlib.figure import Figure

import lightning_lr

DOCS = Path(__file__).parent


def examples():
    """The last cell of each row in the catalogue's tables."""
    rows = [line.split("|") for line in (DOCS / "schedules.md").read_text().splitlines() if line.startswith("| **")]
    return {row[1].strip("* "): eval(row[-2].strip("` "), vars(lightning_lr).copy()) for row in rows}


if __name__ == "__main__":
    schedules = examples()
    figure = Figure(figsize=(10, 8), layout="constrained")
    grid = list(figure.subplots(5, 4, sharex=True, sharey=True).flat)
    for axes, (name, schedule) in zip(grid, schedules.items(), strict=False):
        axes.plot(schedule.values(1000), linewidth=1.2)
        axes.set_title(name, fontsize=10)
        axes.grid(alpha=0.25)
    for axes in grid[len(schedules) :]:
        axes.remove()
    figure.supxlabel("step")
    figure.supylabel("share of the peak")
    figure.savefig(DOCS / "images" / "catalogue.png", dpi=90)
