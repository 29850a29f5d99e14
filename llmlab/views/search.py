"""Searching the lists in a file's metadata. A vocabulary is searched by what its tokens print."""

import re
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from llmlab.gguf import GGUFFile
from llmlab.tokenizer.byte_level import unspell
from llmlab.tokenizer.pretokenizers import CHARACTER_LEVEL
from llmlab.tokenizer.token import SPECIAL, TokenType
from llmlab.tokenizer.vocabulary import PREFIX

TOKENS, MERGES = PREFIX + "tokens", PREFIX + "merges"
STAND_INS = "ĠĊ▁"  # for a space or a newline

_texts: WeakKeyDictionary[GGUFFile, dict[str, list[str]]] = WeakKeyDictionary()


def matches(file: GGUFFile, key: str, search: str) -> list[int]:
    """Where a list has `search`, closest first. Failing that, a token's stored spelling counts."""
    found = _find(item_texts(file, key), search)
    # But not for a lone letter: in a byte-level vocabulary, é is the spelling of the byte 0xE9.
    if not found and key in (TOKENS, MERGES) and (len(search) > 1 or search in STAND_INS):
        return _find(list(map(str, file.metadata[key])), search)
    return found


def item_texts(file: GGUFFile, key: str) -> list[str]:
    """A list's items as text. Part of a character is kept as Python's stand-in for that byte."""
    texts, items = _texts.setdefault(file, {}), file.metadata[key]
    if key not in texts:
        is_spelled = key in (TOKENS, MERGES) and all(isinstance(item, str) for item in items)
        texts[key] = _printed(file, key) if is_spelled else list(map(as_text, items))
    return texts[key]


def as_text(value: Any) -> str:
    """A float32 has seven good digits, and the rest would be noise."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _find(texts: Sequence[str], search: str) -> list[int]:
    has = re.compile(re.escape(search), re.IGNORECASE).search
    found = [index for index, text in enumerate(texts) if has(text)] if search else []
    return sorted(found, key=lambda index: (len(texts[index]), search not in texts[index]))


def _printed(file: GGUFFile, key: str) -> list[str]:
    """From the metadata alone, so that it works on a file whose tokenizer does not."""
    metadata, spellings = file.metadata, file.metadata[key]
    model, pre = (str(metadata.get(PREFIX + name)) for name in ("model", "pre"))
    if model == "gpt2" and pre not in CHARACTER_LEVEL:
        texts = [unspell(each).decode("utf-8", "surrogateescape") for each in spellings]
    else:
        texts = [each.replace("▁", " ") for each in spellings]
    types = metadata.get(PREFIX + "token_type") if key == TOKENS else None
    for id, type in enumerate(types[: len(texts)] if isinstance(types, list) else ()):
        if type in tuple(SPECIAL):
            texts[id] = spellings[id]
        elif type == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", spellings[id]):
            texts[id] = bytes.fromhex(spellings[id][3:5]).decode("utf-8", "surrogateescape")
    return texts
