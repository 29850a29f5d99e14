"""Matrix multiplication, straight from the quantized blocks in the memory-mapped file.

`by_rows.py` does it for a few tokens, and `by_tiles.py` for a prompt.
"""

import numpy as np

from llmlab.arrays import Floats
from llmlab.kernels.numba.by_rows import SOME_ROWS, multiply_by_rows
from llmlab.kernels.numba.by_tiles import multiply_by_tiles
from llmlab.kernels.numba.formats import NUMBERS
from llmlab.kernels.numba.thread_pool import POOL
from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.matrix import Matrix
from llmlab.kernels.numpy.matrix import matmul as numpy_matmul

FEW = 16  # tokens. With more, tiles are quicker, even part empty


def described(matrix: Matrix) -> tuple[int, ...] | None:
    """Its address, rows, bytes a row and format, for compiled code. None if there is no kernel for it."""
    blocks, format = matrix.blocks, NUMBERS.get(matrix.type)
    if format is None or matrix.inputs % 32 or not blocks.flags.c_contiguous:
        return None
    return blocks.ctypes.data, *blocks.shape, format


def _products(x: Floats, *matrices: Matrix, is_gated: bool = False) -> list[Floats]:
    """x times each matrix, with x rounded only once. If gated, the first is silu(first) * second."""
    table = [each for matrix in matrices if (each := described(matrix))]
    if is_gated and len(matrices[0].blocks) != len(matrices[1].blocks):
        raise ValueError("The gate does not fit the matrix beside it.")
    if len(table) < len(matrices):
        first, *rest = (matmul(x, m) if described(m) else numpy_matmul(x, m) for m in matrices)
        return [silu(first) * rest[0]] if is_gated else [first, *rest]
    x = np.ascontiguousarray(x, np.float32)
    if len(x) > FEW:
        return multiply_by_tiles(x, matrices, is_gated)
    flat, products = (
        multiply_by_rows(POOL.board(), SOME_ROWS, x, np.array(table), int(is_gated)),
        [],
    )
    for _, rows, _, _ in table:
        products.append(flat[: len(x) * rows].reshape(len(x), rows))
        flat = flat[len(x) * rows :]
    return products


def matmul(x: Floats, matrix: Matrix) -> Floats:
    """[tokens, inputs] -> [tokens, outputs]"""
    return _products(x, matrix)[0]


def fused_qkv(x: Floats, q: Matrix, k: Matrix, v: Matrix) -> tuple[Floats, Floats, Floats]:
    queries, keys, values = _products(x, q, k, v)
    return queries, keys, values


def fused_swiglu(x: Floats, gate: Matrix, up: Matrix, down: Matrix) -> Floats:
    return matmul(_products(x, gate, up, is_gated=True)[0], down)
