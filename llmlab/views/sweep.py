"""A sweep's rows, as a table under their plot."""

from collections.abc import Sequence

from markupsafe import Markup

from llmlab.experiments.sweep import Sweep
from llmlab.views.columns import labels, measures, usual_measure, varying
from llmlab.views.page import fill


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
    """For a saved page: every row with its whole reply, and all that the rows have in common."""
    if not rows:
        return sweep_view(rows)
    same = [name for name in labels(rows) if name not in ("conversation", *varying(rows, [name]))]
    facts = [(name, rows[0][name]) for name in same if rows[0][name] is not None]
    asked = dict.fromkeys((row.get("conversation"), row.get("question")) for row in rows)
    facts += [(f"conversation {name}", question) for name, question in asked if question]
    return fill("facts", title="Made from", facts=facts) + sweep_view(rows, chart, is_whole=True)


def chart_of(rows: Sweep, y: str, x: str | None = None, by: Sequence[str] | None = None) -> Markup:
    from llmlab.views.figures import as_image  # matplotlib is slow to import
    from llmlab.views.plot import plot

    return as_image(plot(rows, y, x=x, by=by), f"A plot of {y}")
