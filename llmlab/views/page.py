"""Filling the HTML templates in `html/`, and showing long lists a page at a time.

Every value is escaped unless it is already `Markup`.
"""

import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from llmlab import phrases
from llmlab.errors import InputError
from llmlab.files import check_output, first_bytes, replacing
from llmlab.phrases import printable
from llmlab.views import words
from llmlab.views.chips import hue, token_chip, token_chips
from llmlab.views.words import visible

_opened: ContextVar["Pages | None"] = ContextVar("opened", default=None)
_FOLDER = Path(__file__).with_name("html")
STYLE = (_FOLDER / "style.css").read_text(encoding="utf-8")
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_ENVIRONMENT.filters |= {
    "visible": visible,
    "percent": phrases.percent,
    "counted": phrases.count,
    "size": words.size,
    "duration": words.duration,
    "chance": phrases.chance,
    "removal": words.removal,
    "divided": operator.floordiv,
    "thousands": "{:,}".format,
}


def fill(template: str, /, **values: Any) -> Markup:
    return Markup(_ENVIRONMENT.get_template(f"{template}.html").render(values))


def standalone(body: Markup) -> str:
    """A view with its style, for a place that has no widget to supply one."""
    # Without the second class, Jupyter would typeset any text between two dollar signs.
    return f'<div class="llmlab mathjax_ignore"><style>{STYLE}</style>{body}</div>'


def document(title: str, body: Markup) -> str:
    """A whole page, which needs no other file and runs no script."""
    return str(fill("document", title=title, body=Markup(standalone(body))))


def check_page(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Give a name that ends in .html, and not {path.name!r}.")
    check_output(path, overwrite, _is_our_page)


def write_page(path: Path, body: Markup, overwrite: bool) -> None:
    with replacing(path, overwrite, _is_our_page, private=True) as file:
        file.write(document(path.stem, body).encode())


def _is_our_page(path: Path) -> bool:
    start = rb'<!doctype html>.*?</title>\s*<body[^>]*><div class="llmlab[ "]'
    return bool(re.match(start, first_bytes(path, 4096), re.DOTALL))


@dataclass(frozen=True)
class Page:
    """One page of a list that is too long to draw whole."""

    name: str
    length: int  # of the whole list
    size: int
    number: int
    is_live: bool  # whether a widget is there to turn it

    @property
    def items(self) -> range:
        return range(self.length)[self.number * self.size :][: self.size]

    @property
    def last(self) -> int:
        return max(self.length - 1, 0) // self.size

    @property
    def parts(self) -> list[range]:
        """The ranges to show: this page or, if pages cannot be turned, the two ends of the list."""
        if self.is_live or not self.last:
            return [self.items]
        return [range(self.size // 2), range(self.length - self.size // 2, self.length)]


class Pages:
    """Which page of each of a widget's lists is open. Picking an item turns to that item's page.

    A view only names its lists. It finds this object through `open`, so no view has to pass it on.
    """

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


_ENVIRONMENT.globals |= {
    "page": page,
    "origin_hue": hue,
    "token_chip": token_chip,
    "token_chips": token_chips,
}
