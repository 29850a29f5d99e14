"""A view as a file, to hand out."""

import re
from pathlib import Path

from llmlab.errors import InputError
from llmlab.experiments.sweep import Sweep, as_sweep
from llmlab.files import PathLike, as_path, first_bytes, replacing
from llmlab.views.background import background
from llmlab.views.page import document
from llmlab.views.static import static_view
from llmlab.views.sweep import sweep_page


def save_html(thing: object, path: PathLike, *, overwrite: bool = False) -> Path:
    """Write a record's static view, or what a widget shows, as one self-contained HTML file.

    Without `overwrite`, it replaces nothing but another such page. A page may hold a conversation,
    so a new one is for its owner alone.
    """
    if (path := as_path(path)).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Give a name that ends in .html, and not {path.name!r}.")
    if hasattr(thing, "whole_page"):
        view = thing.whole_page()
    elif isinstance(rows := as_sweep(thing), Sweep):
        view = sweep_page(rows)
    else:
        view = static_view(thing) + background(thing)
    with replacing(path, overwrite, _is_our_page, private=True) as file:
        file.write(document(path.stem, view).encode())
    return path


def _is_our_page(path: Path) -> bool:
    start = rb'<!doctype html>.*?</title>\s*<body[^>]*><div class="llmlab[ "]'
    return bool(re.match(start, first_bytes(path, 4096), re.DOTALL))
