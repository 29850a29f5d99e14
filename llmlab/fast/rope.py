"""RoPE on queries and keys in one call."""

from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.fast.addresses import F
from llmlab.fast.compiling import INT, STRIDED, TURNS, helper, kernel
from llmlab.ops.rope import Layout, Turns, rotate_halves, rotate_neighbours

FEW = 12  # tokens. With more, the cost of calling numpy no longer matters


def rotate(layout: Layout, q: Floats, k: Floats, turns: Turns) -> tuple[Floats, Floats]:
    if len(q) <= FEW and layout is rotate_neighbours:
        return _rotate_both(q, k, turns, 2, 1)
    if len(q) <= FEW and layout is rotate_halves:
        return _rotate_both(q, k, turns, 1, turns.shape[1])
    return layout(q, turns), layout(k, turns)


@helper
def _rotate(x: Any, turns: Any, step: int, apart: int) -> Any:
    """Pair i is the feature i * step, with the one that is `apart` after it."""
    out = np.empty(x.shape, F)
    for token in range(x.shape[0]):
        for head in range(x.shape[1]):
            before, after = x[token, head], out[token, head]
            for still in range(2 * turns.shape[1], len(after)):
                after[still] = before[still]
            for pair in range(turns.shape[1]):
                i, turn = np.uint64(pair * step), turns[token, pair]
                j = i + np.uint64(apart)  # unsigned, so that numba need not allow for x[-1]
                after[i] = before[i] * turn.real - before[j] * turn.imag
                after[j] = before[i] * turn.imag + before[j] * turn.real
    return out


@kernel(STRIDED, STRIDED, TURNS, INT, INT)
def _rotate_both(q: Any, k: Any, turns: Any, step: int, apart: int) -> Any:
    return _rotate(q, turns, step, apart), _rotate(k, turns, step, apart)
