"""Making text safe to show, and showing the characters that normally cannot be seen."""

import regex
from markupsafe import Markup, escape

from llmlab.phrases import escaped

_MARKS = {" ": "·", "\n": "↵", "\t": "⇥"}
_UNSEEN = regex.compile(r"([\p{Cc}\p{Cf}\p{Cs}\p{Z}])")


def visible(text: str | bytes, newline: str = "", most: int | None = None) -> Markup:
    """HTML in which white space, controls and parts of characters show as dim marks.

    `most` cuts it short, between two characters.
    """
    if isinstance(text, bytes):
        text = text.decode("utf-8", "surrogateescape")
    text = text if most is None or len(text) <= most else text[: most - 1] + "…"
    parts = _UNSEEN.split(text)  # every second part is one unseen character
    parts[::2] = map(escape, parts[::2])
    parts[1::2] = [
        f"<i>{_MARKS.get(c) or escaped(c)}</i>" + (newline if c == "\n" else "")
        for c in parts[1::2]
    ]
    return Markup("".join(parts))


def visible_text(piece: bytes) -> str:
    """Like `visible`, for a terminal."""
    text = piece.decode("utf-8", "surrogateescape")
    return _UNSEEN.sub(lambda match: _MARKS.get(match[0]) or escaped(match[0]), text)
