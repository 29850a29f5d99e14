"""A view as a file, to hand out."""

from pathlib import Path

from llmlab.errors import InputError
from llmlab.files import PathLike, as_path, replacing
from llmlab.views.page import document
from llmlab.views.static import static_view


def save_html(thing: object, path: PathLike) -> Path:
    """Write a record's static view, or what a widget shows, as one self-contained HTML file."""
    if (path := as_path(path)).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Give a name that ends in .html, and not {path.name!r}.")
    view = thing.on_show() if hasattr(thing, "on_show") else static_view(thing)
    with replacing(path) as file:
        file.write(document(path.stem, view).encode())
    return path
