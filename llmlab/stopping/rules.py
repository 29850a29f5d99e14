"""The rules that end a reply, applied after each token."""

import codecs
from dataclasses import dataclass
from enum import StrEnum

from llmlab.stopping.strings import scan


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


@dataclass(frozen=True)
class StopRules:
    ids: frozenset[int]
    words: tuple[str, ...]
    max_tokens: int | None
    room: int | None  # the tokens that the context has left after the prompt; None if it shifts


class Watcher:
    """Follows one reply: turns its tokens into text to send, until a rule fires."""

    def __init__(self, rules: StopRules) -> None:
        self.stop: Stop | None = None
        self.held = ""
        self._rules = rules
        self._count = 0
        self._last_id: int | None = None
        # A token may end in the middle of a character. This keeps those bytes for the next one.
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, id: int, printed: bytes) -> str:
        """Take the next token and what it prints. Give the text that can be sent now."""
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
