"""The markers that a vocabulary has, and the formats that they fit."""

import re
from functools import cache

from llmlab.templates.probe import PROBE, turn_markers
from llmlab.templates.template import FORMATS, named
from llmlab.tokenizer.token import SPECIAL
from llmlab.tokenizer.tokenizer import Tokenizer

_OF_A_TURN = re.compile(
    r"im_start|header_|turn\b|role|user|assistant|INST\]|\|start\|", re.IGNORECASE
)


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
    return frozenset(
        turn_markers(named(name).try_render(chat, True, bos_token="", eos_token="") or "")
    )
