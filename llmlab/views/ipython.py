"""Telling IPython about the views, so that records need no display methods of their own."""

from typing import Any

from llmlab.views.static import VIEWS, static_html


def register(shell: Any) -> None:
    for kind in VIEWS:
        shell.display_formatter.formatters["text/html"].for_type(kind, static_html)
