"""Recent runs and requests, kept for the widgets that follow them."""

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, TypeVar

from llmlab.records.run import Run

T = TypeVar("T")
MOST_CHARACTERS = 20_000  # that are kept of a request's body


class Log(Generic[T]):
    """The latest `keep` entries, oldest first. Older ones are dropped, so that memory stays bounded."""

    def __init__(self, keep: int | None = 32) -> None:
        self._entries: deque[tuple[int, T]] = deque(maxlen=keep)
        self._followers: list[weakref.WeakMethod[Callable[[], None]]] = []

    def __repr__(self) -> str:
        return repr(list(self))

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int | slice) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[T]:
        return iter(self.numbered().values())

    @property
    def total(self) -> int:
        """How many entries were ever added, including those that were dropped."""
        return self._entries[-1][0] if self._entries else 0

    def numbered(self) -> dict[int, T]:
        """The entries by their number, counting from 1 since the log began."""
        return dict(self._entries.copy())

    def keep(self, count: int) -> None:
        self._entries = deque(self._entries, count)

    def add(self, entry: T) -> None:
        self._entries.append((self.total + 1, entry))

    def announce(self) -> None:
        """Call each follower, to say that the log has changed."""
        for follower in self._followers:
            if method := follower():
                method()

    def follow(self, method: Callable[[], None]) -> None:
        """Have `announce` call this bound method, for as long as its object lives."""
        self._followers.append(weakref.WeakMethod(method))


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
    """A server's recent requests. Only the notebook that started it sees them: no route shows them."""

    def __init__(self, url: str, keep: int) -> None:
        self.url = url
        self.requests: Log[Exchange] = Log(keep)  # in the order in which they ended
        self.is_running = True
        self._lock = threading.RLock()

    @property
    def runs(self) -> list[Run]:
        """The runs of the recent requests, oldest first."""
        return [exchange.run for exchange in self.requests if exchange.run]

    @property
    def under_way(self) -> int:
        """How many replies have a slot, or wait for one."""
        return 0

    def record(self, exchange: Exchange | None = None) -> None:
        """Add `exchange`, if there is one, and tell the followers that something has changed."""
        with self._lock:
            if exchange:
                self.requests.add(exchange)
            try:
                self.requests.announce()
            except Exception:  # a follower, such as a widget, must not stop the server
                logging.getLogger("llmlab").exception("A follower of the requests failed.")
