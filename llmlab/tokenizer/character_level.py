"""Tokenizers that merge whole characters, write a space as ▁, and fall back on bytes."""

import re
from collections.abc import Iterator
from functools import cached_property

from llmlab.tokenizer.algorithm import Algorithm, Piece
from llmlab.tokenizer.merging import Rank
from llmlab.tokenizer.vocabulary import per_token

SPACE = "▁"


class CharacterLevel(Algorithm):
    def words(self, text: str) -> list[str]:
        return list(filter(None, self._word_starts.split(text)))

    def spell(self, word: str) -> str:
        return word.replace(" ", SPACE)

    def unspell(self, spelling: str) -> bytes:
        return spelling.replace(SPACE, " ").encode("utf-8", "surrogateescape")

    def pieces(self, word: str, symbols: list[str]) -> list[Piece]:
        pieces: list[Piece] = []
        at = 0
        for symbol in symbols:
            size = len(word[at : at + len(symbol)].encode())
            at += len(symbol)
            id = self.vocabulary.ids.get(symbol)
            pieces += self._bytes(symbol, size) if id is None else [(id, size)]
        return pieces

    def _bytes(self, symbol: str, size: int) -> Iterator[Piece]:
        """A character with no token is spelled with one token for each byte, such as <0xE2>."""
        data, ids = symbol.encode(), self.vocabulary.ids
        for index, byte in enumerate(data):
            # ▁ has three bytes where the space that it stands for had one.
            yield ids.get(f"<0x{byte:02X}>"), int(index >= len(data) - size)

    @cached_property
    def _word_starts(self) -> re.Pattern[str]:
        """These tokenizers merge a whole text at once, with no words. That is slow.

        But a merge can only join two characters if some token has them side by side. So cutting
        before a space changes nothing, except after a character that some token has there. Often
        no token has a newline beside anything, and then that can be cut out too.
        """
        longer = [text for text in self.vocabulary.texts if len(text) > 1]
        inner = (text for text in longer if SPACE in text[1:])
        joiners = {c for text in inner for c in re.findall(f"(.)(?={SPACE})", text, re.DOTALL)}
        before_space = f"(?=[ {SPACE}])(?<![{re.escape(' ' + SPACE + ''.join(joiners))}])"
        return re.compile(before_space + ("" if "\n" in "".join(longer) else "|(\n)"))


class SentencePiece(CharacterLevel):
    """Llama 2, Mistral, Gemma 1 to 3. There is no list of merges: each token has a score."""

    @cached_property
    def rank(self) -> Rank:
        texts = self.vocabulary.texts
        scores = per_token(self.metadata, "scores", len(texts), default=0.0)
        rank_of = {text: -score for text, score in zip(texts, scores, strict=True)}.get
        return lambda left, right: rank_of(left + right)


class CharacterBPE(CharacterLevel):
    """Gemma 4: a list of merges, as in byte-level BPE, but over characters."""

    def words(self, text: str) -> list[str]:
        in_line = super().words
        return [word for line in re.findall(r"[^\n]+|\n+", text) for word in in_line(line)]

    def takes_whole(self, spelling: str) -> bool:
        return self.vocabulary.is_gemma4 and not spelling.strip("\n")
