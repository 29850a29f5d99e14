"""The most recent runs or requests, for a view that follows them."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Log(Generic[T]):
    """Oldest first. Old entries fall off the front, so that memory stays bounded."""

    def __init__(self, keep: int = 32) -> None:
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
        """Including those that have fallen off."""
        return self._entries[-1][0] if self._entries else 0

    def numbered(self) -> dict[int, T]:
        """The entries by their number, counting from 1 since the log began."""
        return dict(self._entries.copy())

    def keep(self, count: int) -> None:
        self._entries = deque(self._entries, count)

    def add(self, entry: T) -> None:
        self._entries.append((self.total + 1, entry))

    def announce(self) -> None:
        """Tell the followers that there is news."""
        for follower in self._followers:
            if method := follower():
                method()

    def follow(self, method: Callable[[], None]) -> None:
        """Call a bound method at each piece of news, for as long as its object lives."""
        self._followers.append(weakref.WeakMethod(method))
