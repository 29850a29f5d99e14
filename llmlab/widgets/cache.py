"""A context's requests and what each one reused, with a box to send another."""

import ipywidgets
from markupsafe import Markup

from llmlab.engine.context import Context
from llmlab.engine.request import settings_of
from llmlab.engine.run import Run
from llmlab.views.cache import cache_view
from llmlab.widgets.base import button, row
from llmlab.widgets.generating import GeneratingExplorer

REPLY_TOKENS = 32  # this widget is about the prompt, so replies are kept short


class CacheExplorer(GeneratingExplorer):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._number = context.runs.total
        self.prompt = ipywidgets.Textarea(
            self._text_of(self.value) if self.value else "",
            placeholder="Type a prompt",
            rows=6,
            layout={"width": "auto", "max_width": "976px"},
        )
        self._send_button = button("Send this prompt", self.submit, "Send it to this context")
        controls = row(self._send_button, self.stop_button)
        self.children = [self.prompt, controls, self.problem, self.pane]
        context.runs.follow(self._show_latest)
        self.redraw()

    @property
    def value(self) -> Run | None:
        """The request on show."""
        return self._context.runs.numbered().get(self._number)

    def view_at_rest(self) -> Markup:
        return cache_view(self._context.runs, self._number)

    def redraw(self) -> None:
        self._send_button.disabled = self.stream is not None
        super().redraw()

    def pick(self, kind: str, number: int) -> None:
        if kind == "request" and (run := self._context.runs.numbered().get(number)):
            self._number, self.prompt.value = number, self._text_of(run)
            self.redraw()

    def submit(self) -> None:
        """Complete the prompt in the box, with the sampling and stop strings of the run on show."""
        if self.stream:
            return
        run = self.value
        like = settings_of(run.request, self._context.model) if run else {}
        # The same text could be cut into other tokens than a chat's, or a prompt's given as ids.
        prompt = (
            run.prompt if run and self._text_of(run) == self.prompt.value else self.prompt.value
        )
        with self.reporting():
            self.generate(self._context.stream(prompt, **like | {"max_tokens": REPLY_TOKENS}))

    def _text_of(self, run: Run) -> str:
        """Without a shared prefix, if the context would put one there anyway."""
        added = run.prompt.shared_prefix if self._context.shared_prefix else ""
        return run.prompt.text.removeprefix(added)

    def _show_latest(self) -> None:
        self._number = self._context.runs.total
        self.redraw()
