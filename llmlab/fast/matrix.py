"""Multiplying by a matrix, straight from the blocks in the mapped file."""

from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.fast import by_tiles
from llmlab.fast.addresses import F
from llmlab.fast.by_rows import SOME_ROWS, multiply
from llmlab.fast.compiling import BLOCKS, FLOATS, INT, THREE, WRITABLE, kernel
from llmlab.fast.crew import CREW
from llmlab.fast.formats import NUMBERS
from llmlab.fast.scalars import exp
from llmlab.ops import matrix as reference
from llmlab.ops.activations import Activation, silu
from llmlab.ops.matrix import Matrix

FEW = 12  # tokens. With more, tiles are quicker, even part empty


def _format(matrix: Matrix) -> int | None:
    """None if there is no kernel for it."""
    fits = matrix.inputs % 32 == 0 and matrix.blocks.flags.c_contiguous
    return NUMBERS.get(matrix.type) if fits else None


def matmul(x: Floats, matrix: Matrix) -> Floats:
    """[tokens, inputs] -> [tokens, outputs]"""
    if (format := _format(matrix)) is None:
        return reference.matmul(x, matrix)
    if len(x) > FEW:
        return by_tiles.multiply(x, matrix, format)
    return multiply(CREW.board(), SOME_ROWS, np.ascontiguousarray(x, F), matrix.blocks, format)


def matmuls(x: Floats, q: Matrix, k: Matrix, v: Matrix) -> tuple[Floats, Floats, Floats]:
    formats = (_format(q), _format(k), _format(v))
    if len(x) > FEW or None in formats:
        return matmul(x, q), matmul(x, k), matmul(x, v)
    x = np.ascontiguousarray(x, F)
    return _multiply_three(CREW.board(), SOME_ROWS, x, q.blocks, k.blocks, v.blocks, formats)


def gated(x: Floats, gate: Matrix, up: Matrix, down: Matrix, activation: Activation) -> Floats:
    if activation is not silu:
        return matmul(activation(matmul(x, gate)) * matmul(x, up), down)
    formats = (_format(gate), _format(up), _format(down))
    if len(x) > FEW or None in formats:
        return matmul(_silu_times(matmul(x, gate), matmul(x, up)), down)
    x = np.ascontiguousarray(x, F)
    return _swiglu(CREW.board(), SOME_ROWS, x, gate.blocks, up.blocks, down.blocks, formats)


@kernel(INT, INT, FLOATS[2], BLOCKS, BLOCKS, BLOCKS, THREE)
def _multiply_three(board: int, job: int, x: Any, q: Any, k: Any, v: Any, formats: Any) -> Any:
    return (
        multiply(board, job, x, q, formats[0]),
        multiply(board, job, x, k, formats[1]),
        multiply(board, job, x, v, formats[2]),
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
    gates, ups = multiply(board, job, x, gate, formats[0]), multiply(board, job, x, up, formats[1])
    return multiply(board, job, _silu_times(gates, ups), down, formats[2])
