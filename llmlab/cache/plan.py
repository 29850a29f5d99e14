"""Working out what a cache can reuse, before anything is changed."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class CachePlan:
    shared: int  # leading tokens that the cache and the prompt have in common
    reused: int
    evaluated: int


def plan_reuse(cached: Sequence[int], prompt: Sequence[int]) -> CachePlan:
    """A token's keys and values depend on every token before it, so only a prefix can be reused."""
    shared = common_prefix(cached, prompt)
    # The cache holds no logits, so the prompt's last token always goes through the model.
    reused = min(shared, len(prompt) - 1)
    return CachePlan(shared, reused, evaluated=len(prompt) - reused)


def common_prefix(a: Sequence[object], b: Sequence[object]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:  # the usual case, at the speed of C
        return length
    return next((i for i in range(length) if a[i] != b[i]), length)
