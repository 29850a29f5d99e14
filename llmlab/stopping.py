"""When a reply ends, and which of its text is safe to send.

A stop string may arrive in several tokens, so text that could still become one is held back.
"""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

from llmlab.checks import check_text, one_or_many
from llmlab.errors import InputError

MAX_STOP_STRINGS = 256
MAX_STOP_BYTES = 4096


class StopKind(StrEnum):
    EOS = "eos"  # the model wrote an end-of-generation token
    WORD = "word"  # the text reached a stop string
    LIMIT = "limit"  # max_tokens
    CONTEXT = "context"  # the prompt and the reply fill the context
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"  # a server did not say


@dataclass(frozen=True)
class Stop:
    """Which rule ended a reply."""

    kind: StopKind
    step: int | None  # the index of the token on which it fired; None if there was no token
    token_id: int | None = None  # that token's id
    word: str | None = None  # the stop string, for `StopKind.WORD`


class Printable(Protocol):
    """The part of a `Token` that the stop rules use."""

    @property
    def id(self) -> int: ...
    @property
    def piece(self) -> bytes: ...
    @property
    def printed(self) -> bytes: ...


@dataclass(frozen=True)
class StopRules:
    """What ends a reply: stop tokens, stop strings, a token limit, and a full context."""

    ids: frozenset[int]
    words: tuple[str, ...]
    max_tokens: int | None
    room: int | None  # the tokens that the context has left after the prompt; None if it shifts
    # Control tokens print as nothing, except these, which mark a thought or a tool call.
    shown: frozenset[int] = frozenset()

    def printed(self, token: Printable) -> bytes:
        """What a token adds to the reply's text."""
        return token.piece if token.id in self.shown else token.printed


class StopChecker:
    """Applies the stop rules after each token, and turns the tokens into text to send."""

    def __init__(self, rules: StopRules) -> None:
        self.stop: Stop | None = None
        self.held = ""
        self._rules = rules
        self._count = 0
        self._last_id: int | None = None
        # A token may end in the middle of a character. This keeps those bytes for the next one.
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, id: int, printed: bytes) -> str:
        """Take the next token and what it prints. Give the text that is safe to send."""
        self._count, self._last_id = self._count + 1, id
        if id in self._rules.ids:
            return self.finish(StopKind.EOS)
        text = self._scan(self._utf8.decode(printed))
        if self.stop is None and self._count == self._rules.max_tokens:
            return text + self.finish(StopKind.LIMIT)
        if self.stop is None and self._count == self._rules.room:
            return text + self.finish(StopKind.CONTEXT)
        return text

    def finish(self, kind: StopKind) -> str:
        """End the reply. What was held back did not become a stop string, so it is released."""
        text = self._scan(self._utf8.decode(b"", final=True)) + self.held
        self.held = ""
        self.stop = self.stop or Stop(kind, self._count - 1 if self._count else None, self._last_id)
        return text

    def _scan(self, text: str) -> str:
        found = scan(self.held + text, self._rules.words)
        self.held = found.held
        if found.word is not None:
            self.stop = Stop(StopKind.WORD, self._count - 1, self._last_id, found.word)
        return found.send


@dataclass(frozen=True)
class Scan:
    send: str  # can no longer become part of a stop string
    held: str = ""  # could still become one
    word: str | None = None  # the stop string that was found


def scan(unsent: str, words: Sequence[str]) -> Scan:
    """Split text into what to send and what to hold. It is cut at the earliest stop string, if any."""
    found = [(unsent.find(word), len(word), word) for word in words if word in unsent]
    if found:
        start, _, word = min(found)
        return Scan(unsent[:start], word=word)
    for start in range(len(unsent)):
        tail = unsent[start:]
        if any(word.startswith(tail) for word in words):
            return Scan(unsent[:start], held=tail)
    return Scan(unsent)


def stop_strings(stop: str | Iterable[str] | None) -> tuple[str, ...]:
    """The `stop` setting, checked. An empty string would match at once, so it is skipped."""
    if stop is None:
        return ()
    words = one_or_many(stop)
    if len(words) > MAX_STOP_STRINGS:
        raise InputError(f"stop has {len(words):,} strings, and the limit is {MAX_STOP_STRINGS}.")
    for word in words:
        check_text("stop", word)
        if (size := len(word.encode())) > MAX_STOP_BYTES:
            raise InputError(
                f"stop has a string of {size:,} bytes, and the limit is {MAX_STOP_BYTES:,}."
            )
    return tuple(dict.fromkeys(word for word in words if word))
