"""Rendering of a report as one HTML file that runs no script and loads no other resource."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vecpact.utils.filesystem import write_atomically

# The Okabe-Ito palette, whose colors remain distinct with color vision deficiency.
BLUE = "#0072b2"
VERMILION = "#d55e00"
COLORS = (BLUE, VERMILION, "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
REFERENCE_LINE_COLOR = "#555"
FIGURE_WIDTH_INCHES = 10


@dataclass(frozen=True)
class ReportSection:
    """One section of a report.

    Attributes:
        heading: The section's heading.
        text: The paragraph below the heading.
        table: The rows of an optional table. The first row is the header.
        figure: An optional plot, which is shown above the table.
    """

    heading: str
    text: str
    table: Sequence[Sequence[object]] = ()
    figure: Figure | None = None


def write_page(path: Path, title: str, verdict: str, sections: Sequence[ReportSection], *, passed: bool) -> None:
    """Write a report atomically. All text is HTML-escaped.

    Args:
        path: The file to write.
        title: The page's title.
        verdict: The result in one or two sentences, which is shown below the title.
        sections: The body of the page.
        passed: Whether to style the verdict as a success or as a failure.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vecpact.reports", ""), autoescape=True, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        title=title, verdict=verdict, passed=passed, sections=sections, to_data_url=_to_data_url
    )
    with write_atomically(path) as file:
        file.write(page.encode(errors="backslashreplace"))


def remove_outer_spines(axes: Axes) -> None:
    """Hide the top and right borders of a plot."""
    axes.spines[["top", "right"]].set_visible(False)


def _to_data_url(figure: Figure) -> str:
    image = BytesIO()
    figure.savefig(image, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
