"""A widget that generates. It does so on a thread, so that its Stop button is heard."""

import time

from markupsafe import Markup

from llmlab.context import Stream
from llmlab.records.run import Run
from llmlab.views.reply import growing_view
from llmlab.widgets.base import Explorer
from llmlab.widgets.controls import button

# If a long reply were redrawn at every token, the browser could lag so far that Stop seemed dead.
SHORT_REPLY, FRAME_SECONDS = 32, 0.15


class GeneratingExplorer(Explorer):
    def __init__(self, subject: object) -> None:
        super().__init__(subject)
        self.stream: Stream | None = None  # set while a reply is being made
        self.stop_button = button("Stop", self.stop, "Stop generating")
        self.stop_button.disabled = True

    def view(self) -> Markup:
        if (stream := self.stream) is None:
            return self.view_at_rest()
        if self.stop_button.disabled:
            return growing_view(stream.steps, "Stopping…")
        return growing_view(stream.steps, "Generating…" if stream.steps else "Reading the prompt…")

    def view_at_rest(self) -> Markup:
        raise NotImplementedError

    def finished(self, run: Run) -> None:
        """Called with each run that this widget made."""

    def generate(self, stream: Stream) -> None:
        def follow() -> None:
            try:
                next_frame = 0.0
                for _ in stream:
                    if len(stream.steps) <= SHORT_REPLY or time.monotonic() >= next_frame:
                        self.redraw()
                        next_frame = time.monotonic() + FRAME_SECONDS
                self.finished(stream.result())
            finally:
                self.stream, self.stop_button.disabled = None, True

        stream.progress = False  # from a thread, the bar would land in some other cell
        self.stream, self.stop_button.disabled = stream, False
        self.in_background(follow)

    def stop(self) -> None:
        """Cancel the reply that is being made, if there is one."""
        if stream := self.stream:
            stream.cancel()
            self.stop_button.disabled = True
            self.redraw()

    def update_saved(self) -> None:
        """Not at every token: a saved notebook keeps the last reply that was whole."""
        if not self.stream:
            super().update_saved()

    def close(self) -> None:
        if stream := getattr(self, "stream", None):  # ipywidgets also closes a half-made widget
            stream.cancel()
        super().close()
