"""Elementwise arithmetic: activation functions, softmax, and norms."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from llmlab.arrays import Floats

Activation: TypeAlias = Callable[[Floats], Floats]


def silu(x: Floats) -> Floats:
    """x * sigmoid(x), written with tanh because that cannot overflow."""
    half = 0.5 * x
    return half + half * np.tanh(half)


def gelu(x: Floats) -> Floats:
    """x times the normal distribution's CDF, in the tanh form that GPT-2 and Gemma were trained on."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def sigmoid(x: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def softplus(x: Floats) -> Floats:
    """log(1 + exp(x)): a smooth way to make a number positive."""
    return np.logaddexp(x, np.float32(0))


def squared_relu(x: Floats) -> Floats:
    return np.square(np.maximum(x, 0))


def soft_cap(x: Floats, cap: float | None) -> Floats:
    """Leave small values nearly as they are, and squash large ones so that they never pass `cap`."""
    return cap * np.tanh(x / cap) if cap else x


def softmax(scores: Floats) -> Floats:
    """Scores [..., n] to probabilities that sum to 1 along the last axis."""
    weights = scores - scores.max(axis=-1, keepdims=True)  # the shift prevents overflow
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def log_softmax(scores: Floats) -> Floats:
    """The logarithm of `softmax`, which stays exact for very unlikely entries."""
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    """Keep each token's vector [..., n_embd] at a steady size, however much the layers have added.

    It is scaled to a root mean square of 1, and then each feature is weighted.
    """
    mean_square = np.vecdot(x, x)[..., None] / x.shape[-1]
    return x / np.sqrt(mean_square + epsilon) * weight


def layer_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    """The older norm, which also takes away each vector's mean."""
    return rms_norm(x - x.mean(axis=-1, keepdims=True), weight, epsilon)
