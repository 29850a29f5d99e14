"""A sweep's rows, as a plot and a table."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from numbers import Real
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from llmlab.checks import check_names
from llmlab.errors import InputError
from llmlab.experiments.sweep import Row, Sweep
from llmlab.views.figures import STYLES, as_image, literal
from llmlab.views.page import fill


def plot(
    rows: Sequence[Row], y: str = "tokens", x: str | None = None, by: str | None = None
) -> Figure:
    """The mean of the column `y` at each value of `x`, for each value of `by`, over a dot a row.

    With no `x`, the two are the first columns of a sweep that vary.
    """
    rows = rows.to_dict("records") if hasattr(rows, "to_dict") else rows  # a DataFrame
    if not isinstance(rows, Sequence) or not rows or not isinstance(rows[0], dict):
        raise InputError("rows must be what llmlab.sweep() gives, or some of those rows.")
    if x is None:
        x, by = usual_axes(rows, by)
    check_names("column", [name for name in (y, x, by) if name], list(rows[0]))
    check_names("column of numbers", [y], measures(rows) or [y])
    values = list(dict.fromkeys(row[x] for row in rows))
    is_scale = x not in ("conversation", "seed") and all(map(_is_number, values))
    place = {value: float(value) if is_scale else index for index, value in enumerate(values)}
    series: dict[Any, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if isinstance(row[y], Real | np.bool_) and np.isfinite(float(row[y])):
            series[row[by] if by else None][place[row[x]]].append(float(row[y]))
    figure = Figure(figsize=(8, 3.6))
    axes = figure.add_axes((0.09, 0.2, 0.7, 0.72))  # an automatic layout would draw it all twice
    gap = 0.1 * (np.diff(sorted(place.values())).min() if len(place) > 1 else 1)
    for n, ((name, groups), (colour, marker)) in enumerate(zip(series.items(), cycle(STYLES))):
        # Each group is moved a little, so that none hides another.
        aside = gap * (n - (len(series) - 1) / 2) * min(1, 6 / len(series))
        points = np.array([(at + aside, each) for at, group in groups.items() for each in group])
        means = np.array([(at + aside, np.mean(group)) for at, group in sorted(groups.items())])
        axes.scatter(points[:, 0], points[:, 1], s=12, color=colour, marker=marker, alpha=0.35)
        line = "-" if is_scale else ""
        axes.plot(*means.T, color=colour, marker=marker, ms=8, ls=line, label=literal(f" {name}"))
    if not is_scale:
        axes.set_xticks(
            range(len(values)), list(map(literal, values)), rotation=30 * (len(values) > 6)
        )
        axes.set_xlim(-0.5, len(values) - 0.5)
    axes.set(xlabel=literal(x), ylabel=literal(y))
    axes.set_title("Large marks are means, and small ones are single rows", loc="left", fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    if by and series:
        figure.legend(
            title=literal(by),
            loc="upper left",
            bbox_to_anchor=(0.79, 0.95),
            fontsize=9,
            frameon=False,
        )
    return figure


def sweep_view(rows: Sweep, chart: Markup | None = None, picked: int | None = None) -> Markup:
    return fill(
        "sweep",
        chart=chart or chart_of(rows, "score" if "score" in measures(rows) else "tokens"),
        rows=rows,
        columns=[
            *varying(rows, rows.axes),
            "stop",
            *(n for n in measures(rows) if n != "prompt_tokens"),
        ],
        picked=picked,
    )


def chart_of(rows: Sweep, y: str, x: str | None = None, by: str | None = None) -> Markup:
    return as_image(plot(rows, y, x, by), f"A plot of {y}")


def measures(rows: Sequence[Row]) -> list[str]:
    """The results that are numbers."""
    names = [name for name in rows[0] if name not in getattr(rows, "axes", ())]
    return [name for name in names if any(isinstance(row[name], Real | np.bool_) for row in rows)]


def varying(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    return [name for name in names if any(row[name] != rows[0][name] for row in rows)]


def usual_axes(rows: Sequence[Row], by: str | None = None) -> tuple[str, str | None]:
    """Settings go along the bottom if they vary, and then formats, and then conversations."""
    columns = list(rows[0])
    settings = columns[2 : columns.index("seed")] if "seed" in columns else []
    usual = [
        name for name in (*settings, "format", "conversation") if name in columns and name != by
    ]
    x, *others = varying(rows, usual) or usual or columns
    return x, by or next(iter(varying(rows, others)), None)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
