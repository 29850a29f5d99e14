"""Filling the HTML templates in `html/`. Every value is escaped unless it is already `Markup`."""

import operator
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from llmlab import phrases
from llmlab.phrases import printable
from llmlab.views import paging, words
from llmlab.views.visible import visible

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
_ENVIRONMENT.globals["page"] = paging.page


def fill(template: str, /, **values: Any) -> Markup:
    return Markup(_ENVIRONMENT.get_template(f"{template}.html").render(values))


def standalone(body: Markup) -> str:
    """A view with its style, for a place that has no widget to supply one."""
    # Without the second class, Jupyter would typeset any text between two dollar signs.
    return f'<div class="llmlab mathjax_ignore"><style>{STYLE}</style>{body}</div>'


def document(title: str, body: Markup) -> str:
    """A whole page, which needs no other file and runs no script."""
    return str(fill("document", title=title, body=Markup(standalone(body))))
