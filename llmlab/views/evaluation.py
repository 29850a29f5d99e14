"""An evaluation: each format's accuracy with its interval, two of them compared, and the items that flip."""

from typing import TYPE_CHECKING, Any, cast

from markupsafe import Markup

from llmlab.errors import LLMLabError, gathering_warnings
from llmlab.experiments.evaluation.result import Evaluation
from llmlab.phrases import printable
from llmlab.prompts.diff import line_up, what_it_says
from llmlab.views.page import fill, page
from llmlab.views.prompt import diff_view, prompt_view

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_ROWS, MOST_ITEMS = 40, 15


def usual_pair(result: Evaluation) -> tuple[int, int]:
    """The best row and the worst."""
    return result.ranking[0], result.ranking[-1]


def listed_items(result: Evaluation, pair: tuple[int, int]) -> list[int]:
    """The items on which the two rows differ. Of one row, those that it got wrong."""
    if pair[0] == pair[1]:
        return [item for item, mark in enumerate(result.correct[pair[0]]) if mark != 1]
    difference = result.compare(*pair)
    return sorted(difference.wins + difference.losses)


def evaluation_view(
    result: Evaluation, pair: tuple[int, int] | None = None, item: int | None = None
) -> Markup:
    pair = pair or usual_pair(result)
    items, rows = listed_items(result, pair), list(dict.fromkeys(pair))
    return fill(
        "evaluation",
        result=result,
        ranking=result.ranking,
        at=page("formats", len(result.rows), MOST_ROWS),
        rows=rows,
        verdicts=dict.fromkeys(
            [
                *result.verdicts * (len(result.rows) > 2),
                *([str(result.compare(*pair))] if rows[1:] else []),
            ]
        ),
        items=items,
        item_page=page("items", len(items), MOST_ITEMS),
        picked=item,
    )


def item_view(result: Evaluation, pair: tuple[int, int], item: int) -> Markup:
    """One item's prompts, token by token."""
    try:
        with gathering_warnings():
            first, second = (result.prompt(row, item) for row in pair)
    except LLMLabError as error:
        return fill("error", message=str(error))
    if pair[0] == pair[1]:
        return prompt_view(first, ids=False)
    names = result.names[pair[0]], result.names[pair[1]]
    return diff_view(line_up(first, second, what_it_says, names))


def evaluation_plot(result: Evaluation, ax: Any = None) -> "Figure":
    from matplotlib.ticker import PercentFormatter  # matplotlib is slow to import

    from llmlab.views.figures import STYLES, Picture

    rows, names = zip(
        *((result.rows[n], result.names[n]) for n in result.ranking[::-1]), strict=True
    )
    axes = (
        Picture(figsize=(7, 1 + 0.3 * len(rows)), layout="constrained").subplots()
        if ax is None
        else ax
    )
    accuracy, low, high = ([row[name] for row in rows] for name in ("accuracy", "low", "high"))
    axes.hlines(range(len(rows)), low, high, color=STYLES[0][0])
    axes.plot(accuracy, range(len(rows)), "o", color=STYLES[0][0])
    axes.set_yticks(range(len(rows)), [printable(name)[:60].replace("$", r"\$") for name in names])
    axes.set(xlabel="Accuracy, with its 95% interval", ylim=(-0.5, len(rows) - 0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return cast("Figure", axes.figure)
