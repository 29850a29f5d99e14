"""A sweep: choose what to plot, and click a row for its whole reply."""

import ipywidgets
from markupsafe import Markup

from llmlab.errors import InputError
from llmlab.experiments.sweep import Row, Sweep
from llmlab.views.columns import measures, usual_axes, usual_measure
from llmlab.views.sweep import chart_of, sweep_view
from llmlab.widgets.base import Explorer, labelled, row


class SweepExplorer(Explorer):
    def __init__(self, rows: Sweep) -> None:
        if not rows:
            raise InputError("There are no rows to show.")
        super().__init__()
        self._rows, self._index = rows, 0
        (x, by), numbers = usual_axes(rows), measures(rows) or ["tokens"]
        self.y = labelled(ipywidgets.Dropdown, "Plot", 180, options=numbers)
        self.y.value = usual_measure(rows)
        self.x = labelled(ipywidgets.Dropdown, "against", 200, options=rows.axes, value=x)
        groups = [("nothing", ""), *((name, name) for name in (*rows.axes, "stop"))]
        self.by = labelled(ipywidgets.Dropdown, "by", 180, options=groups, value=by or "")
        self.follow(self._plot, self.y, self.x, self.by)
        self.children = [row(self.y, self.x, self.by), self.problem, self.pane]
        self._plot()
        self.redraw()

    @property
    def value(self) -> Row:
        """The row on show."""
        return self._rows[self._index]

    def view(self) -> Markup:
        return sweep_view(self._rows, self._chart, self._index)

    def pick(self, kind: str, number: int) -> None:
        self._index = number
        self.redraw()

    def _plot(self) -> None:
        self._chart = chart_of(self._rows, self.y.value, self.x.value, self.by.value or None)
