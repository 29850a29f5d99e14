"""What a server has been asked lately. It is for the notebook that started it, and no route shows it."""

import logging
import threading
from dataclasses import dataclass, field
from datetime import datetime

from llmlab.engine.log import Log
from llmlab.engine.run import Run

MOST_CHARACTERS = 20_000  # of a body


@dataclass(frozen=True)
class Exchange:
    """One request for a reply, and what came of it."""

    route: str
    status: int
    run: Run | None  # None if it was refused
    error: str | None = None
    warnings: tuple[str, ...] = ()
    body: str = field(default="", repr=False)  # as it was sent, cut to `MOST_CHARACTERS`
    time: datetime = field(default_factory=datetime.now, repr=False)


class Traffic:
    def __init__(self, url: str, keep: int) -> None:
        self.url = url
        self.requests: Log[Exchange] = Log(keep)  # in the order in which they ended
        self.is_running = True
        self._lock = threading.RLock()

    @property
    def runs(self) -> list[Run]:
        """Those of the recent requests, oldest first."""
        return [exchange.run for exchange in self.requests if exchange.run]

    @property
    def under_way(self) -> int:
        """How many replies have a slot, or wait for one."""
        return 0

    def record(self, exchange: Exchange | None = None) -> None:
        """With no exchange, the followers only hear that something has changed."""
        with self._lock:
            if exchange:
                self.requests.add(exchange)
            try:
                self.requests.announce()
            except Exception:  # a follower, such as a widget, must not stop the server
                logging.getLogger("llmlab").exception("A follower of the requests failed.")
