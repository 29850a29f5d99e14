"""A token as a small box. A page has hundreds, so these are drawn in Python, and not by a template."""

from collections.abc import Sequence
from functools import lru_cache

from markupsafe import Markup, escape

from llmlab.images.tiling import ImageId
from llmlab.phrases import printable
from llmlab.tokenizer.token import Token
from llmlab.views.words import visible

_shown = lru_cache(4096)(visible)


def token_chip(
    token: Token,
    classes: str = "",
    pick: str | None = None,
    share: float | None = None,
    with_id: bool = False,
    note: str = "",
) -> Markup:
    """`pick` makes it clickable in a widget, and `share` draws a meter under it."""
    id = token.id
    names = f"tok{' special' * token.special}{f' {classes}' if classes else ''}"
    title = f"id {id if id >= 0 else 'unknown'}{printable(note) if note else ''}"
    attributes = f'class="{escape(names)}" title="{escape(title)}"'
    attributes += f' data-pick="{escape(pick)}"' if pick else ""
    if share is not None and share >= 0:
        attributes += f' style="--share:{round(100 * share)}%"'
    tile = f"<i> ×{id.tiling.positions}</i>" if isinstance(id, ImageId) and not id.cell else ""
    number = f"<small>{int(id)}</small>" if with_id else ""
    return Markup(f"<span {attributes}>{_shown(token.piece) or '∅'}{tile}{number}</span>")


def token_chips(
    tokens: Sequence[Token], places: range, classes: str, with_ids: bool, picked: int | None
) -> Markup:
    """A tile of a picture gets only one. With no `classes`, each is coloured by its origin."""
    chips = []
    for i in places:
        token = tokens[i]
        if not (isinstance(token.id, ImageId) and token.id.cell and i != places[0]):
            own = ("" if classes else hue(token.path)) + " picked" * (i == picked)
            pick = None if picked is None else f"token:{i}"
            chips += [token_chip(token, own, pick, None, with_ids), "<br>" * (b"\n" in token.piece)]
    return Markup("".join(chips))


def hue(path: str | None) -> str:
    return "" if not path else "input" if path.startswith("messages") else "input other"
