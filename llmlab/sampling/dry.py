"""DRY, "don't repeat yourself": a penalty on repeating a sequence, not just a token."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from llmlab.arrays import Ints
from llmlab.sampling.candidates import Candidates
from llmlab.sampling.scene import Vocabulary

# For a token in which a breaker may start, the ids that would finish it. () if it is all there.
Tails: TypeAlias = Callable[[int], set[tuple[int, ...]]]

LARGEST = float(np.finfo(np.float32).max)


def dry(
    candidates: Candidates,
    recent: Sequence[int],
    multiplier: float,
    base: float,
    allowed: int,
    tails: Tails,
) -> Candidates:
    """A token that would extend a repeat of n tokens loses multiplier * base ** (n - allowed)."""
    finite = allowed + (int(math.log(LARGEST, base)) if base > 1 else 0)
    lengths = repeat_lengths(np.array(recent), min(since_breaker(recent, tails), finite))
    longest: dict[int, int] = {}
    for id, n in zip(recent[1:], lengths[1:].tolist(), strict=True):
        if n >= allowed and () not in tails(id):
            longest[id] = max(n, longest.get(id, 0))
    losses = [multiplier * base ** (n - allowed) for n in longest.values()]
    return candidates.with_logits(candidates.logits - candidates.spread(list(longest), losses))


def repeat_lengths(recent: Ints, most: int) -> Ints:
    """For each place, how many of the tokens just before it are the same as the latest ones."""
    lengths, places = np.zeros(len(recent), int), np.arange(len(recent))
    for n in range(1, most + 1):
        places = places[places >= n]
        places = places[recent[places - n] == recent[-n]]
        if not len(places):
            break
        lengths[places] = n
    return lengths


def since_breaker(recent: Sequence[int], tails: Tails) -> int:
    """How many tokens follow the latest breaker. A repeat cannot reach back past one."""
    for start in range(len(recent), 0, -1):
        ends = [t for t in tails(recent[start - 1]) if tuple(recent[start : start + len(t)]) == t]
        if ends:
            return len(recent) - start - max(map(len, ends))
    return len(recent)


@lru_cache(maxsize=4)
def breaker_tails(vocabulary: Vocabulary | None, breakers: tuple[str, ...]) -> Tails:
    """Breakers are text, so without a vocabulary there are none."""

    @lru_cache(maxsize=2**16)
    def tails(id: int) -> set[tuple[int, ...]]:
        if vocabulary is None:
            return set()
        text = vocabulary.decode([id], special=True)
        if any(breaker in text for breaker in breakers):
            return {()}
        rests = {b[cut:] for b in breakers for cut in range(1, len(b)) if text.endswith(b[:cut])}
        return {tuple(vocabulary.encode(rest, False, False)) for rest in rests}

    return tails
