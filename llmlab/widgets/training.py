"""A data set. Filter its rows by finding, open one, and ask for the model's loss on each token."""

from collections.abc import Sequence

import ipywidgets
from markupsafe import Markup

from llmlab.arrays import Floats
from llmlab.doctor.training.dataset import DataSet, TrainingRow
from llmlab.views.training import dataset_view, lengths_view, row_view, rows_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import Pane, checkbox, labelled, row


class DataSetExplorer(Explorer):
    def __init__(self, data: DataSet) -> None:
        super().__init__(data)
        self.shown: TrainingRow | None = None
        self._data, self._losses = data, list[Floats]()
        self._choices: list[Sequence[int]] = [range(len(data))]
        labels = ["all rows"]
        for finding in (finding for finding in data.findings if finding.rows):
            what = (
                finding.message.removeprefix(data.place(finding.rows[0]))
                .split(",")[0]
                .split(". ")[0]
            )
            labels.append(f"{finding.code}: {what.strip(' .')} ({len(finding.rows):,})")
            self._choices.append(finding.rows)
        options = list(zip(labels, range(len(labels)), strict=True))
        self.filter = labelled(
            ipywidgets.Dropdown, "Show", 520, options=options, value=int(len(options) > 1)
        )
        self.with_losses = checkbox("The model's loss on each token", False)
        self.follow(self.filter)
        self.with_losses.observe(lambda _: self.acting()(self._measure)(), "value")
        self._lengths, self._detail = Pane(html=str(lengths_view(data))), self.add_pane()
        controls = row(self.filter, self.with_losses)
        self.children = [self._lengths, controls, self.pane, self.problem, self._detail]
        self.refresh()

    def view(self) -> Markup:
        return rows_view(
            self._data, self._choices[self.filter.value], self.shown.index if self.shown else None
        )

    def views(self) -> dict[Pane, Markup]:
        detail = row_view(self.shown, self._losses) if self.shown else Markup()
        return {self.pane: self.view(), self._detail: detail}

    def compute(self) -> None:
        self.pages.clear()
        if rows := self._choices[self.filter.value]:
            self.pick("row", rows[0])

    def pick(self, kind: str, number: int) -> None:
        self.shown = self._data[number]
        self._measure()

    def whole_page(self) -> Markup:
        return dataset_view(self._data) + Markup(self._detail.html)

    def _measure(self) -> None:
        self._losses = []
        if self.shown and self.with_losses.value:
            self._losses = [each.losses() for each in (self.shown, self.shown.rejected) if each]
