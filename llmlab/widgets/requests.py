"""Widgets that follow requests as they come: a context's, with what each reused, and a server's."""

from collections.abc import Callable

import ipywidgets
from markupsafe import Markup

from llmlab.context import Context
from llmlab.doctor.diagnosis import diagnose
from llmlab.engine.request import settings_of
from llmlab.errors import InputError
from llmlab.images.tiling import PLACEHOLDER
from llmlab.records.log import Exchange, Traffic
from llmlab.records.run import Run
from llmlab.traffic.request import Request
from llmlab.traffic.session import Session
from llmlab.views.page import fill
from llmlab.views.prompt import prompt_view, source_view
from llmlab.views.requests import body_view, cache_view, exchange_view, traffic_view, use_view
from llmlab.views.traffic import (
    body_of_view,
    cache_of_view,
    findings_view,
    heading_view,
    prompt_of_view,
    round_trip_of_view,
    session_view,
)
from llmlab.widgets.base import Explorer, Still, dispose
from llmlab.widgets.controls import Pane, button, column, row, show, text_box
from llmlab.widgets.reply import GeneratingExplorer, ReplyExplorer, StoppingExplorer
from llmlab.widgets.report import ReportExplorer

REPLY_TOKENS = 32  # this widget is about the prompt, so replies are kept short
KEPT = "The box keeps your unsent prompt. Empty it, and a click will copy a request's prompt there."
TABS: dict[str, Callable[[Run], Explorer]] = {
    "Reply": ReplyExplorer,
    "Prompt": lambda run: Still(run.prompt, prompt_view),
    "Cache": lambda run: Still(run.cache, use_view),
    "Stopping": lambda run: StoppingExplorer(run.stopping),
    "Doctor": lambda run: ReportExplorer(diagnose(run)),
}
OF_A_REQUEST: dict[str, Callable[[Request], Markup]] = {
    "Findings": findings_view,
    "Prompt": prompt_of_view,
    "Round trip": round_trip_of_view,
    "Cache": cache_of_view,
    "Body": body_of_view,
}


class CacheExplorer(GeneratingExplorer):
    """A context's requests and what each reused from the KV cache, with a box to send another."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._context = context
        self._number = context.runs.total
        self.prompt = text_box(self._text_of(self.shown) if self.shown else "", 6, "Type a prompt")
        self._copied = self.prompt.value  # the last text in the box that a request also has
        self._is_kept = False  # whether the last click left the box alone
        self.prompt.observe(lambda _: Explorer.update_saved(self), "value")  # even in mid-reply
        self._send_button = button("Send this prompt", self.submit, "Send it to this context")
        controls = row(self._send_button, self.stop_button)
        self.children = [self.prompt, controls, self.problem, self.pane]
        context.runs.follow(self._show_latest)
        self.redraw()

    @property
    def shown(self) -> Run | None:
        """The request on show."""
        return self._context.runs.numbered().get(self._number)

    def view_at_rest(self) -> Markup:
        note = fill("status", line=KEPT) if self._is_kept else Markup()
        return note + cache_view(self._context.runs, self._number)

    def typed(self) -> Markup:
        return source_view("Not sent yet", self.prompt.value) if self._is_unsent() else Markup()

    def redraw(self) -> None:
        self._send_button.disabled = self.stream is not None
        super().redraw()

    def pick(self, kind: str, number: int) -> None:
        if kind == "request" and (run := self._context.runs.numbered().get(number)):
            self._number, self._is_kept = number, self._is_unsent()
            if not self._is_kept:
                self.prompt.value = self._copied = self._text_of(run)

    def submit(self) -> None:
        """Complete the prompt in the box, with the sampling and stop strings of the run on show."""
        if self.stream:
            return
        run = self.shown
        like = settings_of(run.request, self._context.model) if run else {}
        # An unedited prompt is sent as it was, since its text might tokenize differently.
        prompt = (
            run.prompt if run and self._text_of(run) == self.prompt.value else self.prompt.value
        )
        with self.acting():
            if run and run.prompt.images and isinstance(prompt, str) and PLACEHOLDER in prompt:
                raise InputError("Edited text cannot hold the picture. Send a chat from Python.")
            self.generate(self._context.stream(prompt, **like | {"max_tokens": REPLY_TOKENS}))
            self._copied, self._is_kept = self.prompt.value, False

    def _is_unsent(self) -> bool:
        return self.prompt.value not in ("", self._copied)

    def _text_of(self, run: Run) -> str:
        """A run's prompt text, without the shared prefix that the context would add again."""
        added = run.prompt.shared_prefix if self._context.shared_prefix else ""
        return run.prompt.text.removeprefix(added)

    def _show_latest(self) -> None:
        self._number = self._context.runs.total
        self.redraw()


class TrafficExplorer(Explorer):
    """A server's requests as they come. Click one to open it in the other views and the doctor."""

    def __init__(self, traffic: Traffic) -> None:
        super().__init__(traffic)
        self.shown: Exchange | None = None  # the request that is open
        self._traffic, self._number = traffic, 0
        self._tabs: dict[str, Explorer] = {}  # its widgets, each as the user left it
        self.tab = ipywidgets.ToggleButtons(options=[*TABS, "Body"], style={"button_width": "auto"})
        self._heading, self._body = Pane(), column()
        self.tab.observe(lambda _: self.acting()(self._open)(), "value")
        self.children = [self.pane, self._heading, self.tab, self.problem, self._body]
        show(self.tab, False)
        traffic.requests.follow(self.redraw)
        self.click("request", traffic.requests.total)

    def view(self) -> Markup:
        return traffic_view(self._traffic, self._number)

    def pick(self, kind: str, number: int) -> None:
        if number != self._number and (exchange := self._traffic.requests.numbered().get(number)):
            self.shown, self._number, before, self._tabs = exchange, number, self._tabs, {}
            self._heading.html = str(exchange_view(exchange, number, with_body=not exchange.run))
            show(self.tab, exchange.run)
            self._open()
            dispose(*before.values())

    def _open(self) -> None:
        self._body.children, name = [], self.tab.value  # should the tab fail, none is on show
        if not self.shown or not (run := self.shown.run):
            return
        if name not in self._tabs:
            self._tabs[name] = TABS[name](run) if name in TABS else Still(self.shown, body_view)
            self._tabs[name].owner = self
        self._body.children = [self._tabs[name]]


class SessionExplorer(Explorer):
    """The requests of a log, or of a proxy as they come. Click one to open it."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.shown: Request | None = None  # the request that is open
        self._session, self._detail = session, self.add_pane()
        self._heading, self._drawn = Pane(), Markup()
        self.tab = ipywidgets.ToggleButtons(
            options=list(OF_A_REQUEST), style={"button_width": "auto"}
        )
        self.tab.observe(lambda _: self.acting()(self._open)(), "value")
        self.children = [self.pane, self._heading, self.tab, self.problem, self._detail]
        show(self.tab, False)
        session.requests.follow(self.redraw)
        costliest = max(session.requests, key=lambda request: request.reread, default=None)
        self.click("request", costliest.number if costliest else 0)

    def view(self) -> Markup:
        return session_view(self._session, self.shown.number if self.shown else None)

    def views(self) -> dict[Pane, Markup]:
        heading = heading_view(self.shown) if self.shown else Markup()
        return {self.pane: self.view(), self._heading: heading, self._detail: self._drawn}

    def click(self, kind: str, number: int) -> None:
        super().click(kind, number)
        self.acting()(self._open)()

    def pick(self, kind: str, number: int) -> None:
        if kind == "request":
            self.shown = self._session.requests.numbered().get(number, self.shown)
            show(self.tab, self.shown)

    def _open(self) -> None:
        """Draw the open tab. A long prompt is slow to make, so a new request does not redraw it."""
        self._drawn = Markup()
        with self.pages.open():
            self._drawn = OF_A_REQUEST[self.tab.value](self.shown) if self.shown else Markup()
