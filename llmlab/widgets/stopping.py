"""A replay of a reply, step by step: what was sent, what was held back, and how near it was to stopping."""

import ipywidgets
from markupsafe import Markup

from llmlab.records.run import Stopping
from llmlab.records.step import Step
from llmlab.views.stopping import stopping_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import button, labelled, row


class StoppingExplorer(Explorer):
    def __init__(self, stopping: Stopping) -> None:
        super().__init__(stopping)
        self._stopping, last = stopping, max(len(stopping.run.steps), 1)
        self.token = labelled(ipywidgets.IntSlider, "Token", 380, value=last, min=1, max=last)
        self.redraw_on(self.token)
        play = ipywidgets.Play(value=last, min=1, max=last, interval=400, show_repeat=False)
        ipywidgets.link((self.token, "value"), (play, "value"))
        controls = row(
            button("Previous", lambda: self.pick("step", self.token.value - 2)),
            button("Next", lambda: self.pick("step", self.token.value)),
            self.token,
            play,
        )
        self.children = [controls, self.problem, self.pane]
        self.redraw()

    @property
    def shown(self) -> Step | None:
        """The step on show."""
        steps = self._stopping.run.steps
        return steps[self.token.value - 1] if steps else None

    def view(self) -> Markup:
        return stopping_view(self._stopping, self.token.value - 1)

    def pick(self, kind: str, number: int) -> None:
        self.token.value = number + 1  # the slider keeps it in range
