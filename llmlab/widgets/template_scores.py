"""Templates compared on one model. Click one to see what the model was given."""

from markupsafe import Markup

from llmlab.experiments.templates import TemplateScore, TemplateScores
from llmlab.views.prompt import prompt_view, scores_view
from llmlab.widgets.base import Explorer


class ScoresExplorer(Explorer):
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
