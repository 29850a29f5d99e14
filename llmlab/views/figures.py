"""Plots and heat maps. No figure goes through pyplot, so none is kept alive or shown twice."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import NullFormatter, PercentFormatter

from llmlab.arrays import Floats
from llmlab.phrases import printable
from llmlab.quant.comparison import Cost, FormatCosts
from llmlab.quant.table import FORMATS

# A kind of format, the test for its name, its colour (as in the style sheet) and its marker.
_KINDS = (
    ("Your own", lambda name: name not in FORMATS, "#d55e00", "*"),
    ("Codebooks and uneven levels", lambda name: name.startswith("IQ"), "#009e73", "^"),
    ("K-quants", lambda name: name.endswith("_K"), "#0072b2", "o"),
    ("Four-bit floats", lambda name: name.endswith("FP4"), "#cc79a7", "D"),
    ("One scale a block", lambda name: True, "#e69f00", "s"),
)
STYLES = (
    ("#0072b2", "o"),
    ("#e69f00", "s"),
    ("#009e73", "^"),
    ("#cc79a7", "D"),
    ("#56b4e9", "v"),
    ("#d55e00", "P"),
)
_SHADES = LinearSegmentedColormap.from_list("shades", ["white", "#0072b2"])


class Picture(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def error_against_bits(costs: FormatCosts) -> Figure:
    figure = Figure(figsize=(8.5, 5.2), layout="constrained")
    axes = figure.subplots()
    left = {name: cost for name, cost in costs.items() if cost.error > 0}  # the axis is logarithmic
    labels = dict(left)
    for label, belongs, colour, marker in _KINDS:
        if points := [left.pop(name) for name in list(left) if belongs(name)]:
            bits, errors = [point.bits for point in points], [point.error for point in points]
            axes.scatter(bits, errors, label=label, color=colour, marker=marker, zorder=3)
    axes.set(xlabel="Bits a weight", ylabel="Error (root mean square)", yscale="log")
    # I-quants and K-quants lie along the lower edge of the points, so their names go on that side.
    lower = {name: cost for name, cost in labels.items() if name[:1] == "I" or name[-1:] == "K"}
    gap = float(np.ptp(np.log(axes.get_ylim()))) / 30
    _name_points(axes, lower, side=-1, gap=gap)
    _name_points(axes, {n: c for n, c in labels.items() if n not in lower}, side=1, gap=gap)
    axes.set_xlim(0, axes.get_xlim()[1] + 1)
    axes.set_ylim(top=axes.get_ylim()[1] * np.exp(2 * gap))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if labels:
        axes.legend(frameon=False, loc="lower left")
    return figure


def _name_points(axes: Axes, costs: Mapping[str, Cost], side: int, gap: float) -> None:
    """Put names to the left (-1) or the right (1), pushed down or up where points crowd together."""
    height = -side * np.inf
    line = {"arrowstyle": "-", "color": "0.6", "linewidth": 0.6, "relpos": (int(side < 0), 0.5)}
    for name, cost in sorted(costs.items(), key=lambda item: side * item[1].error):
        height = side * max(side * np.log(cost.error) + gap / 2, side * height + gap)
        axes.annotate(
            literal(name),
            (cost.bits, cost.error),
            (cost.bits + 0.5 * side, np.exp(height)),
            fontsize=8,
            ha="left" if side > 0 else "right",
            va="center",
            arrowprops=line,
        )


def literal(label: object) -> str:
    """A short label with its dollar signs escaped, which matplotlib would read as mathematics."""
    return printable(str(label))[:30].replace("$", r"\$")


def over_time(seconds: Sequence[float], series: Mapping[str, Sequence[float]]) -> Figure:
    figure = Figure(figsize=(8.5, 1.5 * len(series) + 0.5), layout="constrained")
    panels = figure.subplots(len(series), sharex=True, squeeze=False)[:, 0]
    for axes, (name, values) in zip(panels, series.items(), strict=True):
        axes.plot(seconds, values, color=STYLES[0][0])
        axes.set_title(name, loc="left", fontsize=10)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("Seconds")
    return figure


def as_image(figure: Figure, description: str) -> Markup:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=96)
    return Markup('<img class="plot" alt="{}" src="{}">').format(description, _data_url(png))


def heat_map(shares: Floats) -> str:
    """A PNG's data URL, with a pixel for each value from 0 to 1. A square root brings up small values."""
    png = io.BytesIO()
    imsave(png, np.sqrt(shares), vmin=0, vmax=1, cmap=_SHADES, format="png")
    return _data_url(png)


def _data_url(png: io.BytesIO) -> str:
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
