"""A server's requests as they come, and any one of them in the other views and the doctor."""

from collections.abc import Callable

import ipywidgets
from markupsafe import Markup

from llmlab.doctor.diagnosis import diagnose
from llmlab.records.log import Exchange, Traffic
from llmlab.records.run import Run
from llmlab.views.cache import use_view
from llmlab.views.prompt import prompt_view
from llmlab.views.traffic import body_view, exchange_view, traffic_view
from llmlab.widgets.base import Explorer, Still, dispose
from llmlab.widgets.controls import column, show
from llmlab.widgets.elements import Pane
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
