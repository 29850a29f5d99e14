"""The markers that a vocabulary has, and the formats that they fit."""

import re
from functools import cache

from llmlab.templates.markers import looks_like_marker, spelled_in, turn_markers
from llmlab.templates.named import FORMATS, named
from llmlab.templates.turns import PROBE
from llmlab.tokenizer.token import SPECIAL, Token, TokenType
from llmlab.tokenizer.tokenizer import Tokenizer

_OF_A_TURN = re.compile(
    r"im_start|header_|turn\b|role|user|assistant|INST\]|\|start\|", re.IGNORECASE
)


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
