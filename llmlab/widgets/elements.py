"""The controls that ipywidgets lacks. Their browser side is in `js/`."""

from collections.abc import Callable
from pathlib import Path

import anywidget
import traitlets

from llmlab.views.page import STYLE


def _source(*names: str) -> str:
    folder = Path(__file__).with_name("js")
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)


class Pane(anywidget.AnyWidget):
    """A box of HTML that reports clicks. Every widget has one, so it also brings the style."""

    _esm = _source("keyboard.js", "pane.js")
    _css = STYLE + _source("controls.css")
    html = traitlets.Unicode().tag(sync=True)

    def on_pick(self, handler: Callable[[str, int], None]) -> None:
        """Call `handler("step", 3)` when the element marked data-pick="step:3" is chosen."""

        def receive(widget: object, content: str, buffers: object) -> None:
            kind, _, number = content.partition(":")
            handler(kind, int(number))

        self.on_msg(receive)


class Editor(anywidget.AnyWidget):
    """CodeMirror: a text box with line numbers, colours, search and undo."""

    _esm = _source("codemirror/bundle.js", "editor.js")
    value = traitlets.Unicode()
    # Each text that Python puts in has a number, and what is typed comes back under that number.
    # With a busy kernel, keys may arrive after another text has taken the place of theirs.
    loaded = traitlets.Tuple(default_value=(0, "")).tag(sync=True)
    typed = traitlets.Tuple(default_value=(0, "")).tag(sync=True)
    language = traitlets.Enum(["jinja", "json"], "jinja").tag(sync=True)
    label = traitlets.Unicode().tag(sync=True)
    # A line to light up, or 0 for none, and why: "picked" or "error".
    mark = traitlets.Tuple(default_value=(0, "picked")).tag(sync=True)

    def __init__(self, value: str, **options: str) -> None:
        super().__init__(value=value, loaded=(1, value), typed=(1, value), **options)
        self.observe(self._load, "value")
        self.observe(self._take, "typed")

    def _load(self, change: traitlets.Bunch) -> None:
        if self.typed != (self.loaded[0], change.new):
            self.loaded = (self.loaded[0] + 1, change.new)

    def _take(self, change: traitlets.Bunch) -> None:
        if change.new[0] == self.loaded[0]:
            self.value = change.new[1]


class Stages(anywidget.AnyWidget):
    """A line for each sampler, which can be moved, switched and set."""

    _esm = _source("stages.js")
    lines = traitlets.List(traitlets.Dict()).tag(sync=True)  # each has name, place and sliders
    # `order` and `on` are lists of indices into `lines`, and `values` has each setting by name.
    state = traitlets.Dict().tag(sync=True)
    idle = traitlets.List(traitlets.Int()).tag(sync=True)  # the lines to grey out
