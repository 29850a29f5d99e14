"""Telling the markers in a text, such as <|im_end|>, from the ordinary text around them."""

import re
from collections.abc import Iterator
from functools import cache

from llmlab.templates.named import FORMATS, named
from llmlab.templates.turns import PROBE
from llmlab.tokenizer.token import SPECIAL, Token, TokenType
from llmlab.tokenizer.tokenizer import Tokenizer

# The lookahead lets matches overlap, so that the marker in "[[INST]" or "<<s>" is found too.
_BRACKETED = re.compile(r"(?=(<[^<>\s]{1,60}>|[\[\]][^\[\]\s]{1,60}[\[\]]))")
# Nobody writes these as plain text by chance. <human> or [INST] may well be meant as text.
_UNMISTAKABLE = re.compile(r"<[^<>]*[|｜_][^<>]*>|</?s>|<[be]os>|\[e~\[")
_CAPITALS = re.compile(r"\[/?[A-Z_]{3,}\]")
_WITHIN_A_REPLY = re.compile("think|thought|reason|tool|function|channel", re.IGNORECASE)
_OF_A_TURN = re.compile(
    r"im_start|header_|turn\b|role|user|assistant|INST\]|\|start\|", re.IGNORECASE
)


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


def markers_in(text: str, tokenizer: Tokenizer) -> list[Token]:
    """The vocabulary's markers, in order. One that has the wrong type, and would be split, counts."""
    vocabulary = tokenizer.vocabulary
    specials = tokenizer.special_tokens_in(text)
    found = [t for t in specials if t.type == TokenType.CONTROL or looks_like_marker(t.text)]
    for start, spelling in spelled_in(text):
        id = vocabulary.ids.get(spelling)
        if id is not None and vocabulary.types[id] not in SPECIAL:
            end = start + len(spelling)
            found.append(Token(id, spelling.encode(), vocabulary.types[id], start, end))
    return sorted(found, key=lambda token: token.start or 0)


def turn_markers(text: str) -> list[str]:
    """The spellings in `text` that are meant to be tokens of their own, whatever the vocabulary."""
    spellings = dict.fromkeys(spelling for _, spelling in spelled_in(text))
    meant = (s for s in spellings if is_unmistakable(s) or is_in_capitals(s))
    return [spelling for spelling in meant if not belongs_within_a_reply(spelling)]


def own_turn_markers(tokenizer: Tokenizer) -> list[str]:
    """The tokens that show a vocabulary to have been made for chat."""
    vocabulary = tokenizer.vocabulary
    pairs = zip(vocabulary.texts, vocabulary.types, strict=True)
    specials = [text for text, type in pairs if type in SPECIAL]
    return [s for s in specials if _OF_A_TURN.search(s) and "return" not in s and turn_markers(s)]


def fitting_formats(tokenizer: Tokenizer) -> list[str]:
    """The named formats whose markers are all in the vocabulary, less any that a fuller one covers."""
    known = tokenizer.vocabulary.ids.keys()
    fits = {name: needs for name in FORMATS if (needs := _markers_of(name)) and needs <= known}
    return [name for name, needs in fits.items() if not any(needs < more for more in fits.values())]


@cache
def _markers_of(name: str) -> frozenset[str]:
    chat = [{"role": "system", "content": "."}, *PROBE]
    return frozenset(turn_markers(named(name).probe(chat, True, bos_token="", eos_token="") or ""))
