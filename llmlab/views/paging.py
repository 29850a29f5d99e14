"""Showing part of a long list, so that it cannot freeze the page.

A view only names each list. Which page of it is open is the widget's business, and reaches the
view's template through `opened_at`, so that no view has to pass it along.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_opened: ContextVar[Mapping[str, int] | None] = ContextVar("opened", default=None)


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


def page(name: str, length: int, size: int, around: int | None = None) -> Page:
    """The page that the user has turned to, or else the one that has the item `around`."""
    opened = _opened.get()
    number = (opened or {}).get(name, (around or 0) // size)
    return Page(name, length, size, min(number, max(length - 1, 0) // size), opened is not None)


@contextmanager
def opened_at(pages: Mapping[str, int]) -> Iterator[None]:
    before = _opened.set(pages)
    try:
        yield
    finally:
        _opened.reset(before)
