"""The sampler settings, with llama-server's names, defaults and order."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import as_numbers
from llmlab.checks import check_count, check_names, check_number
from llmlab.errors import InputError
from llmlab.sampling import samplers
from llmlab.sampling.candidates import Candidates
from llmlab.sampling.trace import SamplerTrace, Stage

Sampler = Callable[[Candidates], Candidates]


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the next token is chosen from the logits."""

    temperature: float = 0.8  # 0 always takes the best token
    top_k: int = 40  # 0 is off
    top_p: float = 0.95  # 1 is off
    min_p: float = 0.05  # 0 is off
    seed: int | None = None  # None picks one at random, and the run records it

    def __new__(cls, **settings: Any) -> Self:
        check_names("setting", settings, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature)
        check_count("top_k", self.top_k)
        check_number("top_p", self.top_p, high=1)
        check_number("min_p", self.min_p, high=1)
        if self.seed is not None:
            check_count("seed", self.seed)

    def apply(self, logits: ArrayLike, history: Sequence[int] = ()) -> SamplerTrace:
        """Run the chain on logits [vocabulary].

        `history` is the ids that came before them. None of these four samplers looks at it.
        """
        start = candidates = _everything(logits)
        stages = []
        for name, sampler in self._chain():
            stages.append(Stage(name, before=candidates, after=sampler(candidates)))
            candidates = stages[-1].after
        return SamplerTrace(start, tuple(stages))

    def _chain(self) -> Iterator[tuple[str, Sampler]]:
        """The samplers that are on. Temperature is last, so the filters see unscaled logits."""
        if self.top_k > 0:
            yield "top_k", lambda candidates: samplers.top_k(candidates, self.top_k)
        if self.top_p < 1:
            yield "top_p", lambda candidates: samplers.top_p(candidates, self.top_p)
        if self.min_p > 0:
            yield "min_p", lambda candidates: samplers.min_p(candidates, self.min_p)
        yield "temperature", lambda candidates: samplers.temperature(candidates, self.temperature)


def _everything(logits: ArrayLike) -> Candidates:
    scores = as_numbers("logits", logits).astype(np.float32)
    if scores.ndim != 1 or not scores.size:
        raise InputError(
            f"logits must be one row, [vocabulary], not an array of shape {scores.shape}. "
            "For the token after a prompt, take model.logits(ids)[-1]."
        )
    best = scores.max()
    if best == -np.inf:
        raise InputError("logits are all -inf: every token is banned. Allow at least one.")
    if not np.isfinite(best):
        raise InputError("logits hold NaN or +inf. If they came from a model, its file is damaged.")
    return Candidates(np.arange(len(scores)), scores)
