"""A widget that generates. It does so on a thread, so that its Stop button is heard."""

import threading

from markupsafe import Markup

from llmlab.engine.run import Run
from llmlab.engine.stream import Stream
from llmlab.views.reply import growing_view
from llmlab.widgets.base import Explorer, button


class GeneratingExplorer(Explorer):
    def __init__(self) -> None:
        super().__init__()
        self.stream: Stream | None = None  # set while a reply is being made
        self.stop_button = button("Stop", self.stop, "Stop generating")
        self.stop_button.disabled = True
        self._thread: threading.Thread | None = None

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
        stream.progress = False  # from a thread, the bar would land in some other cell
        self._set_stream(stream)
        self._thread = threading.Thread(target=self._follow, args=[stream], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Cancel the reply that is being made, if there is one."""
        if stream := self.stream:
            stream.cancel()
            self.stop_button.disabled = True
            self.redraw()

    def close(self) -> None:
        if stream := getattr(self, "stream", None):  # ipywidgets also closes a half-made widget
            stream.cancel()
        super().close()

    def wait(self) -> None:
        """Return when the reply that is being made is whole."""
        if self._thread:
            self._thread.join()

    def _follow(self, stream: Stream) -> None:
        try:
            for _ in stream:
                self.redraw()
            self.finished(stream.result())
        except Exception as error:  # on this thread, no cell would show it
            self.report(error)
        finally:
            self._set_stream(None)

    def _set_stream(self, stream: Stream | None) -> None:
        self.stream = stream
        self.stop_button.disabled = stream is None
        self.redraw()
