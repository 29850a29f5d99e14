"""The samplers. Each is a pure function: it takes the candidate tokens, and gives fewer, or new scores."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from llmlab.arrays import Bools, Floats, Ints
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.sampling.candidates import Candidates, Vocabulary

# A breaker is text, such as a newline, that ends a repeat for DRY. Given a token in which one may
# start, this gives the id sequences that would finish it: () if the token holds a whole breaker.
Tails: TypeAlias = Callable[[int], set[tuple[int, ...]]]
FLOAT32_MAX = float(np.finfo(np.float32).max)
MIROSTAT_FIT = 100  # how many of the best tokens Mirostat 1 fits Zipf's law to


def grammar(candidates: Candidates, allowed: Bools) -> Candidates:
    """Keep the tokens that a grammar allows. `allowed` has a flag for each token of the vocabulary."""
    if len(candidates) < len(allowed):
        return candidates.where(allowed[candidates.ids])
    ids = allowed.nonzero()[0]  # in the whole vocabulary, a token's place is its id
    return Candidates(ids, candidates.logits.take(ids))


def top_k(candidates: Candidates, k: int) -> Candidates:
    """Keep the `k` likeliest tokens."""
    return candidates.best(k)


def top_p(candidates: Candidates, p: float, min_keep: int = 0) -> Candidates:
    """Keep the fewest likeliest tokens that together have a probability of `p`."""
    ranked = candidates.best()
    still_short = int(np.searchsorted(np.cumsum(ranked.probabilities), p))
    return ranked.where(slice(max(still_short + 1, min_keep)))  # the one that reaches p stays too


def min_p(candidates: Candidates, p: float, min_keep: int = 0) -> Candidates:
    """Keep the tokens that are at least `p` times as likely as the best one."""
    floor = candidates.logits.max() + np.log(p)  # a ratio of probabilities is a gap in logits
    kept = candidates.where(candidates.logits >= floor)
    return kept if len(kept) >= min_keep else candidates.best(min_keep)


def top_n_sigma(candidates: Candidates, n: float) -> Candidates:
    """Ban the tokens whose logits are more than `n` standard deviations below the best."""
    floor = candidates.logits.max() - n * candidates.allowed.logits.std(dtype=np.float64)
    return candidates.with_logits(np.where(candidates.logits >= floor, candidates.logits, -np.inf))


def typical(candidates: Candidates, p: float, min_keep: int = 0) -> Candidates:
    """Locally typical sampling: like top-p, but rank by how near a token's surprise is to the entropy.

    So even the best token is removed if it is too predictable.
    """
    oddness = np.abs(candidates.surprises - candidates.entropy)
    ranked = candidates.where(np.argsort(oddness, kind="stable"))
    still_short = int(np.searchsorted(np.cumsum(ranked.probabilities), p, side="right"))
    return ranked.where(slice(max(still_short + 1, min_keep)))


def tail_free(candidates: Candidates, z: float, min_keep: int = 0) -> Candidates:
    """Tail-free sampling: cut the sorted probabilities where their |second differences| reach a share `z`."""
    ranked = candidates.best()
    bends = np.abs(np.diff(ranked.probabilities, n=2))  # [n - 2]
    if bends.sum() < 1e-6:  # a straight line, give or take rounding, has no tail
        return ranked
    past = np.flatnonzero(np.cumsum(bends) / bends.sum() > z)
    past = past[past >= max(min_keep, 1)]
    return ranked.where(slice(past[0])) if len(past) else ranked


def xtc(candidates: Candidates, threshold: float, min_keep: int = 0) -> Candidates:
    """Exclude the top choices: of the tokens at `threshold` or above, only the weakest stays."""
    ranked = candidates.best()
    removed = int((ranked.probabilities >= threshold).sum()) - 1
    if removed < 1 or len(ranked) - removed < min_keep:
        return ranked
    return ranked.where(slice(removed, None))


def logit_bias(candidates: Candidates, biases: Sequence[tuple[int, float]]) -> Candidates:
    """Add an amount to some tokens' logits. An amount of -inf is a ban."""
    ids, amounts = zip(*biases, strict=True)
    return candidates.with_logits(candidates.logits + candidates.spread(ids, amounts))


def guidance(candidates: Candidates, negative_logits: Floats, scale: float) -> Candidates:
    """Classifier-free guidance: stretch the gap from the negative prompt's log-probabilities by `scale`."""
    allowed = candidates.allowed
    wanted = -allowed.surprises
    unwanted = log_softmax(negative_logits.astype(np.float64))[allowed.ids]
    logits = np.full(len(candidates), -np.inf)
    logits[candidates.logits > -np.inf] = unwanted + scale * (wanted - unwanted)
    return candidates.with_logits(logits)


def penalties(
    candidates: Candidates, recent: Sequence[int], repeat: float, frequency: float, presence: float
) -> Candidates:
    """Lower the logits of the `recent` tokens by the repeat, frequency and presence penalties."""
    logits, counts = candidates.logits, candidates.spread(recent, np.ones(len(recent)))
    weakened = np.where(logits > 0, logits / repeat, logits * repeat)  # lower, whatever the sign
    penalised = weakened - counts * frequency - presence
    return candidates.with_logits(np.where(counts > 0, penalised, logits))


def temperature(candidates: Candidates, t: float) -> Candidates:
    """Sharpen the distribution (`t` below 1) or flatten it (above 1). At 0 only the best stays."""
    if t == 0:
        return candidates.best(1)
    # The best logit is not subtracted first, since a later repeat penalty looks at the signs.
    logits = candidates.logits.astype(np.float64) / t
    return candidates.with_logits(logits) if np.isfinite(logits.max()) else candidates.best(1)


def dynamic_temperature(candidates: Candidates, t: float, reach: float, exponent: float) -> float:
    """A temperature within `reach` of `t`: low where the model is sure, and high where it is not."""
    if len(candidates) == 1:
        return t
    doubt = min(candidates.entropy / math.log(len(candidates)), 1)  # 1 if all are equally likely
    low, high = max(0, t - reach), t + reach
    return low + (high - low) * doubt**exponent


def dry(
    candidates: Candidates,
    recent: Sequence[int],
    multiplier: float,
    base: float,
    allowed: int,
    tails: Tails,
) -> Candidates:
    """DRY, "don't repeat yourself", penalises a repeated sequence, and not just a repeated token.

    A token that would extend a repeat of n tokens loses multiplier * base ** (n - allowed).
    """
    finite = allowed + (int(math.log(FLOAT32_MAX, base)) if base > 1 else 0)
    lengths = repeat_lengths(np.array(recent), min(since_breaker(recent, tails), finite))
    longest: dict[int, int] = {}
    for id, n in zip(recent[1:], lengths[1:].tolist(), strict=True):
        if n >= allowed and () not in tails(id):
            longest[id] = max(n, longest.get(id, 0))
    losses = [multiplier * base ** (n - allowed) for n in longest.values()]
    return candidates.with_logits(candidates.logits - candidates.spread(list(longest), losses))


def repeat_lengths(recent: Ints, most: int) -> Ints:
    """For each position, how many tokens just before it match the end of `recent`, up to `most`."""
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
    """The `Tails` function for these breakers. They are text, so without a vocabulary there are none."""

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


def adaptive_p(candidates: Candidates, target: float) -> Candidates:
    """Favour the tokens whose probability is near `target`, and so not always the likeliest."""
    distance = np.abs(candidates.probabilities - target) / 0.3
    logits = 5 - 10 * distance**2 / (1 + distance)  # a round peak, with straight sides
    return candidates.with_logits(np.where(candidates.logits == -np.inf, -np.inf, logits))


def mirostat_1(candidates: Candidates, mu: float) -> Candidates:
    """Top-k, with the k that would give a surprise of `mu` if the tokens followed Zipf's law."""
    head = candidates.allowed.best(MIROSTAT_FIT).logits.astype(np.float64)
    # By that law, probability falls as rank ** -s. Fit s to the gaps between neighbours.
    rank_gaps, logit_gaps = np.diff(np.log(np.arange(1, len(head) + 1))), -np.diff(head)
    with np.errstate(all="ignore"):
        s = (rank_gaps @ logit_gaps) / (rank_gaps @ rank_gaps)
        k = ((s - 1) * np.exp2(mu) / (1 - len(candidates) ** (1 - s))) ** (1 / s)
    return candidates.best(int(np.clip(np.nan_to_num(k, nan=1), 1, len(candidates))))


def mirostat_2(candidates: Candidates, mu: float) -> Candidates:
    """Keep the tokens whose surprise is at most `mu` bits, or else the best one."""
    return candidates.best(max(1, int((candidates.surprises <= mu * math.log(2)).sum())))


def next_mu(mu: float, chance: float, tau: float, eta: float) -> float:
    """Update `mu`, Mirostat's ceiling on surprise, so as to hold the mean surprise at `tau` bits.

    After a token that was more surprising than `tau`, the ceiling comes down. Otherwise it goes up.
    """
    if chance == 0:  # the token was forced, and says nothing about the ceiling
        return mu
    return mu - eta * (-math.log2(chance) - tau)
