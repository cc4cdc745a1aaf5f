"""Draws docs/speed.svg from the tables of speedups in docs/performance.md."""

import re
from pathlib import Path

import numpy as np
from matplotlib import rcParams
from matplotlib.figure import Figure

from vecpact.reports.page import COLORS

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# A row's name, its speedup by default, and its speedup in w8a8 if that was measured.
SPEEDUP_ROW = re.compile(r"^\| ([^|]+) \|.* ([\d.]+)× \| (?:([\d.]+)×|-) \|$", re.MULTILINE)
BAR_HEIGHT = 0.4


def read_speedup_tables():
    """Return the rows of each section that has speedups, by the section's title."""
    tables = {}
    for section in (DOCS_DIRECTORY / "performance.md").read_text().split("\n## "):
        rows = SPEEDUP_ROW.findall(section)
        if rows:
            tables[section.partition("\n")[0]] = rows
    return tables


def draw_table(axes, title, rows):
    names, default_speedups, w8a8_speedups = zip(*rows, strict=True)
    positions = np.arange(len(rows))
    default_values = [float(value) for value in default_speedups]
    w8a8_values = [float(value or 0) for value in w8a8_speedups]
    axes.barh(positions - BAR_HEIGHT / 2, default_values, BAR_HEIGHT, color=COLORS[0], label="the default")
    axes.barh(positions + BAR_HEIGHT / 2, w8a8_values, BAR_HEIGHT, color=COLORS[1], label="w8a8")
    axes.axvline(1, color="#555", linewidth=1)
    axes.set_yticks(positions, names)
    axes.set(title=title, xlabel="times as fast as the fastest peer", ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)


def main():
    tables = read_speedup_tables()
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure = Figure((11, 7.5), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, len(tables), sharex=True), tables.items(), strict=True):
        draw_table(axes, title, rows)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(DOCS_DIRECTORY / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
