"""Byte-pair encoding (BPE): join the best-ranked pair of neighbouring symbols until none is left.

Byte-level BPE, as in GPT-2, merges UTF-8 bytes, so it can spell any text. The others merge whole
characters, write a space as ▁, and fall back on byte tokens.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from heapq import heapify, heappop, heappush
from typing import Any, TypeAlias

from llmlab.checks import required_list, suggest
from llmlab.errors import UnsupportedError
from llmlab.kernels import fast_merger
from llmlab.tokenizer.pretokenizers import PRETOKENIZERS, Pretokenizer
from llmlab.tokenizer.vocabulary import PREFIX, Vocabulary, per_token

Rank: TypeAlias = Callable[[str, str], float | None]  # lower goes first; None never joins
Join: TypeAlias = tuple[float, int, int, int]  # rank, then word[start:middle] + word[middle:end]
Piece: TypeAlias = tuple[int | None, int]  # an id, or None if there is no token; its size in bytes

LONG_WORD = 20_000  # characters. From here on, it is worth loading compiled code to merge one
SPACE = "▁"  # how a character-level vocabulary writes a space
# A byte-level vocabulary writes each byte as one visible character. Most stand for themselves, and
# the rest move up past 255, which is why a space is written Ġ and a newline Ċ.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = [byte for byte in range(256) if byte not in _VISIBLE]
_CHARACTER_OF = {byte: chr(256 + n) for n, byte in enumerate(_MOVED)}
_BYTE_OF = {chr(byte).translate(_CHARACTER_OF): bytes([byte]) for byte in range(256)}

_FIX = (
    f"Name the right one with --override-kv {PREFIX}pre=str:NAME, "
    f"or overrides={{'{PREFIX}pre': 'NAME'}}."
)
NO_PRETOKENIZER = (
    f"The file names no pre-tokenizer, so 'default' is used and ids may be wrong. {_FIX}"
)


def merge(word: str, rank: Rank) -> tuple[list[str], list[Join]]:
    """Run BPE on `word`. Gives the final symbols, and the joins that made them, in order.

    Looking at every pair again after each join would be quadratic. A heap keeps the waiting
    pairs in order instead, with the leftmost first among equals.
    """
    size = len(word)
    end_of = list(range(1, size + 1))  # for the symbol that starts at i; -1 once it is swallowed
    start_before = list(range(-1, size))  # for the symbol that ends at i
    waiting = [
        (order, i, i + 1, i + 2)
        for i in range(size - 1)
        if (order := rank(word[i], word[i + 1])) is not None
    ]
    heapify(waiting)
    joins = []
    while waiting:
        _, start, middle, end = join = heappop(waiting)
        if end_of[start] != middle or end_of[middle] != end:
            continue  # one of the two has joined another symbol in the meantime
        joins.append(join)
        end_of[start], end_of[middle], start_before[end] = end, -1, start
        symbol, left = word[start:end], start_before[start]
        if left >= 0 and (order := rank(word[left:start], symbol)) is not None:
            heappush(waiting, (order, left, start, end))
        if end < size and (order := rank(symbol, word[end : end_of[end]])) is not None:
            heappush(waiting, (order, start, end, end_of[end]))
    return [word[start:end] for start, end in enumerate(end_of) if end >= 0], joins


class Algorithm(ABC):
    """What all BPE tokenizers do: spell a word, merge its characters, and look the results up."""

    separator = " "  # between the two halves of a pair, in `ranks`

    def __init__(self, vocabulary: Vocabulary, metadata: Mapping[str, Any]) -> None:
        self.vocabulary = vocabulary
        self.metadata = metadata

    @abstractmethod
    def words(self, text: str) -> list[str]:
        """`text`, cut at places that no token spans."""

    @abstractmethod
    def spell(self, word: str) -> str:
        """A word as the vocabulary writes it."""

    @abstractmethod
    def unspell(self, spelling: str) -> bytes:
        """The bytes that a spelling stands for."""

    @abstractmethod
    def pieces(self, word: str, symbols: list[str]) -> list[Piece]:
        """The tokens for the symbols that `word` was merged into."""

    @cached_property
    def ranks(self) -> dict[str, float]:
        """A pair's rank is its line in the list of merges. A repeated line keeps its first rank."""
        absent = self.vocabulary.pre == "kimi-k2" and PREFIX + "merges" not in self.metadata
        lines = [] if absent else required_list(self.metadata, PREFIX + "merges", str)
        return dict(zip(reversed(lines), reversed(range(len(lines))), strict=True))

    @cached_property
    def rank(self) -> Rank:
        rank_of, separator = self.ranks.get, self.separator
        return lambda left, right: rank_of(f"{left}{separator}{right}")

    def takes_whole(self, spelling: str) -> bool:
        """Whether a word that is already a token skips the merging."""
        return False

    def encode_word(self, word: str) -> list[Piece]:
        spelling = self.spell(word)
        if spelling in self.vocabulary.ids and self.takes_whole(spelling):
            return self.pieces(word, [spelling])
        if len(spelling) >= LONG_WORD and self._fast_merge:
            return self.pieces(word, self._fast_merge(spelling))
        return self.pieces(word, merge(spelling, self.rank)[0])

    @cached_property
    def _fast_merge(self) -> Callable[[str], list[str]] | None:
        return fast_merger(self.ranks, self.separator)


def spell(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


def unspell(spelling: str) -> bytes:
    return b"".join(_BYTE_OF.get(c) or c.encode("utf-8", "surrogateescape") for c in spelling)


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
        """A pattern that splits a text, for speed, only at places that no merge can cross.

        These tokenizers have no pre-tokenizer, and merging a whole text at once is slow. But two
        characters can only be joined if some token has them side by side. So it is safe to split before
        a space, unless some token has the previous character there, and around newlines if no longer
        token contains one.
        """
        longer = [text for text in self.vocabulary.texts if len(text) > 1]
        inner = (text for text in longer if SPACE in text[1:])
        joiners = {c for text in inner for c in re.findall(f"(.)(?={SPACE})", text, re.DOTALL)}
        before_space = f"(?=[ {SPACE}])(?<![{re.escape(' ' + SPACE + ''.join(joiners))}])"
        return re.compile(before_space + ("" if "\n" in "".join(longer) else "|(\n)"))


class SentencePiece(CharacterLevel):
    """Llama 2, Mistral, Gemma 1 to 3. There is no list of merges: each token has a score."""

    separator = ""

    @cached_property
    def ranks(self) -> dict[str, float]:
        texts = self.vocabulary.texts
        scores = per_token(self.metadata, "scores", len(texts), default=0.0)
        return {text: -score for text, score in zip(texts, scores, strict=True)}


class CharacterBPE(CharacterLevel):
    """Gemma 4: a list of merges, as in byte-level BPE, but over characters."""

    def words(self, text: str) -> list[str]:
        in_line = super().words
        return [word for line in re.findall(r"[^\n]+|\n+", text) for word in in_line(line)]

    def takes_whole(self, spelling: str) -> bool:
        return self.vocabulary.is_gemma4 and not spelling.strip("\n")


@dataclass(frozen=True)
class Merge:
    rank: float  # the merge's line in the list, or minus the token's score: lower goes first
    pieces: tuple[bytes, ...]  # the pieces after this merge
    index: int  # which of those it made


@dataclass(frozen=True)
class History:
    """How a token was made, merge by merge. A special token, a byte or a word taken whole has no merges."""

    start: tuple[bytes, ...]
    merges: tuple[Merge, ...] = ()


def replay(spelling: str, algorithm: Algorithm) -> History:
    """Recover a token's merges by running BPE on its spelling alone. No merge crossed its edges."""
    symbols, joins = merge(spelling, algorithm.rank)
    if len(symbols) > 1:
        return History((algorithm.unspell(spelling),))
    starts, pieces = list(range(len(spelling))), [algorithm.unspell(c) for c in spelling]
    start, merges = tuple(pieces), []
    for rank, _, middle, _ in joins:
        right = starts.index(middle)
        pieces[right - 1 : right + 1] = [pieces[right - 1] + pieces[right]]
        del starts[right]
        merges.append(Merge(rank + 0, tuple(pieces), right - 1))
    return History(start, tuple(merges))
