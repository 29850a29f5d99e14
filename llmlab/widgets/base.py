"""What every widget shares: a view, a place for errors, and a static form for saved notebooks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets
from markupsafe import Markup

from llmlab.errors import LLMLabError, gathering_warnings
from llmlab.views.page import fill, standalone
from llmlab.views.paging import opened_at
from llmlab.widgets.pane import Pane


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """A subclass lays out its controls with `self.problem` and `self.pane`, and defines `view`."""

    def __init__(self) -> None:
        super().__init__()
        self.add_class("llmlab-widget")
        self._drawing = threading.RLock()
        self._pages: dict[str, int] = {}  # those that the user has turned to, by their list's name
        self.pane = self.add_pane()
        self.problem = Pane()

    def view(self) -> Markup:
        raise NotImplementedError

    def views(self) -> dict[Pane, Markup]:
        return {self.pane: self.view()}

    def static_view(self) -> Markup:
        """For a saved notebook, which it should not swell."""
        return self.view()

    def on_show(self) -> Markup:
        """All that is drawn at the moment, without the controls."""
        return Markup("".join(each.html for each in _within(self) if isinstance(each, Pane)))

    def add_pane(self) -> Pane:
        pane = Pane()
        pane.on_pick(self._picked)
        return pane

    def pick(self, kind: str, number: int) -> None:
        """Called when something in the view is clicked."""

    def redraw(self) -> None:
        # Without the lock, a slow draw on one thread could replace a newer one from another.
        with self._drawing, opened_at(self._pages):
            for pane, view in self.views().items():
                pane.html = str(view)

    def report(self, *messages: object) -> None:
        self.problem.html = "".join(fill("error", message=str(message)) for message in messages)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Show errors and warnings in the widget. From a control, Jupyter would only log them."""
        with gathering_warnings() as caught:
            self.report()
            try:
                yield
            except LLMLabError as error:
                self.report(error)
            except Exception as error:
                self.report(f"This failed with {type(error).__name__}: {error}")
                raise
        if caught and not self.problem.html:
            self.report(*caught)

    def follow(self, update: Callable[[], None], *controls: ipywidgets.Widget) -> None:
        """Whenever one of the controls changes, call `update` and redraw."""

        def changed(change: object) -> None:
            with self.reporting():
                self._pages.clear()
                update()
                self.redraw()

        for control in controls:
            control.observe(changed, "value")

    def _picked(self, kind: str, number: int) -> None:
        with self.reporting():
            if kind.startswith("page-"):
                self._pages[kind.split("-")[1]] = number
                self.redraw()
            else:
                self._pages.clear()  # each list goes to the page that has whatever was picked
                self.pick(kind, number)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        static = {
            "text/html": standalone(self.static_view()),
            "text/plain": f"<{type(self).__name__}>",
        }
        return {**super()._repr_mimebundle_(**options), **static}


class Still(Explorer):
    """A view that has no controls."""

    def __init__(self, value: Any, view: Callable[[Any], Markup]) -> None:
        super().__init__()
        self.value, self._view, self.children = value, view, [self.pane]
        self.redraw()

    def view(self) -> Markup:
        return self._view(self.value)


def dispose(*widgets: ipywidgets.Widget) -> None:
    """ipywidgets keeps every widget, and all that it refers to, until it is closed."""
    for widget in list(_within(*widgets)):
        widget.close()


def _within(*widgets: ipywidgets.Widget) -> Iterator[ipywidgets.Widget]:
    for widget in widgets:
        yield from _within(*getattr(widget, "children", ()))
        yield widget


def button(label: str, action: Callable[[], object], tooltip: str = "") -> ipywidgets.Button:
    control = ipywidgets.Button(description=label, tooltip=tooltip, layout={"width": "auto"})
    control.on_click(lambda _: action())
    return control


def checkbox(label: str, value: bool) -> ipywidgets.Checkbox:
    layout = {"width": "auto", "margin": "2px 8px"}
    return ipywidgets.Checkbox(value, description=label, indent=False, layout=layout)


def labelled(kind: Any, label: str, width: int, **options: Any) -> Any:
    """A control of this kind, with a label that is never cut short."""
    layout = {"width": f"{width}px", "margin": "2px 12px 2px 4px"}
    return kind(description=label, style={"description_width": "auto"}, layout=layout, **options)


def row(*controls: ipywidgets.Widget) -> ipywidgets.HBox:
    return ipywidgets.HBox(controls, layout={"flex_flow": "row wrap", "max_width": "980px"})
