"""The logit lens. Click a guess to see the runners-up."""

from markupsafe import Markup

from llmlab.interpret.activations import Guess, LogitLens
from llmlab.views.lens import lens_view
from llmlab.widgets.base import Explorer


class LensExplorer(Explorer):
    def __init__(self, lens: LogitLens) -> None:
        super().__init__(lens)
        self._lens, self._cell = lens, (lens.layers[-1], lens.positions[-1])
        self.children = [self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> tuple[Guess, ...]:
        """The guesses in the chosen cell."""
        return self._lens[self._cell]

    def view(self) -> Markup:
        return lens_view(self._lens, self._cell)

    def pick(self, kind: str, number: int) -> None:
        self._cell = divmod(number, len(self._lens.prompt.tokens))
