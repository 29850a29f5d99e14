"""Attention for many tokens: two matrix products in tiles, with the softmax between them."""

from typing import Any

import numba
import numpy as np

from llmlab.arrays import Floats
from llmlab.kernels.numba.compiling import F, address, exp, helper, keep_alive, scratch, task
from llmlab.kernels.numba.thread_pool import POOL
from llmlab.kernels.numba.tiles import (
    ROWS,
    TOKENS,
    float_tile,
    scale_tokens,
    transpose,
    whole_tiles,
)
from llmlab.kernels.numpy.attention import Scoring


def attend_prompt(q: Floats, k: Floats, v: Floats, scoring: Scoring) -> Floats:
    """There must be at least `ROWS` tokens."""
    (tokens, heads, width), (kv_heads, positions, value_width) = q.shape, v.shape
    scaled = np.empty((whole_tiles(tokens), heads, width), F)
    scaled[tokens:] = 0
    np.multiply(q, scoring.scale, out=scaled[:tokens])
    out = np.empty((len(scaled), heads, value_width), F)
    POOL.parallel_for(
        _one_head, len(scaled) // TOKENS * heads,
        scaled, out, tokens, positions, heads, heads // kv_heads, width, value_width,
        scoring.window or positions, int(F(scoring.cap or 0).view(np.int32)),
        k, *k.strides[:2], v, *v.strides[:2],
    )  # fmt: skip
    return out[:tokens]


@helper
def _tile_softmax(scores: Any, first: int, window: int, cap: Any) -> Any:
    """In place, down each column of [positions, 32]. Gives what each has yet to be multiplied by."""
    tops, totals = np.full(TOKENS, -np.inf, F), np.zeros(TOKENS, F)
    for i in range(len(scores)):
        for t in range(TOKENS if cap else 0):
            scores[i, t] = cap * np.tanh(scores[i, t] / cap)
        for t in range(TOKENS if i > first or first + TOKENS - i > window else 0):
            scores[i, t] = scores[i, t] if 0 <= first + t - i < window else -np.inf
        for t in range(len(tops)):
            tops[t] = max(tops[t], scores[i, t])
    for i in range(len(scores)):
        for t in range(len(tops)):
            scores[i, t] = exp(scores[i, t] - tops[t])
            totals[t] += scores[i, t]
    return F(1) / totals


@task
def _one_head(given: Any, part: int, parts: int) -> bool:
    """For 32 tokens. The last of them have the most to read, so they go first."""
    q, out, tokens, positions, heads, group, width, value_width, window, cap = numba.carray(
        given, 10
    )
    k, k_head, k_step, v, v_head, v_step = numba.carray(given, 16)[10:]
    tile, head = divmod(parts - 1 - part, heads)
    first = positions - tokens + tile * TOKENS  # the position of the first of them
    end = min(first + TOKENS, positions)
    start = max(0, min(first + 1 - window, end - ROWS))
    keys, values = (
        k + head // group * k_head + start * k_step,
        v + head // group * v_head + start * v_step,
    )
    queries, scores = scratch(width, TOKENS), scratch(end - start, TOKENS)
    mixed, place = scratch(value_width, TOKENS), 4 * (tile * TOKENS * heads + head)

    transpose(q + place * width, 4 * heads * width, TOKENS, width, address(queries), 128)
    for n in range(0, len(scores), ROWS):
        i = min(n, len(scores) - ROWS)  # the last rows overlap, so as not to read past the cache
        float_tile(keys + i * k_step, k_step, 4, width, address(queries), address(scores) + 128 * i)
    inverses = _tile_softmax(scores, first - start, window, np.int32(cap).view(F))
    for i in range(0, value_width, ROWS):
        float_tile(
            values + 4 * i, 4, v_step, len(scores), address(scores), address(mixed) + 128 * i
        )
    scale_tokens(address(mixed), value_width, address(inverses))
    transpose(
        address(mixed), 128, value_width, TOKENS, out + place * value_width, 4 * heads * value_width
    )
    keep_alive((queries, scores, mixed, inverses))
    return True
