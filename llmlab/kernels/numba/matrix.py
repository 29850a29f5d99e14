"""Multiplying by a matrix, straight from the blocks in the mapped file."""

from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.kernels.numba.by_rows import SOME_ROWS, multiply_by_rows
from llmlab.kernels.numba.by_tiles import multiply_by_tiles
from llmlab.kernels.numba.compiling import BLOCKS, FLOATS, INT, THREE, WRITABLE, F, exp, kernel
from llmlab.kernels.numba.formats import NUMBERS
from llmlab.kernels.numba.thread_pool import POOL
from llmlab.kernels.numpy.matrix import Matrix
from llmlab.kernels.numpy.matrix import matmul as numpy_matmul

FEW = 12  # tokens. With more, tiles are quicker, even part empty


def _format(matrix: Matrix) -> int | None:
    """None if there is no kernel for it."""
    fits = matrix.inputs % 32 == 0 and matrix.blocks.flags.c_contiguous
    return NUMBERS.get(matrix.type) if fits else None


def matmul(x: Floats, matrix: Matrix) -> Floats:
    """[tokens, inputs] -> [tokens, outputs]"""
    if (format := _format(matrix)) is None:
        return numpy_matmul(x, matrix)
    if len(x) > FEW:
        return multiply_by_tiles(x, matrix, format)
    return multiply_by_rows(
        POOL.board(), SOME_ROWS, np.ascontiguousarray(x, F), matrix.blocks, format
    )


def fused_qkv(x: Floats, q: Matrix, k: Matrix, v: Matrix) -> tuple[Floats, Floats, Floats]:
    formats = (_format(q), _format(k), _format(v))
    if len(x) > FEW or None in formats:
        return matmul(x, q), matmul(x, k), matmul(x, v)
    x = np.ascontiguousarray(x, F)
    return _multiply_three(POOL.board(), SOME_ROWS, x, q.blocks, k.blocks, v.blocks, formats)


def fused_swiglu(x: Floats, gate: Matrix, up: Matrix, down: Matrix) -> Floats:
    formats = (_format(gate), _format(up), _format(down))
    if len(x) > FEW or None in formats:
        return matmul(_silu_times(matmul(x, gate), matmul(x, up)), down)
    x = np.ascontiguousarray(x, F)
    return _swiglu(POOL.board(), SOME_ROWS, x, gate.blocks, up.blocks, down.blocks, formats)


@kernel(INT, INT, FLOATS[2], BLOCKS, BLOCKS, BLOCKS, THREE)
def _multiply_three(board: int, job: int, x: Any, q: Any, k: Any, v: Any, formats: Any) -> Any:
    return (
        multiply_by_rows(board, job, x, q, formats[0]),
        multiply_by_rows(board, job, x, k, formats[1]),
        multiply_by_rows(board, job, x, v, formats[2]),
    )


@kernel(WRITABLE, FLOATS[2])
def _silu_times(gate: Any, up: Any) -> Any:
    """In place."""
    for token in range(len(gate)):
        for i in range(gate.shape[1]):
            gate[token, i] *= up[token, i] / (F(1) + exp(-gate[token, i]))
    return gate


@kernel(INT, INT, FLOATS[2], BLOCKS, BLOCKS, BLOCKS, THREE)
def _swiglu(board: int, job: int, x: Any, gate: Any, up: Any, down: Any, formats: Any) -> Any:
    gates, ups = (
        multiply_by_rows(board, job, x, gate, formats[0]),
        multiply_by_rows(board, job, x, up, formats[1]),
    )
    return multiply_by_rows(board, job, _silu_times(gates, ups), down, formats[2])
