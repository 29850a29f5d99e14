"""One column of a sweep against another."""

import io
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import cycle
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from llmlab.checks import check_names, one_or_many
from llmlab.errors import InputError
from llmlab.experiments.sweep import Row, as_rows
from llmlab.views.columns import conditions, labels, measures, usual_x, varying
from llmlab.views.figures import STYLES, literal

Series = dict[tuple[Any, ...], dict[float, list[float]]]  # by group, then by place along the bottom


class Picture(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def plot(
    rows: Sequence[Row],
    y: str = "tokens",
    *,
    x: str | None = None,
    by: str | Sequence[str] | None = None,
) -> Figure:
    """The mean of the column `y` at each value of `x`, for each group of `by`, over a dot a row.

    By default, `x` is the first setting that varies, and `by` is all else that does but for
    conversations and seeds. The caption names whatever the means are taken over.
    """
    if not (rows := as_rows(rows) or []):
        raise InputError("rows must be what llmlab.sweep() gives, or some of those rows.")
    x = x or usual_x(rows, () if by is None else one_or_many(by))
    check_names("column", [y, x], list(rows[0]))
    groups = conditions(rows, x) if by is None else one_or_many(by)
    check_names("column", groups, list(rows[0]))
    check_names("column of numbers", [y], measures(rows) or [y])
    values = list(dict.fromkeys(_label(row[x]) for row in rows))
    is_scale = x not in ("conversation", "seed") and all(map(_is_number, values))
    place = {value: float(value) if is_scale else index for index, value in enumerate(values)}
    series: Series = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if isinstance(row[y], Real | np.bool_) and np.isfinite(float(row[y])):
            group = tuple(_label(row[name]) for name in groups)
            series[group][place[_label(row[x])]].append(float(row[y]))
    figure = Picture(figsize=(8, 3.6))
    axes = figure.add_axes((0.09, 0.2, 0.66, 0.72))  # an automatic layout would draw it all twice
    _draw(axes, series, is_scale)
    if not is_scale:
        axes.set_xticks(
            range(len(values)), list(map(literal, values)), rotation=30 * (len(values) > 6)
        )
        axes.set_xlim(-0.5, len(values) - 0.5)
    axes.set(xlabel=literal(x), ylabel=literal(y))
    figure.text(0.09, 0.95, _caption(rows, [x, *groups]), fontsize=9)
    axes.locator_params("both" if is_scale else "y", nbins=4)  # ticks are the slowest part to draw
    axes.spines[["top", "right"]].set_visible(False)
    if groups and series:
        title = "\n".join(map(literal, groups))
        figure.legend(
            title=title, fontsize=9, frameon=False, loc="upper left", bbox_to_anchor=(0.75, 0.95)
        )
    return figure


def _draw(axes: Any, series: Series, is_scale: bool) -> None:
    """Under a name, the groups stand side by side. On a scale, a mark to one side would mislead."""
    gap = 0 if is_scale else min(0.1, 0.6 / max(len(series), 1))
    for n, ((group, results), (colour, marker)) in enumerate(zip(series.items(), cycle(STYLES))):
        aside = gap * (n - (len(series) - 1) / 2)
        points = np.array([(at + aside, each) for at, found in results.items() for each in found])
        means = np.array([(at + aside, np.mean(found)) for at, found in sorted(results.items())])
        axes.scatter(points[:, 0], points[:, 1], s=12, color=colour, marker=marker, alpha=0.35)
        lap = n // len(STYLES)  # when the colours come round again, the marks are hollow
        style = {"marker": marker, "ms": 8, "fillstyle": ("full", "none", "left", "top")[lap % 4]}
        label = " " + ", ".join(map(literal, group))
        axes.plot(*means.T, color=colour, ls="-" if is_scale else "", label=label, **style)


def _caption(rows: Sequence[Row], shown: Sequence[str]) -> str:
    repeats = varying(rows, [name for name in labels(rows) if name in ("conversation", "seed")])
    over = [literal(name) for name in (*conditions(rows), *repeats) if name not in shown]
    means = f"means over {' and '.join(over)}" if over else "means"
    return f"Large marks are {means}. Small ones are single rows"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _label(value: Any) -> Any:
    return value if isinstance(value, Hashable) else str(value)
