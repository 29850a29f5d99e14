"""The steps that every tokenizer shares: special tokens, then words, then tokens."""

import reprlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np

from llmlab.checks import check_text
from llmlab.errors import InputError, LLMLabWarning, UnsupportedError
from llmlab.tokenizer.byte_level import ByteLevelBPE
from llmlab.tokenizer.specials import Fragment, Special, cut_specials
from llmlab.tokenizer.token import HIDDEN, SPECIAL, Token, TokenType
from llmlab.tokenizer.vocabulary import read_vocabulary

ALGORITHMS = {"gpt2": ByteLevelBPE}


class Tokenizer:
    """Turns text into ids and back. It needs only the `tokenizer.ggml.*` keys of a file."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.vocabulary = read_vocabulary(metadata)
        self._metadata = metadata

    def __repr__(self) -> str:
        return f"<Tokenizer {self.vocabulary.model!r} of {len(self):,} tokens>"

    def __len__(self) -> int:
        return len(self.vocabulary.texts)

    def encode(self, text: str, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """The ids of `text`.

        `add_special` adds BOS and EOS if this vocabulary does so. `parse_special` reads the
        spelling of a control token, such as `<|im_end|>`, as that token and not as text.
        """

        @cache  # most words come again and again
        def ids_of(word: str) -> list[int]:
            return [id for id, _ in self._encode_word(word) if id is not None]

        ids = self._added("bos", add_special)
        for start, end, id in self._fragments(text, parse_special):
            if id is None:
                ids += chain.from_iterable(map(ids_of, self._algorithm.words(text[start:end])))
            else:
                ids.append(id)
        return ids + self._added("eos", add_special)

    def tokenize(
        self, text: str, add_special: bool = True, parse_special: bool = True
    ) -> list[Token]:
        """The same as `encode`, as tokens that know which characters they came from."""
        tokens = self.tokens(self._added("bos", add_special))
        for start, end, id in self._fragments(text, parse_special):
            places = self._place(text[start:end], start) if id is None else [(id, start, end)]
            tokens += [self._token(*place) for place in places]
        return tokens + self.tokens(self._added("eos", add_special))

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of `ids`. Control tokens print as nothing unless `special` is set."""
        pieces = [token.piece if special else token.printed for token in self.tokens(ids)]
        return b"".join(pieces).decode("utf-8", "replace")

    def tokens(self, ids: Iterable[int]) -> list[Token]:
        """The tokens that have these ids."""
        return [self._token(id) for id in self.check_ids(ids)]

    def check_ids(self, ids: Iterable[int], name: str = "ids") -> list[int]:
        """`ids` as plain numbers, once it is sure that each one is a token."""
        if isinstance(ids, str | bytes) or not np.iterable(ids):
            raise InputError(f"{name} must be a list of token ids, not {type(ids).__name__}.")
        ids = list(ids)
        for index, id in enumerate(ids):
            if isinstance(id, bool) or not isinstance(id, Integral) or not 0 <= id < len(self):
                raise InputError(
                    f"{name}[{index}] is {reprlib.repr(id)}, and not an id from 0 to {len(self) - 1}."
                )
        return [int(id) for id in ids]

    def _token(self, id: int, start: int | None = None, end: int | None = None) -> Token:
        text, type = self.vocabulary.texts[id], self.vocabulary.types[id]
        if type in SPECIAL:
            piece = text.encode("utf-8", "surrogateescape")
        else:
            piece = self._algorithm.piece(text) if type == TokenType.NORMAL else b""
        return Token(id, piece, type, start, end)

    def _added(self, role: str, wanted: bool) -> list[int]:
        adds = self.vocabulary.add_bos if role == "bos" else self.vocabulary.add_eos
        return [self.vocabulary.roles[role]] if wanted and adds else []

    def _fragments(self, text: str, parse_special: bool) -> Iterator[Fragment]:
        check_text("text", text)
        types = self.vocabulary.types
        specials = [s for s in self._specials if parse_special or types[s.id] not in HIDDEN]
        return cut_specials(text, specials)

    def _place(self, text: str, start: int) -> Iterator[tuple[int, int, int]]:
        """Each token's id and range. Tokens that share one character each get all of it."""
        encode_word = cache(self._encode_word)
        for word in self._algorithm.words(text):
            character_at = [start + i for i, c in enumerate(word) for _ in c.encode()]  # by byte
            byte = 0
            for id, size in encode_word(word):
                if id is not None:
                    yield id, character_at[byte], character_at[byte + size - 1] + 1
                byte += size
            start += len(word)

    def _encode_word(self, word: str) -> list[tuple[int | None, int]]:
        parts, byte = self._algorithm.encode_word(word), 0
        for id, size in parts:
            if id is None:
                warnings.warn(
                    f"The vocabulary has no token for the byte 0x{word.encode()[byte]:02X}. "
                    "It is dropped, as llama.cpp drops it, so the model will not see it.",
                    LLMLabWarning,
                    stacklevel=2,
                )
                break
            byte += size
        return parts

    @cached_property
    def _specials(self) -> list[Special]:
        """Longest first, so that a marker is never taken for a shorter one inside it."""
        texts, types = self.vocabulary.texts, self.vocabulary.types
        specials = [Special(id, texts[id]) for id, type in enumerate(types) if type in SPECIAL]
        return sorted(specials, key=lambda s: -len(s.text.encode("utf-8", "surrogateescape")))

    @cached_property
    def _algorithm(self) -> ByteLevelBPE:
        model = self.vocabulary.model
        if model not in ALGORITHMS:
            raise UnsupportedError(
                f"llmlab has no tokenizer of the kind {model!r}. It has: {', '.join(ALGORITHMS)}."
            )
        return ALGORITHMS[model](self.vocabulary, self._metadata)
