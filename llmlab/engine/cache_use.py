"""The record of what a request got from the cache, and why it did not get more."""

from dataclasses import dataclass, field
from enum import StrEnum

from llmlab.tokenizer.token import Token


class Cause(StrEnum):
    COLD = "cold"  # the slot was empty
    EXTENDED = "extended"  # the prompt goes on from the last one
    REPEATED = "repeated"  # the same prompt as before, or a prefix of it
    EDITED = "edited"  # the input changed
    HISTORY_REWRITTEN = "history-rewritten"  # the template writes an old turn differently now
    RETOKENIZED = "retokenized"  # the same text, cut into other tokens
    CLOCK = "clock"  # the template prints the date or the time
    EVICTED = "evicted"  # it was cached once, and something has pushed it out


@dataclass(frozen=True)
class Difference:
    """The first place where the prompt and the cache part ways."""

    position: int
    token: Token  # the prompt's, which knows its template line and its message
    cached: Token | None  # what the cache had there; None if it ended

    def __repr__(self) -> str:
        new, old = self.token, self.cached and self.cached.text
        where = "".join(
            [f", {new.path}" if new.path else "", f", line {new.line}" if new.line else ""]
        )
        return f"<{new.text!r} for {old!r} at {self.position}{where}>"


@dataclass(frozen=True)
class CacheUse:
    """`reused + evaluated + unread` is the length of the prompt.

    The steps that a branch repeats count as part of its prompt.
    """

    reused: int
    evaluated: int
    cause: Cause
    difference: Difference | None = None
    lost: tuple[Token, ...] = field(default=(), repr=False)  # thrown out of the slot
    evicted: int = field(default=0, repr=False)  # of the evaluated, those that were once cached
    shared: int = field(default=0, repr=False)  # of the reused, those of the shared prefix
    reread: int = field(default=0, repr=False)  # extra work, after a pause cost it its slot
    slot: int | None = field(default=None, repr=False)  # None if it never got one
    unread: int = field(default=0, repr=False)  # not reached, since the request was stopped

    @property
    def dropped(self) -> int:
        """How many tokens were thrown out of the slot."""
        return len(self.lost)
