"""Rotary position embedding (RoPE).

A head's features are taken in pairs, and each pair is turned by an angle that grows with the
token's position. The product of a query and a key then depends only on how far apart they are.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from llmlab.arrays import Floats, Ints

Turns: TypeAlias = NDArray[np.complex64]  # [tokens, pairs]: multiplying by e^(i angle) is turning


def frequencies(width: int, base: float) -> Floats:
    """The angle that each pair turns for one position, float64 [width / 2]. The first is 1."""
    return base ** -(np.arange(0, width, 2) / width)


def turns_at(positions: Ints, frequencies: Floats) -> Turns:
    return np.exp(1j * np.outer(positions, frequencies)).astype(np.complex64)


def rotate_neighbours(x: Floats, turns: Turns) -> Floats:
    """Turn x [tokens, heads, width], pairing feature 2i with feature 2i + 1."""
    rotated, width = x.copy(), 2 * turns.shape[-1]
    pairs = rotated[..., :width].view(np.complex64)  # two neighbours are one complex number
    pairs *= turns[:, None, :]
    return rotated
