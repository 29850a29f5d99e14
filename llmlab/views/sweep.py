"""A sweep's rows, as a table under their plot."""

from markupsafe import Markup

from llmlab.experiments.sweep import Sweep
from llmlab.views.columns import measures, usual_measure, varying
from llmlab.views.page import fill


def sweep_view(rows: Sweep, chart: Markup | None = None, picked: int | None = None) -> Markup:
    if not rows:
        return fill("facts", title="Sweep", facts=[("Rows", "none")])
    return fill(
        "sweep",
        chart=chart or chart_of(rows, usual_measure(rows)),
        rows=rows,
        columns=[
            *varying(rows, rows.axes),
            "stop",
            *(n for n in measures(rows) if n != "prompt_tokens"),
        ],
        picked=picked,
    )


def chart_of(rows: Sweep, y: str, x: str | None = None, by: str | None = None) -> Markup:
    from llmlab.views.figures import as_image  # matplotlib is slow to import
    from llmlab.views.plot import plot

    return as_image(plot(rows, y, x=x, by=by), f"A plot of {y}")
