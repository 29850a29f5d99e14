"""What a Hugging Face checkpoint says of its tokenizer, beyond all that GGUF can hold."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Habits:
    stop_ids: frozenset[int] = frozenset()  # those on which transformers' `generate` stops
    lstrip: frozenset[int] = frozenset()  # tokens that swallow the white space before them
    rstrip: frozenset[int] = frozenset()  # or after them
    single_word: frozenset[int] = frozenset()  # tokens that are not found inside a word
    nfc: bool = False  # whether an accent is first joined to its letter
    # Where SentencePiece's space goes, unless there is one: before every text, or the first alone.
    space_prefix: Literal["always", "first"] | None = None
    template_problem: str | None = None  # why its chat template could not be read
