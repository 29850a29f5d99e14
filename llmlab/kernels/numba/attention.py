"""Attention for a few tokens, where the cost is reading the cache. Threads share out the positions."""

from typing import Any

import numba
import numpy as np

from llmlab.arrays import Floats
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
    task,
)
from llmlab.kernels.numba.prompt_attention import attend_prompt
from llmlab.kernels.numba.thread_pool import POOL, parallel_for
from llmlab.kernels.numba.vectors import F32, Memory, Total, loop
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.attention import attend as numpy_attend

FEW = 8  # tokens. With more, tiles are quicker
PART_POSITIONS, MOST_PARTS = 24, 16


def attend(q: Floats, k: Floats, v: Floats, scoring: Scoring) -> Floats:
    """As in `kernels/numpy/attention.py`."""
    if (
        (q.shape[2] | v.shape[2]) % 16
        or q.shape[1] % len(k)
        or not k.strides[2] == v.strides[2] == 4
    ):
        return numpy_attend(q, k, v, scoring)
    if len(q) > FEW:
        return attend_prompt(q, k, v, scoring)
    window, cap = scoring.window or 0, scoring.cap or 0.0
    return _attend(POOL.board(), SOME_POSITIONS, q, k, v, scoring.scale, window, cap)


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
    """In place. Gives the best score, and the sum that the weights have yet to be divided by."""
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
    """One token's heads read some of the positions. The softmax is left unfinished, to be merged."""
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
def _attend(board: int, job: int, q: Any, k: Any, v: Any, scale: Any, window: int, cap: Any) -> Any:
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
