"""Byte-level BPE, as in GPT-2: text is merged as UTF-8 bytes, so any text can be spelled."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from llmlab.checks import required_list
from llmlab.errors import LLMLabWarning, UnsupportedError
from llmlab.tokenizer.merging import merge
from llmlab.tokenizer.pretokenizers import PRETOKENIZERS, Pretokenizer
from llmlab.tokenizer.vocabulary import PREFIX, Vocabulary

# The vocabulary writes each byte as one visible character. Most stand for themselves, and the
# rest move up past 255, which is why a space is written Ġ and a newline Ċ.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = [byte for byte in range(256) if byte not in _VISIBLE]
_CHARACTER_OF = {byte: chr(256 + n) for n, byte in enumerate(_MOVED)}
_BYTE_OF = {chr(byte).translate(_CHARACTER_OF): bytes([byte]) for byte in range(256)}


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


def unspell(spelling: str) -> bytes:
    return b"".join(_BYTE_OF.get(c) or c.encode("utf-8", "surrogateescape") for c in spelling)


class ByteLevelBPE:
    def __init__(self, vocabulary: Vocabulary, metadata: Mapping[str, Any]) -> None:
        self._vocabulary = vocabulary
        self._metadata = metadata

    def piece(self, spelling: str) -> bytes:
        return unspell(spelling)

    def words(self, text: str) -> list[str]:
        return self._pretokenizer.split(text)

    def encode_word(self, word: str) -> list[tuple[int | None, int]]:
        """Each token's id and its length in bytes. None is a byte that has no token."""
        spelling, ids, ranks = spell(word.encode()), self._vocabulary.ids, self._ranks
        if self._pretokenizer.ignore_merges and spelling in ids:
            return [(ids[spelling], len(spelling))]
        symbols, _ = merge(spelling, lambda left, right: ranks.get(f"{left} {right}"))
        parts = [part for symbol in symbols for part in ([symbol] if symbol in ids else symbol)]
        return [(ids.get(part), len(part)) for part in parts]

    @cached_property
    def _ranks(self) -> dict[str, int]:
        """Merges were learnt most common first. A line that comes twice keeps its first rank."""
        lines = required_list(self._metadata, PREFIX + "merges", str)
        return dict(zip(reversed(lines), reversed(range(len(lines))), strict=True))

    @cached_property
    def _pretokenizer(self) -> Pretokenizer:
        name = self._vocabulary.pre
        fix = (
            f"Name the right one with --override-kv {PREFIX}pre=str:NAME, "
            f"or overrides={{'{PREFIX}pre': 'NAME'}}."
        )
        if not name:
            message = "The file names no pre-tokenizer, so 'default' is used and ids may be wrong."
            warnings.warn(f"{message} {fix}", LLMLabWarning, stacklevel=2)
        elif name not in PRETOKENIZERS:
            raise UnsupportedError(f"llmlab does not know the pre-tokenizer {name!r}. {fix}")
        return PRETOKENIZERS[name or "default"]
