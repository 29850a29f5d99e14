"""The steps that every tokenizer shares: special tokens, then words, then tokens."""

import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import regex

from llmlab.checks import check_text, required_list
from llmlab.errors import InputError, Notes, UnsupportedError, warn
from llmlab.habits import Habits
from llmlab.images.tiling import PLACEHOLDER, ImageId
from llmlab.tokenizer.bpe import (
    NO_PRETOKENIZER,
    Algorithm,
    ByteLevelBPE,
    CharacterBPE,
    History,
    SentencePiece,
    replay,
)
from llmlab.tokenizer.pretokenizers import CHARACTER_LEVEL
from llmlab.tokenizer.specials import Fragment, Special, cut_specials, find_specials
from llmlab.tokenizer.token import HIDDEN, SPECIAL, Token, TokenType
from llmlab.tokenizer.vocabulary import read_vocabulary

ALGORITHMS: dict[str, type[Algorithm]] = {
    "gpt2": ByteLevelBPE,
    "llama": SentencePiece,
    "gemma4": CharacterBPE,
}


_NO_HABITS = Habits()
MOST_WORDS, LONGEST_WORD = 50_000, 200  # in the cache
Place = tuple[int, int, int]


class Word(NamedTuple):
    """A word's tokens."""

    ids: list[int]
    places: list[Place]  # each id again, with the characters of the word that it covers
    dropped: list[str]  # those that the vocabulary cannot spell
    length: int


def described(character: str) -> str:
    return f"the character {character!r} (U+{ord(character):04X})"


def warn_of_dropped(character: str) -> None:
    warn(f"The vocabulary cannot spell {described(character)}. It is dropped, as in llama.cpp.")


class Tokenizer:
    """Turns text into ids and back. It needs only the `tokenizer.ggml.*` keys of a file."""

    def __init__(
        self, metadata: Mapping[str, Any], habits: Habits | None = None, notes: Notes | None = None
    ) -> None:
        self.model_name = str(metadata.get("general.name", "unnamed"))
        self._notes = Notes(self.model_name) if notes is None else notes
        with self._notes.taking_warnings():
            self.vocabulary = read_vocabulary(metadata)
        self._metadata, self._habits = metadata, habits
        self._plain_tokens: dict[int, Token] = {}  # a cache: each step looks up dozens
        self._words: dict[str, Word] = {}  # another: most words come again and again

    def __repr__(self) -> str:
        return f"<Tokenizer {self.vocabulary.model!r} of {len(self):,} tokens>"

    def __len__(self) -> int:
        return len(self.vocabulary.texts)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end generation: llama.cpp's, and any more that a checkpoint lists."""
        listed = self._habits.stop_ids if self._habits else ()
        return self.vocabulary.stop_ids.union(id for id in listed if 0 <= id < len(self))

    @property
    def added_bos(self) -> list[int]:
        """What `encode` puts before a text: BOS, or nothing."""
        return self._added("bos", True)

    @cached_property
    def suppressed_ids(self) -> frozenset[int]:
        """The tokens that the file says must never be sampled."""
        key = "tokenizer.ggml.suppress_tokens"
        ids = required_list(self._metadata, key, int) if key in self._metadata else []
        return frozenset(id for id in ids if 0 <= id < len(self))

    def encode(
        self,
        text: str,
        add_special: bool = True,
        parse_special: bool = True,
        *,
        on_drop: Callable[[str], None] = warn_of_dropped,
        memo: dict[tuple[str, str], list[int]] | None = None,
    ) -> list[int]:
        """The ids of `text`.

        `add_special` adds BOS and EOS if this vocabulary does so. `parse_special` reads the
        spelling of a control token, such as `<|im_end|>`, as that token and not as text.
        `on_drop` is told of each character that the vocabulary cannot spell. `memo` keeps the ids
        of each stretch between special tokens, for texts that have most of those in common.
        """
        memo = {} if memo is None else memo
        tell = cache(on_drop)
        ids = self._added("bos", add_special)
        for start, end, id in self._fragments(text, parse_special):
            if id is None:
                if (found := memo.get(stretch := self._prepared(text[start:end], start))) is None:
                    words = self._words_of("".join(stretch), tell)
                    found = [id for word in words for id in word.ids]
                    if not any(word.dropped for word in words):  # or it would be told only once
                        memo[stretch] = found
                ids += found
            else:
                ids.append(id)
        return ids + self._added("eos", add_special)

    def tokenize(
        self,
        text: str,
        add_special: bool = True,
        parse_special: bool = True,
        *,
        stays_text: Callable[[Fragment], bool] | None = None,
        on_drop: Callable[[str], None] = warn_of_dropped,
        origin: Callable[[int, int], tuple[int | None, str | None]] = lambda *_: (None, None),
    ) -> list[Token]:
        """The same as `encode`, as tokens that know which characters they came from.

        `stays_text` picks the places where a special token's spelling is read as ordinary text.
        `origin` gives the line and the path of a range of characters.
        """
        places = self.places(text, parse_special, stays_text, on_drop)
        pairs = zip(self.tokens([id for id, _, _ in places]), places, strict=True)
        tokens = [
            Token(id, plain.piece, plain.type, start, end, *origin(start, end))
            for plain, (id, start, end) in pairs
        ]
        bos, eos = (self.tokens(self._added(role, add_special)) for role in ("bos", "eos"))
        return bos + tokens + eos

    def places(
        self,
        text: str,
        parse_special: bool = True,
        stays_text: Callable[[Fragment], bool] | None = None,
        on_drop: Callable[[str], None] = warn_of_dropped,
    ) -> list[Place]:
        """The id, start and end of each token of `text`. Tokens that split a character each cover it."""
        places, tell = list[Place](), cache(on_drop)
        for start, end, id in self._fragments(text, parse_special, stays_text):
            places += (
                self._place(text[start:end], start, tell) if id is None else [(id, start, end)]
            )
        return places

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of `ids`. Control tokens print as nothing unless `special` is set.

        The space that SentencePiece puts before a text is taken off again. With `special`, so is
        the one after each special token.
        """
        pieces, prefix = [], self.vocabulary.prefix.encode()
        at_start = True
        for token in self.tokens(ids):
            piece = token.piece if special else token.printed
            pieces.append(piece.removeprefix(prefix) if at_start and not token.special else piece)
            at_start = token.special and (special or at_start)
        return b"".join(pieces).decode("utf-8", "replace")

    def control_tokens_in(self, text: str) -> list[Token]:
        """The control tokens that `text` spells: those that are read only with `parse_special`."""
        return [token for token in self.special_tokens_in(text) if token.type in HIDDEN]

    def special_tokens_in(self, text: str) -> list[Token]:
        """The special tokens that `text` spells. It works even if the rest cannot be tokenized."""
        fragments = self._fragments(text, True)
        return [self._token(id, start, end) for start, end, id in fragments if id is not None]

    def history(self, token: Token | int) -> History:
        """The merges that make a token, in the order in which they happen."""
        [token] = self.tokens([token.id if isinstance(token, Token) else token])
        if token.type != TokenType.NORMAL:
            return History((token.piece,))
        return replay(self.vocabulary.texts[token.id], self._algorithm)

    def tokens(self, ids: Iterable[int]) -> list[Token]:
        """The tokens that have these ids."""
        made = self._plain_tokens
        return [
            Token(id, PLACEHOLDER.encode(), TokenType.CONTROL)
            if isinstance(id, ImageId)
            else made.get(id) or made.setdefault(id, self._token(id))
            for id in self.check_ids(ids)
        ]

    def check_ids(self, ids: Iterable[int], name: str = "ids") -> list[int]:
        """Check that each id is in the vocabulary, and give them as a list of `int`."""
        if isinstance(ids, str | bytes) or not np.iterable(ids):
            raise InputError(f"{name} must be a list of token ids, not {type(ids).__name__}.")
        ids, size = list(ids), len(self)
        # The usual case, quickly.
        if set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) < size:
            return ids
        for index, id in enumerate(ids):
            if isinstance(id, bool) or not isinstance(id, Integral) or not 0 <= id < len(self):
                raise InputError(
                    f"{name}[{index}] is {reprlib.repr(id)}, and not an id from 0 to {len(self) - 1}."
                )
        return [id if isinstance(id, ImageId) else int(id) for id in ids]

    def _token(self, id: int, start: int | None = None, end: int | None = None) -> Token:
        text, type = self.vocabulary.texts[id], self.vocabulary.types[id]
        if type in SPECIAL:
            piece = text.encode("utf-8", "surrogateescape")
        elif type == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
            piece = bytes.fromhex(text[3:5])
        else:
            piece = self._algorithm.unspell(text) if type == TokenType.NORMAL else b""
        return Token(id, piece, type, start, end)

    def _added(self, role: str, wanted: bool) -> list[int]:
        adds = self.vocabulary.add_bos if role == "bos" else self.vocabulary.add_eos
        return [self.vocabulary.roles[role]] if wanted and adds else []

    def _fragments(
        self, text: str, parse_special: bool, stays_text: Callable[[Fragment], bool] | None = None
    ) -> Iterator[Fragment]:
        check_text("text", text)
        specials = [
            s for s in self._specials if s.text in text and (parse_special or not s.is_control)
        ]
        return cut_specials(text, specials, stays_text)

    def _prepared(self, text: str, start: int) -> tuple[str, str]:
        """The space that goes before a stretch of ordinary text, and the text that follows it."""
        habits, prefix = self._habits or _NO_HABITS, self.vocabulary.prefix
        if (habits.space_prefix and text[0] in " ▁") or (habits.space_prefix == "first" and start):
            prefix = ""
        return prefix, unicodedata.normalize("NFC", text) if habits.nfc else text

    def _place(self, text: str, start: int, on_drop: Callable[[str], None]) -> list[Place]:
        prefix, read = self._prepared(text, start)
        words = self._words_of(prefix + read, on_drop)
        starts = accumulate((word.length for word in words), initial=start - len(prefix))
        places = [
            (id, at + first, at + end)
            for word, at in zip(words, starts, strict=False)
            for id, first, end in word.places
        ]
        if prefix:  # an added space has no place in the text
            places = [(id, max(first, start), end) for id, first, end in places]
        if read == text:
            return places
        sources = _nfc_sources(text)
        return [
            (id, start + sources[first - start][0], start + sources[end - start - 1][1])
            if end > start
            else (id, first, end)
            for id, first, end in places
        ]

    def _words_of(self, text: str, on_drop: Callable[[str], None]) -> list[Word]:
        known = self._words.get
        words = [known(each) or self._new_word(each) for each in self._algorithm.words(text)]
        for character in (character for word in words for character in word.dropped):
            on_drop(character)
        return words

    def forget_words(self) -> None:
        """Empty the cache of words."""
        self._words.clear()

    def _new_word(self, text: str) -> Word:
        word = self._encode_word(text)
        if len(self._words) >= MOST_WORDS:
            self.forget_words()
        if len(text) <= LONGEST_WORD:
            self._words[text] = word
        return word

    def _encode_word(self, text: str) -> Word:
        word, byte = Word([], [], [], len(text)), 0
        character_at: Sequence[int] = range(len(text))  # by byte
        if not text.isascii():
            character_at = [i for i, character in enumerate(text) for _ in character.encode()]
        for id, size in self._algorithm.encode_word(text):
            if id is None:
                word.dropped.append(text[character_at[byte]])
            else:
                word.ids.append(id)
                word.places.append(
                    (id, character_at[byte], character_at[byte + max(size, 1) - 1] + 1)
                )
            byte += size
        return word

    @cached_property
    def _specials(self) -> list[Special]:
        return find_specials(self.vocabulary, self._metadata, self._habits)

    @cached_property
    def _algorithm(self) -> Algorithm:
        model = self.vocabulary.model
        if model == "gpt2" and self.vocabulary.pre in CHARACTER_LEVEL:
            model = "gemma4"
        if self._metadata.get("tokenizer.ggml.metaspace.prepend_scheme") == "first":
            model += " with a space before the first word only"
        if model not in ALGORITHMS:
            raise UnsupportedError(
                f"llmlab has no tokenizer of the kind {model!r}. It has byte-level BPE (gpt2), "
                "SentencePiece (llama) and Gemma 4's. The file's metadata still works."
            )
        if model == "gpt2" and not self.vocabulary.pre:
            self._notes.add(NO_PRETOKENIZER)
        return ALGORITHMS[model](self.vocabulary, self._metadata)


def _nfc_sources(text: str) -> list[tuple[int, int]]:
    """For each character of the NFC-normalized text, the range of `text` that it was made from."""
    clusters = regex.finditer(r"\X", text)
    return [each.span() for each in clusters for _ in unicodedata.normalize("NFC", each[0])]
