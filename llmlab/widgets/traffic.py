"""A server's requests as they come, and any one of them in the other views and the doctor."""

from collections.abc import Callable

import ipywidgets
from markupsafe import Markup

from llmlab.doctor.diagnosis import diagnose
from llmlab.engine.run import Run
from llmlab.engine.traffic import Exchange, Traffic
from llmlab.views.cache import use_view
from llmlab.views.prompt import prompt_view
from llmlab.views.traffic import exchange_view, traffic_view
from llmlab.widgets.base import Explorer, Still, dispose
from llmlab.widgets.reply import ReplyExplorer
from llmlab.widgets.report import ReportExplorer
from llmlab.widgets.stopping import StoppingExplorer

TABS: dict[str, Callable[[Run], Explorer]] = {
    "Reply": ReplyExplorer,
    "Prompt": lambda run: Still(run.prompt, prompt_view),
    "Cache": lambda run: Still(run.cache, use_view),
    "Stopping": lambda run: StoppingExplorer(run.stopping),
    "Doctor": lambda run: ReportExplorer(diagnose(run)),
}


class TrafficExplorer(Explorer):
    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self.value: Exchange | None = None  # the request that is open
        self.opened: Explorer | None = None  # its widget
        self._traffic, self._number = traffic, 0
        self.tab = ipywidgets.ToggleButtons(options=[*TABS, "Body"], style={"button_width": "auto"})
        self._remarks = self.add_pane()
        self.follow(self._open, self.tab)
        self.children = [self.pane, self.problem]
        traffic.requests.follow(self.redraw)
        self.redraw()
        self.pick("request", traffic.requests.total)

    def view(self) -> Markup:
        return traffic_view(self._traffic, self._number)

    def static_view(self) -> Markup:
        return self.view() + (self.opened.static_view() if self.opened else "")

    def pick(self, kind: str, number: int) -> None:
        if exchange := self._traffic.requests.numbered().get(number):
            self.value, self._number = exchange, number
            self._open()
            self.redraw()

    def _open(self) -> None:
        assert self.value is not None
        run, make, before = self.value.run, TABS.get(self.tab.value), self.opened
        self.opened = make(run) if run and make else None
        self._remarks.html = str(exchange_view(self.value, with_body=not self.opened))
        below = [self.tab if run else None, self._remarks, self.opened]
        self.children = [self.pane, self.problem, *filter(None, below)]
        if before:
            dispose(before)
