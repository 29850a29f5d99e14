"""Two models on one text. Click a token to see what each expected there."""

import ipywidgets
from markupsafe import Markup

from llmlab.experiments.comparison import Comparison, Place
from llmlab.views.comparison import PAGE, comparison_view, worst_place
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import labelled


class ComparisonExplorer(Explorer):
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
