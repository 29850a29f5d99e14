"""One column of a sweep against another."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import cycle
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from llmlab.checks import check_names
from llmlab.errors import InputError
from llmlab.experiments.sweep import Row
from llmlab.views.columns import measures, usual_axes
from llmlab.views.figures import STYLES, literal


def plot(
    rows: Sequence[Row], y: str = "tokens", *, x: str | None = None, by: str | None = None
) -> Figure:
    """The mean of the column `y` at each value of `x`, for each value of `by`, over a dot a row.

    With no `x`, the two are the first columns of a sweep that vary.
    """
    if hasattr(rows, "to_dict"):  # a DataFrame, which has turned None into NaN
        records = rows.to_dict("records")
        rows = [{k: None if _is_nan(v) else v for k, v in row.items()} for row in records]
    if not isinstance(rows, Sequence) or not rows or not isinstance(rows[0], dict):
        raise InputError("rows must be what llmlab.sweep() gives, or some of those rows.")
    if x is None:
        x, by = usual_axes(rows, by)
    check_names("column", [name for name in (y, x, by) if name], list(rows[0]))
    check_names("column of numbers", [y], measures(rows) or [y])
    rows = [row | {name: _label(row[name]) for name in (x, by) if name} for row in rows]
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
    figure.text(0.09, 0.95, "Large marks are means, and small ones are single rows", fontsize=9)
    axes.locator_params("both" if is_scale else "y", nbins=4)  # ticks are the slowest part to draw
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


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and np.isnan(value)


def _label(value: object) -> object:
    return value if isinstance(value, Hashable) else str(value)
