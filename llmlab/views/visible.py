"""Making text safe to show, and showing the characters that normally cannot be seen."""

import regex
from markupsafe import Markup, escape

_MARKS = {" ": "·", "\n": "↵", "\t": "⇥"}
# Controls can move a terminal's cursor, and direction overrides can reorder what is around them.
_UNSAFE = regex.compile(r"[[\p{Cc}\p{Cs}\u202a-\u202e\u2066-\u2069]--[\n\t]]", regex.V1)
_UNSEEN = regex.compile(r"([\p{Cc}\p{Cf}\p{Cs}\p{Z}])")


def printable(text: str) -> str:
    """`text` with its control characters written as escapes. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: _escape(match[0]), text)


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
        f"<i>{_MARKS.get(c) or _escape(c)}</i>" + (newline if c == "\n" else "")
        for c in parts[1::2]
    ]
    return Markup("".join(parts))


def visible_text(piece: bytes) -> str:
    """Like `visible`, for a terminal."""
    text = piece.decode("utf-8", "surrogateescape")
    return _UNSEEN.sub(lambda match: _MARKS.get(match[0]) or _escape(match[0]), text)


def _escape(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # Python's stand-in for a byte that is not UTF-8
        return f"\\x{ord(character) - 0xDC00:02x}"
    if "\x80" <= character <= "\xff":  # a whole character, which Python would write like a byte
        return f"\\u{ord(character):04x}"
    return character.encode("unicode_escape").decode()
