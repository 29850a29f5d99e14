"""Rotary position embedding (RoPE).

A head's features are taken in pairs, and each pair is rotated by an angle that grows with the
token's position. The product of a query and a key then depends only on how far apart they are.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from llmlab.arrays import Floats, Ints

# [tokens, pairs]: cos(angle) + i sin(angle). Multiplying by that number rotates a pair by the angle.
CosSin: TypeAlias = NDArray[np.complex64]
Rotate: TypeAlias = Callable[[Floats, CosSin], Floats]  # one of the `rotate_` functions


def frequencies(rope_dim: int, base: float) -> Floats:
    """Each pair's angle for one position, in radians: float64 [rope_dim / 2]. The first is 1."""
    return base ** -(np.arange(0, rope_dim, 2) / rope_dim)


def yarn(
    plain: Floats,
    factor: float,
    trained_length: int,
    turns: tuple[float, float] = (32, 1),
    is_rounded: bool = True,
) -> Floats:
    """YaRN's frequencies, for a context `factor` times longer: only the slow pairs are slowed.

    A pair is fast if it went round 32 times in the length that was trained on, and slow if not once.
    """
    step = np.log(plain[0] / plain[1])  # each pair is slower than the last by the same ratio
    first, last = np.log(trained_length / (2 * np.pi * np.array(turns))) / step
    first, last = (np.floor(first), np.ceil(last)) if is_rounded else (first, last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowness = np.clip((np.arange(len(plain)) - first) / max(last - first, 0.001), 0, 1)
    return plain * (1 - slowness + slowness / factor)


def cos_sin_at(positions: Ints, frequencies: Floats) -> CosSin:
    return np.exp(1j * np.outer(positions, frequencies)).astype(np.complex64)


def rotate_neighbours(x: Floats, cos_sin: CosSin) -> Floats:
    """Rotate x [tokens, heads, head_dim], pairing feature 2i with feature 2i + 1."""
    rotated, rope_dim = x.copy(), 2 * cos_sin.shape[-1]
    pairs = rotated[..., :rope_dim].view(np.complex64)  # two neighbours are one complex number
    pairs *= cos_sin[:, None, :]
    return rotated


def rotate_halves(x: Floats, cos_sin: CosSin) -> Floats:
    """The same, pairing feature i with feature i + pairs. llama.cpp calls this layout NeoX."""
    rotated, half = x.copy(), cos_sin.shape[-1]
    pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * cos_sin[:, None, :]
    rotated[..., :half], rotated[..., half : 2 * half] = pairs.real, pairs.imag
    return rotated


def rotate_last_neighbours(x: Floats, cos_sin: CosSin) -> Floats:
    """Like `rotate_neighbours`, but on the last features of each head, and not the first."""
    plain, last = np.split(x, [x.shape[-1] - 2 * cos_sin.shape[-1]], axis=-1)
    return np.concatenate([plain, rotate_neighbours(last, cos_sin)], axis=-1)


def rotate_both(rotate: Rotate, q: Floats, k: Floats, cos_sin: CosSin) -> tuple[Floats, Floats]:
    return rotate(q, cos_sin), rotate(k, cos_sin)
