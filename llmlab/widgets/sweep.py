"""A sweep: choose what to plot, and click a row for its whole reply."""

import ipywidgets
from markupsafe import Markup

from llmlab.errors import InputError
from llmlab.experiments.sweep import Row, Sweep
from llmlab.views.columns import labels, measures, usual_measure, usual_x
from llmlab.views.sweep import chart_of, sweep_page, sweep_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import labelled, row

USUAL, NO_PROMPT = "every other setting", "nothing"


class SweepExplorer(Explorer):
    def __init__(self, rows: Sweep) -> None:
        if not rows:
            raise InputError("There are no rows to show.")
        super().__init__(rows)
        self._rows, self._index = rows, 0
        x, numbers = usual_x(rows), measures(rows) or ["tokens"]
        self.y = labelled(ipywidgets.Dropdown, "Plot", 180, options=numbers)
        self.y.value = usual_measure(rows)
        self.x = labelled(ipywidgets.Dropdown, "against", 200, options=labels(rows), value=x)
        groups = [USUAL, NO_PROMPT, *labels(rows), "stop"]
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
        by = (
            None
            if self.by.value == USUAL
            else []
            if self.by.value == NO_PROMPT
            else [self.by.value]
        )
        self._chart = chart_of(self._rows, self.y.value, self.x.value, by)
