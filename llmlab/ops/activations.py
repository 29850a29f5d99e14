"""The functions that bend a network, and those that turn scores into probabilities."""

import numpy as np

from llmlab.arrays import Floats


def silu(x: Floats) -> Floats:
    """x * sigmoid(x), written with tanh because that cannot overflow."""
    half = 0.5 * x
    return half + half * np.tanh(half)


def softmax(scores: Floats) -> Floats:
    """Scores [..., n] to probabilities that sum to 1 along the last axis."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))  # the shift prevents overflow
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def log_softmax(scores: Floats) -> Floats:
    """The logarithm of `softmax`, which stays exact for very unlikely entries."""
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
