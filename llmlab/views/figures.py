"""Curves, drawn with matplotlib. No figure goes through pyplot, so none is kept or shown twice."""

import base64
import io

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from llmlab.quant.comparison import FormatCosts

# A kind of format, the test for its name, its colour (as in the style sheet) and its marker.
_KINDS = (
    ("Codebooks and uneven levels", lambda name: name.startswith("IQ"), "#009e73", "^"),
    ("K-quants", lambda name: name.endswith("_K"), "#0072b2", "o"),
    ("Four-bit floats", lambda name: name.endswith("FP4"), "#cc79a7", "D"),
    ("One scale a block", lambda name: True, "#e69f00", "s"),
)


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
    # Names go in a column beside their points, pushed apart where the points crowd together.
    ceiling, gap = np.inf, np.ptp(np.log(axes.get_ylim())) / 34
    for name, cost in sorted(labels.items(), key=lambda item: -item[1].error):
        ceiling = min(np.log(cost.error) + 2 * gap, ceiling - gap)
        place = (cost.bits + 0.9, np.exp(ceiling))
        line = {"arrowstyle": "-", "color": "0.7", "linewidth": 0.6, "relpos": (0, 0.5)}
        axes.annotate(
            name, (cost.bits, cost.error), place, fontsize=8, va="center", arrowprops=line
        )
    axes.set_xlim(right=axes.get_xlim()[1] + 1.2)
    axes.set_ylim(top=axes.get_ylim()[1] * np.exp(2 * gap))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if labels:
        axes.legend(frameon=False, loc="lower left")
    return figure


def as_image(figure: Figure, description: str) -> Markup:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=96)
    source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return Markup('<img alt="{}" src="{}">').format(description, source)
