"""All the layers in one call. For a few tokens, calling each kernel from Python takes a fifth of the time.

Its twin is `Block` in `layers/`, on these same kernels.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.kernels.numba.attention import SOME_POSITIONS, attend_few
from llmlab.kernels.numba.compiling import (
    COS_SIN,
    FLOAT,
    FLOATS,
    INTS,
    F,
    array_at,
    helper,
    interruptible,
    kernel,
)
from llmlab.kernels.numba.elementwise import norm_rows, rotated
from llmlab.kernels.numba.matrix import SOME_ROWS, format_of, multiply_by_rows, silu_times
from llmlab.kernels.numba.thread_pool import POOL
from llmlab.kernels.numpy.rope import CosSin, rotate_halves, rotate_neighbours
from llmlab.kernels.plain_layer import Pass, PlainLayer

Q, K, V, OUTPUT, GATE, UP, DOWN = range(7)
ATTENTION_NORM, FEED_FORWARD_NORM, BIASES, Q_NORM, K_NORM = 0, 1, 2, 5, 6
TABLE, TABLES = numba.int64[:, ::1], numba.int64[:, :, ::1]


def fused_layers(layers: Sequence[PlainLayer]) -> Pass | None:
    """None if some part has no fast kernel. The tables hold addresses, so `layers` must stay alive."""
    sizes, own = layers[0].sizes, [v for layer in layers for v in layer.vectors if v is not None]
    if (
        any(layer.sizes != sizes or None in map(format_of, layer.matrices) for layer in layers)
        or not all(vector.dtype == F and vector.flags.c_contiguous for vector in own)
        or sizes.rotate not in (rotate_halves, rotate_neighbours)
        or sizes.head_dim % 16
    ):
        return None
    matrices = np.array(
        [
            [(m.blocks.ctypes.data, *m.blocks.shape, format_of(m)) for m in each.matrices]
            for each in layers
        ]
    )
    vectors = np.array(
        [[0 if v is None else v.ctypes.data for v in each.vectors] for each in layers]
    )

    def run(x: Floats, cos_sin: CosSin, sequences: Ints, _alive: object = layers) -> Floats:
        pairing = (2, 1) if sizes.rotate is rotate_neighbours else (1, cos_sin.shape[1])
        numbers = np.array([POOL.board(), SOME_ROWS, SOME_POSITIONS, *sizes[:3], *pairing])
        x = np.ascontiguousarray(x, F)
        return _layers(
            numbers, x, matrices, vectors, cos_sin, sequences, sizes.scale, sizes.epsilon
        )

    return interruptible(run)


@helper
def _times(board: int, job: int, x: Any, matrix: Any) -> Any:
    blocks = array_at(matrix[0], (matrix[1], matrix[2]), np.uint8)
    return multiply_by_rows(board, job, x, blocks, matrix[3])


@helper
def _add(x: Any, more: Any) -> None:
    for token in range(len(x)):
        for i in range(x.shape[1]):
            x[token, i] += more[token, i]


@helper
def _heads(x: Any, bias: int, norm: int, width: int, epsilon: Any) -> Any:
    """[tokens, heads * width] -> [tokens, heads, width], with any bias and any norm of each head."""
    for token in range(len(x) if bias else 0):
        _add(x[token : token + 1], array_at(bias, (1, x.shape[1]), F))
    rows = x.reshape(-1, width)
    rows = norm_rows(rows, array_at(norm, width, F), epsilon) if norm else rows
    return rows.reshape(len(x), -1, width)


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
        q = _heads(
            _times(board, job, normed, matrix[Q]), vector[BIASES], vector[Q_NORM], width, epsilon
        )
        k = _heads(
            _times(board, job, normed, matrix[K]),
            vector[BIASES + 1],
            vector[K_NORM],
            width,
            epsilon,
        )
        v = _heads(
            _times(board, job, normed, matrix[V]), vector[BIASES + 2], np.int64(0), width, epsilon
        )
        q, k, start = rotated(q, cos_sin, step, apart), rotated(k, cos_sin, step, apart), 0
        for own in sequences:
            end = start + own[0]
            keys = _appended(own[2 + 2 * layer], own[1], k[start:end])
            values = _appended(own[3 + 2 * layer], own[1], v[start:end])
            _copy(
                mixed[start:end],
                attend_few(board, attention_job, q[start:end], keys, values, scale, 0, F(0)),
            )
            start = end
        _add(x, _times(board, job, mixed.reshape(len(x), -1), matrix[OUTPUT]))
        normed = norm_rows(x, array_at(vector[FEED_FORWARD_NORM], x.shape[1], F), epsilon)
        gate, up = _times(board, job, normed, matrix[GATE]), _times(board, job, normed, matrix[UP])
        _add(x, _times(board, job, silu_times(gate, up), matrix[DOWN]))
    return x
