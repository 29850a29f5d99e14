"""Telling the markers in a text, such as <|im_end|>, from ordinary text by their spelling."""

import re
from collections.abc import Iterator

# The lookahead lets matches overlap, so that the marker in "[[INST]" or "<<s>" is found too.
_BRACKETED = re.compile(r"(?=(<[^<>\s]{1,60}>|[\[\]][^\[\]\s]{1,60}[\[\]]))")
# Nobody writes these as plain text by chance. <human> or [INST] may well be meant as text.
_UNMISTAKABLE = re.compile(r"<[^<>]*[|｜_][^<>]*>|</?s>|<[be]os>|\[e~\[")
_CAPITALS = re.compile(r"\[/?[A-Z_]{3,}\]")
_WITHIN_A_REPLY = re.compile("think|thought|reason|tool|function|channel", re.IGNORECASE)


def spelled_in(text: str) -> Iterator[tuple[int, str]]:
    """Whatever looks like a marker, with its place."""
    found = ((match.start(), match[1]) for match in _BRACKETED.finditer(text))
    return ((start, spelling) for start, spelling in found if re.search("[A-Za-z]", spelling))


def looks_like_marker(text: str) -> bool:
    return (0, text) in spelled_in(text)


def is_unmistakable(text: str) -> bool:
    return bool(_UNMISTAKABLE.fullmatch(text))


def is_in_capitals(text: str) -> bool:
    return bool(_CAPITALS.fullmatch(text))


def belongs_within_a_reply(text: str) -> bool:
    return bool(_WITHIN_A_REPLY.search(text))


def turn_markers(text: str) -> list[str]:
    """The spellings in `text` that are meant to be tokens of their own, whatever the vocabulary."""
    spellings = dict.fromkeys(spelling for _, spelling in spelled_in(text))
    meant = (s for s in spellings if is_unmistakable(s) or is_in_capitals(s))
    return [spelling for spelling in meant if not belongs_within_a_reply(spelling)]
