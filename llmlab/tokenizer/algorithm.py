"""What the tokenizers have in common: spell a word, merge its characters, look the results up."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeAlias

from llmlab.checks import required_list
from llmlab.tokenizer.merging import Rank, merge
from llmlab.tokenizer.vocabulary import PREFIX, Vocabulary

Piece: TypeAlias = tuple[int | None, int]  # an id, or None if there is no token; its size in bytes


class Algorithm(ABC):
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
    def rank(self) -> Rank:
        """Merges were learnt most common first. A line that comes twice keeps its first rank."""
        absent = self.vocabulary.pre == "kimi-k2" and PREFIX + "merges" not in self.metadata
        lines = [] if absent else required_list(self.metadata, PREFIX + "merges", str)
        line_number = dict(zip(reversed(lines), reversed(range(len(lines))), strict=True)).get
        return lambda left, right: line_number(f"{left} {right}")

    def takes_whole(self, spelling: str) -> bool:
        """Whether a word that is already a token skips the merging."""
        return False

    def encode_word(self, word: str) -> list[Piece]:
        spelling = self.spell(word)
        if spelling in self.vocabulary.ids and self.takes_whole(spelling):
            return self.pieces(word, [spelling])
        return self.pieces(word, merge(spelling, self.rank)[0])
