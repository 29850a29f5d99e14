"""The samplers that change logits, and leave the list of tokens as it is."""

import math
from collections.abc import Sequence

import numpy as np

from llmlab.arrays import Floats
from llmlab.ops.activations import log_softmax
from llmlab.sampling.candidates import Candidates


def logit_bias(candidates: Candidates, biases: Sequence[tuple[int, float]]) -> Candidates:
    """Add an amount to some tokens' logits. An amount of -inf is a ban."""
    ids, amounts = zip(*biases, strict=True)
    return candidates.with_logits(candidates.logits + candidates.spread(ids, amounts))


def guidance(candidates: Candidates, negative_logits: Floats, scale: float) -> Candidates:
    """Go `scale` times as far from what the negative prompt predicts as the real prompt does."""
    allowed = candidates.allowed
    wanted = -allowed.surprises
    unwanted = log_softmax(negative_logits.astype(np.float64))[allowed.ids]
    logits = np.full(len(candidates), -np.inf)
    logits[candidates.logits > -np.inf] = unwanted + scale * (wanted - unwanted)
    return candidates.with_logits(logits)


def penalties(
    candidates: Candidates, recent: Sequence[int], repeat: float, frequency: float, presence: float
) -> Candidates:
    """Push down the tokens that are among the `recent` ones."""
    logits, counts = candidates.logits, candidates.spread(recent, np.ones(len(recent)))
    weakened = np.where(logits > 0, logits / repeat, logits * repeat)  # lower, whatever the sign
    penalised = weakened - counts * frequency - presence
    return candidates.with_logits(np.where(counts > 0, penalised, logits))


def temperature(candidates: Candidates, t: float) -> Candidates:
    """Sharpen the distribution (`t` below 1) or flatten it (above 1). At 0 only the best stays."""
    if t == 0:
        return candidates.best(1)
    # The gaps alone would do for the draw, but a later repeat penalty looks at each logit's sign.
    logits = candidates.logits.astype(np.float64) / t
    return candidates.with_logits(logits) if np.isfinite(logits.max()) else candidates.best(1)


def dynamic_temperature(candidates: Candidates, t: float, reach: float, exponent: float) -> float:
    """A temperature within `reach` of `t`: low where the model is sure, and high where it is not."""
    if len(candidates) == 1:
        return t
    doubt = min(candidates.entropy / math.log(len(candidates)), 1)  # 1 if all are equally likely
    low, high = max(0, t - reach), t + reach
    return low + (high - low) * doubt**exponent
