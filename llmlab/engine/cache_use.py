"""The record of what a request got from the cache, and why it did not get more."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from llmlab.cache.plan import plan_reuse
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer


class Cause(StrEnum):
    COLD = "cold"  # the cache was empty
    EXTENDED = "extended"  # the prompt goes on from what was cached
    REPEATED = "repeated"  # the same prompt as before, or a prefix of it
    EDITED = "edited"  # the prompt parts ways with what was cached


@dataclass(frozen=True)
class CacheUse:
    """`reused + evaluated` is the length of the prompt, unless it was cancelled on the way in.

    The steps that a branch repeats count as part of its prompt.
    """

    reused: int
    evaluated: int
    cause: Cause
    lost: tuple[Token, ...] = field(repr=False)  # what the cache held after the reused tokens

    @property
    def dropped(self) -> int:
        return len(self.lost)


def explain_reuse(
    cached: Sequence[int], last_prompt_length: int, prompt: Sequence[int], tokenizer: Tokenizer
) -> CacheUse:
    """`cached` is the last prompt, followed by the reply to it."""
    plan = plan_reuse(cached, prompt)
    if not cached:
        cause = Cause.COLD
    elif plan.shared == len(prompt) <= last_prompt_length:
        cause = Cause.REPEATED
    elif plan.shared == min(len(cached), len(prompt)):
        cause = Cause.EXTENDED
    else:
        cause = Cause.EDITED
    lost = tuple(tokenizer.tokens(cached[plan.reused :]))
    return CacheUse(plan.reused, plan.evaluated, cause, lost)
