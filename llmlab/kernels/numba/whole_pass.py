"""All the layers in one call. For a few tokens, calling each kernel from Python takes a fifth of the time.

Its twin is `Block` in `layers/`, on these same kernels.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.kernels.numba.attention import SOME_POSITIONS, attend_few
from llmlab.kernels.numba.by_rows import ROWS, SOME_ROWS, multiply_by_rows
from llmlab.kernels.numba.compiling import (
    COS_SIN,
    FLOAT,
    FLOATS,
    INTS,
    TABLE,
    F,
    array_at,
    helper,
    interruptible,
    kernel,
)
from llmlab.kernels.numba.elementwise import norm_rows, rotated
from llmlab.kernels.numba.matrix import described
from llmlab.kernels.numba.thread_pool import POOL
from llmlab.kernels.numpy.rope import CosSin, rotate_halves, rotate_neighbours
from llmlab.kernels.plain_layer import Pass, PlainLayer

Q, K, V, OUTPUT, GATE, UP, DOWN = range(7)
ATTENTION_NORM, FEED_FORWARD_NORM, BIASES, Q_NORM, K_NORM = 0, 1, 2, 5, 6
TABLES = numba.int64[:, :, ::1]


def fused_layers(layers: Sequence[PlainLayer]) -> Pass | None:
    """None if some part has no fast kernel. The tables hold addresses, so `layers` must stay alive."""
    sizes, own = layers[0].sizes, [v for layer in layers for v in layer.vectors if v is not None]
    if (
        any(layer.sizes != sizes or None in map(described, layer.matrices) for layer in layers)
        or not all(vector.dtype == F and vector.flags.c_contiguous for vector in own)
        or sizes.rotate not in (rotate_halves, rotate_neighbours)
        or sizes.head_dim % 16
        or not all(_fits(layer, layers[0].matrices[Q].inputs) for layer in layers)
    ):
        return None
    matrices = np.array([list(map(described, each.matrices)) for each in layers])
    vectors = np.array(
        [[0 if v is None else v.ctypes.data for v in each.vectors] for each in layers]
    )

    def run(x: Floats, cos_sin: CosSin, sequences: Ints, _alive: object = layers) -> Floats:
        pairing = (2, 1) if sizes.rotate is rotate_neighbours else (1, cos_sin.shape[1])
        numbers = np.array([POOL.board(), SOME_ROWS, SOME_POSITIONS, *sizes[:3], *pairing])
        x = np.ascontiguousarray(x, F).reshape(len(x), layers[0].matrices[Q].inputs)
        return _layers(
            numbers, x, matrices, vectors, cos_sin, sequences, sizes.scale, sizes.epsilon
        )

    return interruptible(run)


def _fits(layer: PlainLayer, width: int) -> bool:
    """Compiled code checks no bounds, and a user may have put in a part of any shape."""
    heads, kv_heads, head_dim = layer.sizes[:3]
    q, kv, hidden = heads * head_dim, kv_heads * head_dim, layer.matrices[DOWN].inputs
    shapes = [
        (q, width),
        (kv, width),
        (kv, width),
        (width, q),
        (hidden, width),
        (hidden, width),
        (width, hidden),
    ]
    lengths = zip(layer.vectors, (width, width, q, kv, kv, head_dim, head_dim), strict=True)
    return [matrix.shape for matrix in layer.matrices] == shapes and all(
        vector is None or vector.shape == (length,) for vector, length in lengths
    )


@helper
def _add(x: Any, more: Any) -> None:
    flat = x.reshape(-1)
    for i in range(len(flat)):
        flat[i] += more[i]


@helper
def _heads(flat: Any, tokens: int, bias: int, norm: int, width: int, epsilon: Any) -> Any:
    """A product as [tokens, heads, width], with any bias and any norm of each head."""
    size = len(flat) // tokens
    for token in range(tokens if bias else 0):
        _add(flat[token * size :][:size], array_at(bias, size, F))
    rows = flat.reshape(-1, width)
    rows = norm_rows(rows, array_at(norm, width, F), epsilon) if norm else rows
    return rows.reshape(tokens, -1, width)


@helper
def _appended(at: int, length: int, new: Any) -> Any:
    """Write a cache's new rows, and give all of them as [kv heads, positions, width]."""
    tokens, heads, width = new.shape
    cache = array_at(at, (length + tokens, heads, width), F)
    _copy(cache[length:], new)
    return cache.transpose((1, 0, 2))


@helper
def _copy(target: Any, source: Any) -> None:
    flat, given = target.reshape(-1), source.reshape(-1)
    for i in range(len(flat)):
        flat[i] = given[i]


@kernel(INTS, FLOATS[2], TABLES, TABLE, COS_SIN, TABLE, FLOAT, FLOAT)
def _layers(
    numbers: Any,
    given: Any,
    matrices: Any,
    vectors: Any,
    cos_sin: Any,
    sequences: Any,
    scale: Any,
    epsilon: Any,
) -> Any:
    board, job, attention_job, heads, _, width, step, apart = numbers
    x, mixed = given.copy(), np.empty((len(given), heads, width), F)
    for layer in range(len(matrices)):
        matrix, vector = matrices[layer], vectors[layer]
        normed = norm_rows(x, array_at(vector[ATTENTION_NORM], x.shape[1], F), epsilon)
        qkv, tokens = multiply_by_rows(board, job, normed, matrix[Q:OUTPUT], 0), len(x)
        k_at, v_at = tokens * matrix[Q, ROWS], len(qkv) - tokens * matrix[V, ROWS]
        q = _heads(qkv[:k_at], tokens, vector[BIASES], vector[Q_NORM], width, epsilon)
        k = _heads(qkv[k_at:v_at], tokens, vector[BIASES + 1], vector[K_NORM], width, epsilon)
        v = _heads(qkv[v_at:], tokens, vector[BIASES + 2], np.int64(0), width, epsilon)
        q, k, start = rotated(q, cos_sin, step, apart), rotated(k, cos_sin, step, apart), 0
        for own in sequences:
            end, length, caches = start + own[0], own[1], own[2:]
            keys = _appended(caches[2 * layer], length, k[start:end])
            values = _appended(caches[2 * layer + 1], length, v[start:end])
            _copy(
                mixed[start:end],
                attend_few(board, attention_job, q[start:end], keys, values, scale, 0, F(0)),
            )
            start = end
        _add(x, multiply_by_rows(board, job, mixed.reshape(tokens, -1), matrix[OUTPUT:GATE], 0))
        normed = norm_rows(x, array_at(vector[FEED_FORWARD_NORM], x.shape[1], F), epsilon)
        both = multiply_by_rows(board, job, normed, matrix[GATE:DOWN], 1)
        gated = both[: len(both) // 2].reshape(tokens, -1)
        _add(x, multiply_by_rows(board, job, gated, matrix[DOWN:], 0))
    return x
