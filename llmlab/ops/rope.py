"""Rotary position embedding (RoPE).

A head's features are taken in pairs, and each pair is turned by an angle that grows with the
token's position. The product of a query and a key then depends only on how far apart they are.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from llmlab.arrays import Floats, Ints

Turns: TypeAlias = NDArray[np.complex64]  # [tokens, pairs]: multiplying by e^(i angle) is turning
Layout: TypeAlias = Callable[[Floats, Turns], Floats]  # one of the `rotate_` functions


def frequencies(width: int, base: float) -> Floats:
    """The angle that each pair turns for one position, float64 [width / 2]. The first is 1."""
    return base ** -(np.arange(0, width, 2) / width)


def yarn(plain: Floats, stretch: float, trained_length: int) -> Floats:
    """Stretch a model's positions by slowing its slow pairs, and leaving its fast ones alone.

    A pair is fast if it went round 32 times in the length that was trained on, and slow if not once.
    """
    step = np.log(plain[0] / plain[1])  # each pair is slower than the last by the same ratio
    first, last = np.log(trained_length / (2 * np.pi * np.array([32, 1]))) / step
    first, last = max(np.floor(first), 0), min(np.ceil(last), 2 * len(plain) - 1)
    slowness = np.clip((np.arange(len(plain)) - first) / max(last - first, 0.001), 0, 1)
    return plain * (1 - slowness + slowness / stretch)


def turns_at(positions: Ints, frequencies: Floats) -> Turns:
    return np.exp(1j * np.outer(positions, frequencies)).astype(np.complex64)


def rotate_neighbours(x: Floats, turns: Turns) -> Floats:
    """Turn x [tokens, heads, width], pairing feature 2i with feature 2i + 1."""
    rotated, width = x.copy(), 2 * turns.shape[-1]
    pairs = rotated[..., :width].view(np.complex64)  # two neighbours are one complex number
    pairs *= turns[:, None, :]
    return rotated


def rotate_halves(x: Floats, turns: Turns) -> Floats:
    """The same, pairing feature i with feature i + pairs. Any features after those stay as they are."""
    rotated, half = x.copy(), turns.shape[-1]
    pairs = (x[..., :half] + 1j * x[..., half : 2 * half]) * turns[:, None, :]
    rotated[..., :half], rotated[..., half : 2 * half] = pairs.real, pairs.imag
    return rotated


def rotate_last_neighbours(x: Floats, turns: Turns) -> Floats:
    """Like `rotate_neighbours`, where the features that stay as they are come first."""
    plain, turned = np.split(x, [x.shape[-1] - 2 * turns.shape[-1]], axis=-1)
    return np.concatenate([plain, rotate_neighbours(turned, turns)], axis=-1)


def rotate(layout: Layout, q: Floats, k: Floats, turns: Turns) -> tuple[Floats, Floats]:
    return layout(q, turns), layout(k, turns)
