"""Showing part of a long list, so that it cannot freeze the page.

A view only names each list. Which page of it is open is the widget's business, and reaches the
view's template through `Pages.open`, so that no view has to pass it along.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_opened: ContextVar["Pages | None"] = ContextVar("opened", default=None)


@dataclass(frozen=True)
class Page:
    name: str
    length: int  # of the whole list
    size: int
    number: int
    is_live: bool  # whether it can be turned

    @property
    def items(self) -> range:
        return range(self.length)[self.number * self.size :][: self.size]

    @property
    def last(self) -> int:
        return max(self.length - 1, 0) // self.size

    @property
    def parts(self) -> list[range]:
        """For tokens. If it cannot be turned, the two ends say more than any one page."""
        if self.is_live or not self.last:
            return [self.items]
        return [range(self.size // 2), range(self.length - self.size // 2, self.length)]


class Pages:
    """The open page of each of a widget's lists. It stays open until another item is picked."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._picked: dict[str, int | None] = {}

    def turn(self, name: str, number: int) -> None:
        self._numbers[name] = number

    def clear(self) -> None:
        self._numbers.clear()
        self._picked.clear()

    def number(self, name: str, size: int, picked: int | None) -> int:
        if picked is not None and picked != self._picked.get(name):
            self._numbers[name] = picked // size
        self._picked[name] = picked
        return self._numbers.get(name, 0)

    @contextmanager
    def open(self) -> Iterator[None]:
        before = _opened.set(self)
        try:
            yield
        finally:
            _opened.reset(before)


def page(name: str, length: int, size: int, picked: int | None = None) -> Page:
    """The page that the user has turned to, or else the one that has the item `picked`."""
    pages = _opened.get()
    number = (pages or Pages()).number(name, size, picked)
    return Page(name, length, size, min(number, max(length - 1, 0) // size), pages is not None)
