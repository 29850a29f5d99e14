"""A sweep's rows as a table and a plot.

What each column means is read off the rows, since they may have been filtered, joined or extended.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import cycle, takewhile
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from markupsafe import Markup

from llmlab.checks import check_names, one_or_many
from llmlab.errors import InputError
from llmlab.experiments.evaluation.result import Evaluation
from llmlab.experiments.sweep import RESULTS, Row, Sweep, as_rows
from llmlab.views.evaluation import evaluation_plot
from llmlab.views.page import fill

if TYPE_CHECKING:  # matplotlib is slow to import, so each function that draws imports it
    from matplotlib.figure import Figure

REPEATS = ("conversation", "question", "seed")  # the columns that a plot averages over
Series = dict[tuple[Any, ...], dict[float, list[float]]]  # by group, then by place along the bottom


def sweep_view(
    rows: Sweep, chart: Markup | None = None, picked: int | None = None, is_whole: bool = False
) -> Markup:
    if not rows:
        return fill("facts", title="Sweep", facts=[("Rows", "none")])
    numbers = [name for name in measures(rows) if name != "prompt_tokens"]
    return fill(
        "sweep",
        chart=chart or chart_of(rows, usual_measure(rows)),
        rows=rows,
        columns=[*varying(rows, labels(rows)), "stop", *numbers],
        picked=picked,
        is_whole=is_whole,
    )


def sweep_page(rows: Sweep, chart: Markup | None = None) -> Markup:
    """The view for a saved page: what all rows have in common, then every row with its whole reply."""
    if not rows:
        return sweep_view(rows)
    same = [name for name in labels(rows) if name not in ("conversation", *varying(rows, [name]))]
    facts = [(name, rows[0][name]) for name in same if rows[0][name] is not None]
    asked = dict.fromkeys((row.get("conversation"), row.get("question")) for row in rows)
    facts += [(f"conversation {name}", question) for name, question in asked if question]
    return fill("facts", title="Made from", facts=facts) + sweep_view(rows, chart, is_whole=True)


def chart_of(rows: Sweep, y: str, x: str | None = None, by: Sequence[str] | None = None) -> Markup:
    from llmlab.views.figures import as_image

    return as_image(plot(rows, y, x=x, by=by), f"A plot of {y}")


def axes(rows: Sequence[Row]) -> list[str]:
    """The columns that say which cell of the grid a row is. They come before its results."""
    if "text" not in rows[0]:
        return []
    return list(takewhile(lambda name: name != "text", rows[0]))


def measures(rows: Sequence[Row]) -> list[str]:
    """The results that are numbers."""
    names = [name for name in rows[0] if name not in axes(rows)]
    return [name for name in names if any(isinstance(row[name], Real | np.bool_) for row in rows)]


def labels(rows: Sequence[Row]) -> list[str]:
    """The columns that rows can be grouped by: the axes, and those that tell joined sweeps apart."""
    numbers, names = measures(rows), [name for name in rows[0] if name not in RESULTS]
    if not _is_fixed_by(rows, "question", ["conversation"]):
        return [name for name in names if name not in numbers]
    return [name for name in names if name not in (*numbers, "question")]


def varying(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    return [name for name in names if any(row[name] != rows[0][name] for row in rows)]


def conditions(rows: Sequence[Row], x: str | None = None) -> list[str]:
    """The columns that vary, beside `x` and the repeats. A mean over one would mix unlike things."""
    names = axes(rows) or labels(rows)
    names += [name for name in ("model", "settings") if name in rows[0] and name not in names]
    found = [name for name in varying(rows, names) if name not in (x, *REPEATS)]
    # A column of the user's own counts if it tells apart rows that are otherwise the same cell.
    others = [name for name in labels(rows) if name not in (x, *names, *REPEATS)]
    return found + [name for name in others if not _is_fixed_by(rows, name, names)]


def usual_x(rows: Sequence[Row], by: Sequence[str] = ()) -> str:
    """The default x axis: a setting that varies, or else the format, model, conversation or seed."""
    named = sorted(conditions(rows), key=lambda name: name in ("format", "model", "settings"))
    names = [*named, *varying(rows, labels(rows)), *labels(rows), *rows[0]]
    return next((name for name in names if name not in by), names[0])


def usual_measure(rows: Sequence[Row]) -> str:
    return "score" if "score" in measures(rows) else "tokens"


def _is_fixed_by(rows: Sequence[Row], name: str, others: Sequence[str]) -> bool:
    keys = [repr([row.get(other) for other in others]) for row in rows]
    return len(set(keys)) == len(set(zip(keys, (repr(row.get(name)) for row in rows), strict=True)))


def plot(
    rows: Sequence[Row] | Evaluation,
    y: str = "tokens",
    *,
    x: str | None = None,
    by: str | Sequence[str] | None = None,
    ax: Any = None,
) -> "Figure":
    """Plot the mean of the column `y` against `x`, for each group of `by`, with a dot for each row.

    By default, `x` is the first setting that varies, and `by` is everything else that varies, except
    conversations and seeds. The caption names whatever the means are taken over. `ax` is the axes to
    draw on. An evaluation is drawn as its accuracies, with their intervals.
    """
    if isinstance(rows, Evaluation):
        return evaluation_plot(rows, ax)
    if not (listed := as_rows(rows)):
        raise InputError("rows must be what llmlab.sweep() gives, or some of those rows.")
    return _sweep_plot(listed, y, x, by, ax)


def _sweep_plot(rows: Sequence[Row], y: str, x: str | None, by: Any, ax: Any) -> "Figure":
    from llmlab.views.figures import Picture, literal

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
    # An automatic layout would draw it all twice.
    axes = Picture(figsize=(8, 3.6)).add_axes((0.09, 0.2, 0.66, 0.72)) if ax is None else ax
    _draw(axes, series, is_scale)
    if not is_scale:
        axes.set_xticks(
            range(len(values)), list(map(literal, values)), rotation=30 * (len(values) > 6)
        )
        axes.set_xlim(-0.5, len(values) - 0.5)
    axes.set(xlabel=literal(x), ylabel=literal(y))
    axes.set_title(_caption(rows, [x, *groups]), fontsize=9, loc="left", y=1)
    axes.locator_params("both" if is_scale else "y", nbins=4)  # ticks are the slowest part to draw
    axes.spines[["top", "right"]].set_visible(False)
    if groups and series:
        title = "\n".join(map(literal, groups))
        beside: dict[str, Any] = (
            {"loc": "upper left", "bbox_to_anchor": (1, 1.04)} if ax is None else {}
        )
        axes.legend(title=title, fontsize=9, frameon=False, **beside)
    return cast("Figure", axes.figure)


def _draw(axes: Any, series: Series, is_scale: bool) -> None:
    """Draw each group's rows and means. Groups are offset sideways, unless the x axis is numeric."""
    from llmlab.views.figures import STYLES, literal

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
    from llmlab.views.figures import literal

    repeats = varying(rows, [name for name in labels(rows) if name in ("conversation", "seed")])
    over = [literal(name) for name in (*conditions(rows), *repeats) if name not in shown]
    means = f"means over {' and '.join(over)}" if over else "means"
    return f"Large marks are {means}. Small ones are single rows"


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _label(value: Any) -> Any:
    return value if isinstance(value, Hashable) else str(value)
