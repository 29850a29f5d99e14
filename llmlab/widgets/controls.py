"""ipywidgets' own controls, in the shapes that these widgets use."""

from collections.abc import Callable
from typing import Any

import ipywidgets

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
    """A control of this kind, with a label that is never cut short. It answers as it is typed in."""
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
    """Hide a control and keep it. One that is made again would lose its focus and its undo."""
    control.layout.display = None if is_shown else "none"
