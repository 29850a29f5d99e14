"""The most recent runs, for a view that follows them."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from llmlab.engine.run import Run


class RunLog:
    """Oldest first. Old runs fall off the front, so that memory stays bounded."""

    def __init__(self, keep: int = 32) -> None:
        self.total = 0  # including those that have fallen off
        self._runs: deque[Run] = deque(maxlen=keep)
        self._followers: list[weakref.WeakMethod[Callable[[], None]]] = []

    def __repr__(self) -> str:
        return repr(list(self._runs))

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, index: int | slice) -> Any:
        return list(self._runs)[index]

    def __iter__(self) -> Iterator[Run]:
        return iter(tuple(self._runs))

    def numbered(self) -> dict[int, Run]:
        """The runs by their number, counting from 1 since the log began."""
        runs = tuple(self._runs)
        return dict(enumerate(runs, start=self.total - len(runs) + 1))

    def add(self, run: Run) -> None:
        self._runs.append(run)
        self.total += 1

    def announce(self) -> None:
        """Tell the followers that there are new runs."""
        for follower in self._followers:
            if method := follower():
                method()

    def follow(self, method: Callable[[], None]) -> None:
        """Call a bound method after each run, for as long as its object lives."""
        self._followers.append(weakref.WeakMethod(method))
