"""What the samplers need to know about a step, beyond its logits and their settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from llmlab.arrays import Floats


@runtime_checkable
class Vocabulary(Protocol):
    """The part of a tokenizer that the samplers use."""

    @property
    def stop_ids(self) -> frozenset[int]: ...
    @property
    def suppressed_ids(self) -> frozenset[int]: ...
    def __len__(self) -> int: ...
    def __hash__(self) -> int: ...
    def encode(
        self,
        text: str,
        add_special: bool,
        parse_special: bool,
        *,
        on_drop: Callable[[str], None] = ...,
    ) -> list[int]: ...
    def decode(self, ids: Iterable[int], special: bool) -> str: ...


@dataclass(frozen=True, eq=False)
class Scene:
    history: Sequence[int]  # the prompt, then the reply so far
    vocabulary: Vocabulary | None = None
    stop_ids: frozenset[int] | None = None  # None if they are not known
    negative_logits: Floats | None = None  # [vocabulary], after the negative prompt
    mu: float | None = None  # Mirostat's ceiling; None before its first step
    # What the user's own samplers remembered after the step before, by name and count.
    states: Mapping[tuple[str, int], dict[Any, Any]] = field(default_factory=dict)

    def recent(self, count: int) -> Sequence[int]:
        """The last `count` ids, or all of them for -1."""
        return self.history if count < 0 else self.history[max(0, len(self.history) - count) :]

    def dice(self, seed: int | None) -> tuple[float, float]:
        """Two numbers in [0, 1): one for the draw, and one for XTC.

        They depend on the seed and the position alone, so any step can be worked out again.
        """
        for_draw, for_xtc = np.random.default_rng([seed or 0, len(self.history)]).random(2)
        return for_draw, for_xtc

    def generator(self, seed: int | None, stage: tuple[str, int]) -> np.random.Generator:
        """Random numbers for a user's own sampler, which can be had again in the same way."""
        name, count = stage
        return np.random.default_rng([seed or 0, len(self.history), count, *name.encode()])
