"""Progress bars: one line of text, shown in the terminal, in the running cell, or in a widget.

tqdm only formats the line. Its notebook bar is a widget, which a saved notebook shows as an error,
and its terminal bar takes a global lock, which Ctrl-C can leave held.
"""

import math
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from tqdm import tqdm

T = TypeVar("T")
DELAY = 1  # seconds before a brief bar appears
INTERVAL = 0.1  # seconds between one redraw and the next

_watcher: ContextVar[Callable[[str], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def progress_to(watcher: Callable[[str], None]) -> Iterator[None]:
    """Hand this thread's progress lines to a function, in place of showing them."""
    before = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(before)


class Line:
    """A line of output that is updated in place."""

    def __init__(self) -> None:
        self._watcher, self._width = _watcher.get(), 0
        self._output: Any = None  # IPython's handle on it, in a notebook

    def show(self, text: str) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if self._watcher:
            self._watcher(text)
        elif hasattr(shell, "kernel"):
            from IPython.display import Pretty, display

            if self._output:
                self._output.update(Pretty(text))
            else:
                self._output = display(Pretty(text), display_id=True)
        else:
            print(f"\r{text:{self._width}}", end="" if text else "\r", file=sys.stderr, flush=True)
            self._width = len(text)

    def close(self) -> None:
        if self._width:
            print(file=sys.stderr)


class Progress:
    """A bar over `total` units of work. A `brief` one appears after a delay, and is erased at the end."""

    def __init__(
        self, label: str, total: int, unit: str, shown: bool, *, done: int = 0, brief: bool = False
    ) -> None:
        self.done, self._initial = done, done
        self._label, self._total, self._unit, self._brief = label, total, unit, brief
        self._started = time.monotonic()
        self._due = self._started + DELAY * brief if shown else math.inf
        self._line: Line | None = None

    def __enter__(self) -> Self:
        self.advance(0)
        return self

    def __exit__(self, *error: object) -> None:
        if self._line:
            self._line.show("" if self._brief else self._text())
            self._line.close()

    def advance(self, units: int) -> None:
        self.done += units
        if (now := time.monotonic()) >= self._due:
            self._due, self._line = now + INTERVAL, self._line or Line()
            self._line.show(self._text())

    def over(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items, and advance by one after each."""
        with self:
            for item in items:
                yield item
                self.advance(1)

    def _text(self) -> str:
        return tqdm.format_meter(
            self.done,
            self._total,
            time.monotonic() - self._started,
            ncols=min(shutil.get_terminal_size().columns - 1, 88),
            prefix=self._label,
            unit=self._unit if self._unit == "B" else f" {self._unit}",
            unit_scale=self._unit == "B",
            initial=self._initial,
        )
