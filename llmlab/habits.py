"""The tokenizer settings of a Hugging Face checkpoint that GGUF has no keys for."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Habits:
    stop_ids: frozenset[int] = frozenset()  # those on which transformers' `generate` stops
    lstrip: frozenset[int] = frozenset()  # tokens that swallow the white space before them
    rstrip: frozenset[int] = frozenset()  # or after them
    single_word: frozenset[int] = frozenset()  # tokens that are not found inside a word
    nfc: bool = False  # whether text is normalized to NFC, which joins accents to their letters
    # Whether SentencePiece's leading space, if missing, goes before every fragment or the first.
    space_prefix: Literal["always", "first"] | None = None
    template_problem: str | None = None  # why its chat template could not be read


NOT_CARRIED = "llmlab.not_carried"  # the key under which a converted file lists what it lost
SIZES_ONLY = "llmlab.sizes_only"  # marks a header that has only a checkpoint's sizes
