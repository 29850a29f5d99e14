"""The one piece of front-end code: a box of HTML that reports clicks."""

from collections.abc import Callable
from pathlib import Path

import anywidget
import traitlets

from llmlab.views.page import STYLE


class Pane(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("pane.js").read_text(encoding="utf-8")
    _css = STYLE
    html = traitlets.Unicode().tag(sync=True)

    def on_pick(self, handler: Callable[[str, int], None]) -> None:
        """Call `handler("step", 3)` when the element marked data-pick="step:3" is chosen."""

        def receive(widget: object, content: str, buffers: object) -> None:
            kind, _, number = content.partition(":")
            handler(kind, int(number))

        self.on_msg(receive)
