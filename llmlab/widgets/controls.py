"""The controls that widgets are made of: ipywidgets' own, and a few whose browser side is in `js/`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets

from llmlab.views.page import STYLE

WIDEST = "980px"


def button(label: str, action: Callable[[], object], tooltip: str = "") -> ipywidgets.Button:
    layout = {"width": "auto", "flex": "none"}
    control = ipywidgets.Button(description=label, tooltip=tooltip, layout=layout)
    control.on_click(lambda _: action())
    return control


def checkbox(label: str, value: bool) -> ipywidgets.Checkbox:
    layout = {"width": "auto", "margin": "2px 8px"}
    return ipywidgets.Checkbox(value, description=label, indent=False, layout=layout)


def labelled(kind: Any, label: str, width: int | None, **options: Any) -> Any:
    """A control of this kind, with a label that is never cut short. It updates on every keystroke."""
    layout = {"width": f"{width}px" if width else "auto", "margin": "2px 12px 2px 4px"}
    options |= {"continuous_update": True} if hasattr(kind, "continuous_update") else {}
    style = {"description_width": "auto"} | options.pop("style", {})
    return kind(description=label, style=style, layout=layout, **options)


def text_box(text: str, rows: int, placeholder: str = "") -> ipywidgets.Textarea:
    layout = {"width": "auto", "flex": "1 1 auto", "min_width": "120px"}
    return ipywidgets.Textarea(text, rows=rows, placeholder=placeholder, layout=layout)


def row(*controls: ipywidgets.Widget) -> ipywidgets.HBox:
    return ipywidgets.HBox(controls, layout={"flex_flow": "row wrap", "max_width": WIDEST})


def column(*controls: ipywidgets.Widget) -> ipywidgets.VBox:
    layout = {"max_width": WIDEST, "flex": "1 1 auto", "min_width": "0"}
    return ipywidgets.VBox(controls, layout=layout)


def show(control: ipywidgets.Widget, is_shown: object) -> None:
    """Show or hide a control. One that was rebuilt instead would lose its focus and undo history."""
    control.layout.display = None if is_shown else "none"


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
    # Each text that Python loads has a number, and edits come back with that number. With a busy
    # kernel, an edit may arrive after Python has loaded another text.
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
