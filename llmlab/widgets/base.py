"""What every widget shares: a view, a place for errors, and a still copy for the saved notebook."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets
from IPython.display import display, update_display
from markupsafe import Markup

from llmlab.errors import InputError, LLMLabError, gathering_warnings
from llmlab.views.page import Pages, fill, standalone
from llmlab.views.saving import background
from llmlab.widgets.controls import Pane


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """The base of every widget. A subclass lays out its controls, `problem` and `pane`, and has a `view`.

    It keeps its result in `shown`. If controls decide that, `compute` works it out from them.
    """

    shown: Any

    def __init__(self, subject: object = None) -> None:
        super().__init__()
        self._name = f"llmlab-{self.model_id}"  # which ties it to its still copy
        self.add_class("llmlab-widget").add_class(self._name)
        self.subject = subject  # the record that is being explored
        self.owner: Explorer | None = None  # the widget that this one is a part of
        self.error: LLMLabError | None = None  # why `shown` is out of step with the controls
        self.pages = Pages()
        self.pane, self.problem = self.add_pane(), Pane()
        self._warnings: list[str] = []  # of `compute`
        self._messages: list[str] = []  # of the latest action, until the next
        self._drawing = threading.RLock()
        self._thread: threading.Thread | None = None
        self._saved: str | None = None  # the notebook's still copy, once a cell has shown this

    @property
    def value(self) -> Any:
        """The result on show. Raises while the controls hold a mistake."""
        if self.error:
            raise InputError(f"The widget has no value until its error is mended. {self.error}")
        return self.shown

    def wait(self) -> None:
        """Return when the work that a click started is done."""
        if self._thread:
            self._thread.join()

    # What a subclass defines.

    def view(self) -> Markup:
        raise NotImplementedError

    def views(self) -> dict[Pane, Markup]:
        return {self.pane: self.view()}

    def compute(self) -> None:
        """Work `shown` out from the controls."""

    def pick(self, kind: str, number: int) -> None:
        """Called when something in a view is clicked."""

    def typed(self) -> Markup:
        """The text in the controls that no view shows, so that a saved page keeps it."""
        return Markup()

    # Answering the user.

    def add_pane(self) -> Pane:
        pane = Pane()
        pane.on_pick(self.click)
        return pane

    def click(self, kind: str, number: int) -> None:
        with self.acting():
            if kind.startswith("page-"):
                self.pages.turn(kind.split("-")[1], number)
            else:
                self.pick(kind, number)

    def follow(self, *controls: ipywidgets.Widget) -> None:
        """Refresh whenever one of these controls changes."""
        for control in controls:
            control.observe(lambda _: self.refresh(), "value")

    def redraw_on(self, *controls: ipywidgets.Widget) -> None:
        """Redraw, without computing again, whenever one of these controls changes."""
        for control in controls:
            control.observe(lambda _: self.redraw(), "value")

    def refresh(self) -> None:
        """Compute and redraw. An error stays on show, through any click, until the controls are fixed."""
        self.error, self._messages = None, []
        with gathering_warnings() as self._warnings:
            try:
                self.compute()
            except Exception as error:  # from a control, Jupyter would only log it
                self.error = _as_ours(error)
        self.redraw()

    @contextmanager
    def acting(self) -> Iterator[None]:
        """Wrap what a click does, then redraw. Its error or warnings show until the next click."""
        with gathering_warnings() as messages:
            self._messages = messages
            try:
                yield
            except Exception as error:
                messages[:] = [str(_as_ours(error))]
        self.redraw()

    def in_background(self, work: Callable[[], None]) -> None:
        """Run `work` on a thread, so that the kernel can still answer the buttons."""
        self._thread = threading.Thread(target=self.acting()(work), daemon=True)
        self._thread.start()

    # Drawing.

    def redraw(self) -> None:
        # Without the lock, a slow draw on one thread could replace a newer one from another.
        with self._drawing, self.pages.open():
            for pane, view in self.views().items():
                is_old = self.error and pane is self.pane
                pane.html = str(fill("old", view=view) if is_old else view)
            messages = [*([self.error] if self.error else self._warnings), *self._messages]
            self.problem.html = "".join(fill("error", message=str(each)) for each in messages)
        self.update_saved()

    def on_show(self) -> Markup:
        """All that is drawn at the moment, without the controls."""
        drawn = [each.html for each in _within(self) if isinstance(each, Pane)]
        return Markup("".join(drawn)) + self.typed()

    def whole_page(self) -> Markup:
        """What `save_html` writes."""
        return self.on_show() + background(self.subject)

    def _ipython_display_(self) -> None:
        """Display a static copy and the live widget. The copy's CSS hides whichever is of no use.

        A widget's own output is only a reference into the kernel, which a saved notebook outlives.
        """
        self._saved = self._still_copy()
        display({"text/html": self._saved}, raw=True, display_id=self._name)
        display(self._repr_mimebundle_() | {"text/plain": ""}, raw=True)

    def update_saved(self) -> None:
        if self.owner:
            self.owner.update_saved()
        with self._drawing:
            if self._saved is not None and (copy := self._still_copy()) != self._saved:
                self._saved = copy
                update_display({"text/html": copy}, raw=True, display_id=self._name)

    def _still_copy(self) -> str:
        return standalone(fill("saved", view=self.on_show(), name=self._name))


class Still(Explorer):
    """A view that has no controls."""

    def __init__(self, shown: Any, view: Callable[[Any], Markup]) -> None:
        super().__init__(shown)
        self.shown, self._view, self.children = shown, view, [self.pane]
        self.redraw()

    def view(self) -> Markup:
        return self._view(self.shown)


def _as_ours(error: Exception) -> LLMLabError:
    if isinstance(error, LLMLabError):
        return error
    logging.getLogger("llmlab").error("A widget failed.", exc_info=error)
    return LLMLabError(f"This failed with {type(error).__name__}: {error}")


def dispose(*widgets: ipywidgets.Widget) -> None:
    """Close these widgets and their children. ipywidgets keeps each one alive until it is closed."""
    for widget in list(_within(*widgets)):
        parts = (getattr(widget, name, None) for name in ("layout", "style"))
        for each in [widget, *filter(None, parts)]:
            each.close()


def _within(*widgets: ipywidgets.Widget) -> Iterator[ipywidgets.Widget]:
    for widget in widgets:
        yield from _within(*getattr(widget, "children", ()))
        yield widget
