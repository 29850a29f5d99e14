"""The record of a request to a server. What the server did not report is None, or NaN for a share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from llmlab.engine.prompt import Prompt
from llmlab.engine.run import Run
from llmlab.engine.step import Choice, Step, StopToken
from llmlab.errors import UnsupportedError
from llmlab.sampling.settings import Sampling
from llmlab.stopping.rules import StopRules
from llmlab.tokenizer.token import Token

if TYPE_CHECKING:
    from llmlab.engine.model import Model


@dataclass(frozen=True)
class Sent:
    """In place of a `Request`."""

    window: ClassVar[None] = None
    prompt: Prompt
    sampling: Sampling | None
    rules: StopRules  # as far as they are known
    n_ctx: int | None
    is_prompt_assumed: bool = False  # if the header made it, and the server did not confirm it


@dataclass(frozen=True)
class ReportedUse:
    """In place of a `CacheUse`. No server says why its cache missed."""

    reused: int | None = None
    evaluated: int | None = None
    cause: str | None = field(default=None, repr=False)
    slot: int | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class RemoteRun(Run):
    """What `Remote.complete` and `Remote.chat` give."""

    FORMAT: ClassVar[str] = "llmlab remote run"
    cache: ReportedUse  # type: ignore[assignment]
    request: Sent = field(repr=False)  # type: ignore[assignment]
    kernels: str = field(default="unknown", repr=False)
    cache_type: str = field(default="unknown", repr=False)
    slot_lengths: tuple[int, ...] = field(default=(), repr=False)
    url: str = field(repr=False)
    tokens_generated: int | None = field(repr=False)  # by the server's own count
    prompt_tokens: int | None = field(repr=False)
    # The rest, in the server's words.
    reported: Mapping[str, Any] = field(repr=False, compare=False)

    @property
    def length(self) -> int | None:  # type: ignore[override]
        """How many tokens were generated, if that is known. A step of bare text may be several."""
        if self.tokens_generated is not None:
            return self.tokens_generated
        are_tokens = all(step.token.id >= 0 or step.alternatives for step in self.steps)
        return len(self.steps) if are_tokens else None

    def require_model(self) -> "Model":
        raise UnsupportedError(
            f"This needs the model's own logits, and this run was made by the server at {self.url}. "
            "What it reported is in run.steps."
        )


def reported_step(
    token: Token,
    text: str,
    logprob: float = math.nan,
    top: Sequence[tuple[Token, float]] = (),
    stop_ids: frozenset[int] = frozenset(),
) -> Step:
    """A stop token is known only if it is among the likeliest. What the samplers did is not known."""
    alternatives = tuple(Choice(*pair, math.nan, None) for pair in top)
    stops = tuple(
        StopToken(other, own, math.nan, None, rank, None)
        for rank, (other, own) in enumerate(top, start=1)
        if other.id in stop_ids
    )
    choice = next((c for c in alternatives if c.token == token and c.logprob == logprob), None)
    return Step(choice or Choice(token, logprob, math.nan, None), text, "", alternatives, (), stops)
