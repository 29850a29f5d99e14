"""Norms keep each token's vector at a steady size, however much the layers have added to it."""

import numpy as np

from llmlab.arrays import Floats


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    """Scale each vector [..., width] to a root mean square of 1, then weight each feature."""
    mean_square = np.vecdot(x, x)[..., None] / x.shape[-1]
    return x / np.sqrt(mean_square + epsilon) * weight


def layer_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    """The older norm, which also takes away each vector's mean."""
    return rms_norm(x - x.mean(axis=-1, keepdims=True), weight, epsilon)
