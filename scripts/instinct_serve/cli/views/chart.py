"""Speed for one user against throughput."""

from collections.abc import Sequence

from instinct_serve.cli.text import Page
from instinct_serve.formats.charts import Point, text_chart


def show_chart(page: Page, points: Sequence[Point]) -> None:
    if len(points) > 1:
        title, *lines = text_chart(points)
        page.line(f"\n{title}", "bold")
        for line in lines:
            page.line(line)
