"""Byte-level BPE, as in GPT-2: text is merged as UTF-8 bytes, so any text can be spelled."""

from functools import cached_property

from llmlab.checks import suggest
from llmlab.errors import UnsupportedError
from llmlab.tokenizer.algorithm import Algorithm, Piece
from llmlab.tokenizer.pretokenizers import PRETOKENIZERS, Pretokenizer
from llmlab.tokenizer.vocabulary import PREFIX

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


_FIX = (
    f"Name the right one with --override-kv {PREFIX}pre=str:NAME, "
    f"or overrides={{'{PREFIX}pre': 'NAME'}}."
)
NO_PRETOKENIZER = (
    f"The file names no pre-tokenizer, so 'default' is used and ids may be wrong. {_FIX}"
)


class ByteLevelBPE(Algorithm):
    def words(self, text: str) -> list[str]:
        return self._pretokenizer.split(text)

    def spell(self, word: str) -> str:
        return spell(word.encode())

    def unspell(self, spelling: str) -> bytes:
        return unspell(spelling)

    def takes_whole(self, spelling: str) -> bool:
        return self._pretokenizer.ignore_merges

    def pieces(self, word: str, symbols: list[str]) -> list[Piece]:
        ids = self.vocabulary.ids
        parts = [part for symbol in symbols for part in ([symbol] if symbol in ids else symbol)]
        return [(ids.get(part), len(part)) for part in parts]

    @cached_property
    def _pretokenizer(self) -> Pretokenizer:
        name = self.vocabulary.pre
        if name and name not in PRETOKENIZERS:
            raise UnsupportedError(
                f"llmlab does not know the pre-tokenizer {name!r}. {_FIX} {suggest(name, PRETOKENIZERS)}"
            )
        return PRETOKENIZERS[name or "default"]
