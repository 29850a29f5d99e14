"""Attention. For prefill it is two tiled matrix products, with the softmax between them.

For decode the cost is reading the KV cache, so the threads share out its positions.
"""

from typing import Any

import numba
import numpy as np

from llmlab.arrays import Floats
from llmlab.kernels.numba.by_tiles import (
    ROWS,
    TOKENS,
    float_tile,
    scale_tokens,
    transpose,
    whole_tiles,
)
from llmlab.kernels.numba.compiling import (
    FLOAT,
    INT,
    STRIDED,
    F,
    address,
    array_at,
    exp,
    helper,
    instructions,
    keep_alive,
    kernel,
    scratch,
    task,
)
from llmlab.kernels.numba.thread_pool import POOL, parallel_for
from llmlab.kernels.numba.vectors import F32, Memory, Total, loop
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.attention import attend as numpy_attend


def attend_prompt(q: Floats, k: Floats, v: Floats, scoring: Scoring) -> Floats:
    """Attention for prefill, a head and 32 tokens at a time. There must be at least `ROWS` tokens."""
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
    """Masked softmax down each column of [positions, 32], in place but undivided. Gives 1 / each sum."""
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
    """One head's attention for a tile of 32 tokens. Later tiles have more to read, so they go first."""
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


FEW = 8  # tokens. With more, tiles are quicker
PART_POSITIONS, MOST_PARTS = 24, 16


def attend(q: Floats, k: Floats, v: Floats, scoring: Scoring) -> Floats:
    """Causal attention, as in `kernels/numpy/attention.py`, which takes the shapes that do not fit."""
    if (
        (q.shape[2] | v.shape[2]) % 16
        or q.shape[1] % len(k)
        or scoring.sinks
        or not k.strides[2] == v.strides[2] == 4
    ):
        return numpy_attend(q, k, v, scoring)
    if len(q) > FEW:
        return attend_prompt(q, k, v, scoring)
    window, cap = scoring.window or 0, scoring.cap or 0.0
    return attend_few(POOL.board(), SOME_POSITIONS, q, k, v, scoring.scale, window, cap)


@instructions(numba.float32)
def _dot(code: Any, a: Any, b: Any, width: Any) -> Any:
    total = Total(code, F32, 16)
    with loop(code, width, 16) as index:
        left, right = (Memory.at(code, start).skip(index, 64).read(F32, 16) for start in (a, b))
        total.add(left * right)
    return total.vector.sum()


@instructions(numba.void)
def _add_scaled(code: Any, total: Any, values: Any, weight: Any, width: Any) -> None:
    """total += values * weight"""
    scale = Memory.at(code, weight).read(F32, 1)
    with loop(code, width, 16) as index:
        into, added = (Memory.at(code, start).skip(index, 64) for start in (total, values))
        into.write(into.read(F32, 16) + added.read(F32, 16) * scale)


@helper
def _unfinished_softmax(scores: Any, cap: Any) -> tuple[Any, Any]:
    """Replace the scores with exp(score - maximum). Gives the maximum, and the sum to divide by."""
    top, total = F(-np.inf), F(0)
    for i in range(len(scores)):
        if cap:
            scores[i] = cap * np.tanh(scores[i] / cap)
        top = max(top, scores[i])
    for i in range(len(scores)):
        scores[i] = exp(scores[i] - top)
        total += scores[i]
    return top, total


@task
def _some_positions(given: Any, part: int, parts: int) -> bool:
    """One token's attention over a part of the KV cache. `_merge` finishes the softmax."""
    q, heads, group, width, value_width, positions, cap, mixed, tops_at = numba.carray(given, 9)
    k, k_step, k_head, v, v_step, v_head = numba.carray(given, 15)[9:]
    start, end = positions * part // parts, positions * (part + 1) // parts
    scores, tops = np.empty((heads, end - start), F), array_at(tops_at, (parts, heads, 2), F)[part]
    for i in range(end - start):
        for kv in range(heads // group):
            key = k + (start + i) * k_step + kv * k_head
            for head in range(kv * group, (kv + 1) * group):
                scores[head, i] = _dot(q + 4 * head * width, key, width)
    for head in range(heads):
        tops[head, 0], tops[head, 1] = _unfinished_softmax(scores[head], np.int32(cap).view(F))
    for i in range(end - start):
        for kv in range(heads // group):
            value = v + (start + i) * v_step + kv * v_head
            for head in range(kv * group, (kv + 1) * group):
                total = mixed + 4 * (part * heads + head) * value_width
                _add_scaled(
                    total, value, address(scores) + 4 * (head * (end - start) + i), value_width
                )
    keep_alive(scores)
    return True


SOME_POSITIONS = _some_positions.address


@helper
def _merge(mixed: Any, tops: Any, out: Any) -> None:
    """Finish the softmax: bring each part's weighted sum to the scale of the best score of all."""
    parts, heads, width = mixed.shape
    for head in range(heads):
        top, total = F(-np.inf), F(0)
        for part in range(parts):
            top = max(top, tops[part, head, 0])
        for part in range(parts):
            tops[part, head, 0] = exp(tops[part, head, 0] - top)
            total += tops[part, head, 0] * tops[part, head, 1]
        for part in range(parts):
            weight = tops[part, head, 0] / total
            for i in range(width):
                out[head, i] += weight * mixed[part, head, i]


@kernel(INT, INT, STRIDED, STRIDED, STRIDED, FLOAT, INT, FLOAT)
def attend_few(
    board: int, job: int, q: Any, k: Any, v: Any, scale: Any, window: int, cap: Any
) -> Any:
    (tokens, heads, width), (kv_heads, positions, value_width) = q.shape, v.shape
    out, scaled = np.zeros((tokens, heads, value_width), F), np.empty((heads, width), F)
    for token in range(tokens):
        end = positions - tokens + token + 1
        start = max(0, end - window) if window else 0
        parts = min(1 + (end - start) // PART_POSITIONS, MOST_PARTS)
        mixed, tops = np.zeros((parts, heads, value_width), F), np.empty((parts, heads, 2), F)
        for head in range(heads):
            for i in range(width):
                scaled[head, i] = q[token, head, i] * scale
        arguments = (
            address(scaled), heads, heads // kv_heads, width, value_width, end - start,
            np.int64(F(cap).view(np.int32)), address(mixed), address(tops),
            address(k) + start * k.strides[1], k.strides[1], k.strides[0],
            address(v) + start * v.strides[1], v.strides[1], v.strides[0],
        )  # fmt: skip
        parallel_for(board, job, np.array(arguments), parts)
        _merge(mixed, tops, out[token])
    keep_alive(scaled)
    return out
