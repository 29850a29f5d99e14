"""Widgets for the results of experiments: two models compared, templates ranked, and a sweep."""

import ipywidgets
from markupsafe import Markup

from llmlab.errors import InputError
from llmlab.experiments.comparison import Comparison, Place
from llmlab.experiments.evaluation.result import Difference, Evaluation
from llmlab.experiments.sweep import Row, Sweep
from llmlab.experiments.templates import TemplateScore, TemplateScores
from llmlab.views.evaluation import evaluation_view, item_view, listed_items, usual_pair
from llmlab.views.prompt import prompt_view, scores_view
from llmlab.views.quantization import PAGE, comparison_view, worst_place
from llmlab.views.sweep import (
    chart_of,
    labels,
    measures,
    sweep_page,
    sweep_view,
    usual_measure,
    usual_x,
)
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import labelled, row

USUAL, NOTHING = "every other setting", "nothing"  # what a plot can be grouped by


class ComparisonExplorer(Explorer):
    """Two models on one text. Click a token to see what each expected there."""

    def __init__(self, both: Comparison) -> None:
        super().__init__(both)
        self._both, self._index = both, worst_place(both)
        pages = 1 + (len(both.places) - 1) // PAGE
        self.page = labelled(
            ipywidgets.IntSlider, "Page", 380, min=1, max=pages, value=1 + self._index // PAGE
        )
        self.follow(self.page)
        self.children = [*[self.page] * (pages > 1), self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> Place:
        """The chosen place."""
        return self._both.places[self._index]

    def view(self) -> Markup:
        return comparison_view(self._both, self._index)

    def pick(self, kind: str, number: int) -> None:
        self._index = number

    def compute(self) -> None:
        self._index = (self.page.value - 1) * PAGE


class ScoresExplorer(Explorer):
    """Templates compared on one model. Click one to see the prompt that it made."""

    def __init__(self, scores: TemplateScores) -> None:
        super().__init__(scores)
        self._scores, self._index = scores, 0
        self.children = [self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> TemplateScore:
        """The chosen row."""
        return self._scores[self._index]

    def view(self) -> Markup:
        example = self.shown.example
        return scores_view(self._scores, self._index) + (
            prompt_view(example, ids=False) if example else ""
        )

    def pick(self, kind: str, number: int) -> None:
        self._index = number


class SweepExplorer(Explorer):
    """A sweep. Choose what to plot, and click a row for its whole reply."""

    def __init__(self, rows: Sweep) -> None:
        if not rows:
            raise InputError("There are no rows to show.")
        super().__init__(rows)
        self._rows, self._index = rows, 0
        x, numbers = usual_x(rows), measures(rows) or ["tokens"]
        self.y = labelled(ipywidgets.Dropdown, "Plot", 180, options=numbers)
        self.y.value = usual_measure(rows)
        self.x = labelled(ipywidgets.Dropdown, "against", 200, options=labels(rows), value=x)
        groups = [USUAL, NOTHING, *labels(rows), "stop"]
        self.by = labelled(ipywidgets.Dropdown, "by", 200, options=groups)
        self.follow(self.y, self.x, self.by)
        self.children = [row(self.y, self.x, self.by), self.problem, self.pane]
        self.compute()
        self.redraw()

    @property
    def shown(self) -> Row:
        """The row on show."""
        return self._rows[self._index]

    def view(self) -> Markup:
        return sweep_view(self._rows, self._chart, self._index)

    def pick(self, kind: str, number: int) -> None:
        self._index = number

    def whole_page(self) -> Markup:
        return sweep_page(self._rows, self._chart)

    def compute(self) -> None:
        by = None if self.by.value == USUAL else [] if self.by.value == NOTHING else [self.by.value]
        self._chart = chart_of(self._rows, self.y.value, self.x.value, by)


class EvaluationExplorer(Explorer):
    """Formats by accuracy. Choose two, and click an item on which they differ for its two prompts."""

    def __init__(self, result: Evaluation) -> None:
        super().__init__(result)
        self._result = result
        self._item: int | None = None
        options = [(result.names[row], row) for row in result.ranking]
        self.first, self.second = (
            labelled(ipywidgets.Dropdown, label, 360, options=options, value=row)
            for label, row in zip(("Compare", "with"), usual_pair(result), strict=True)
        )
        self.follow(self.first, self.second)
        self.children = [
            *[row(self.first, self.second)] * (len(options) > 1),
            self.problem,
            self.pane,
        ]
        self.refresh()

    @property
    def shown(self) -> Difference | Row:
        """The chosen two, compared. If they are one, that row."""
        a, b = self._pair
        return self._result.rows[a] if a == b else self._result.compare(a, b)

    @property
    def _pair(self) -> tuple[int, int]:
        return self.first.value, self.second.value

    def compute(self) -> None:
        self._item = next(iter(listed_items(self._result, self._pair)), None)

    def view(self) -> Markup:
        opened = "" if self._item is None else item_view(self._result, self._pair, self._item)
        return evaluation_view(self._result, self._pair, self._item) + opened

    def pick(self, kind: str, number: int) -> None:
        if kind == "row":
            self.second.value = number
        else:
            self._item = number
