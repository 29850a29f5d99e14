"""Token probabilities: click a token for its alternatives, and one of those to go on from it."""

from functools import cached_property

from markupsafe import Markup

from llmlab.context import Context
from llmlab.records.run import Run
from llmlab.views.background import background
from llmlab.views.reply import least_likely_step, run_view
from llmlab.widgets.controls import button, row
from llmlab.widgets.generating import GeneratingExplorer


class ReplyExplorer(GeneratingExplorer):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._runs = [run]  # the first run, then each branch from the one before
        self._picked_step = least_likely_step(run)
        self._back_button = button("Back", self.back, "Return to the reply before this one")
        self.children = [row(self._back_button, self.stop_button), self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> Run:
        """The run on show."""
        return self._runs[-1]

    def view_at_rest(self) -> Markup:
        return run_view(self.shown, self._picked_step)

    def whole_page(self) -> Markup:
        return self.on_show() + background(self.shown)

    def redraw(self) -> None:
        self._back_button.disabled = len(self._runs) == 1 or self.stream is not None
        super().redraw()

    def pick(self, kind: str, number: int) -> None:
        if self.stream:
            return
        if kind == "token" and self._picked_step is not None:
            self.generate(self._context.branch(self.shown, self._picked_step, number))
        elif number < len(self.shown.steps):
            self._picked_step = number

    def finished(self, run: Run) -> None:
        self._runs.append(run)
        self._keep_pick_in_range()

    def back(self) -> None:
        """Undo the latest branch."""
        if len(self._runs) > 1 and not self.stream:
            self._runs.pop()
            self._keep_pick_in_range()
            self.redraw()

    def _keep_pick_in_range(self) -> None:
        if self._picked_step is None or self._picked_step >= len(self.shown.steps):
            self._picked_step = least_likely_step(self.shown)

    @cached_property
    def _context(self) -> Context:
        """One of its own, so that clicking around leaves the user's cache alone."""
        run = self.shown
        return Context(run.require_model(), run.request.n_ctx or 0, cache_type=run.cache_type)
