"""Matrix multiplication, straight from the quantized blocks in the memory-mapped file.

`by_rows.py` does it for a few tokens, and `by_tiles.py` for a prompt.
"""

from weakref import WeakKeyDictionary

import numpy as np

from llmlab.arrays import Floats, Ints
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


_tables: WeakKeyDictionary[Matrix, Ints | None] = WeakKeyDictionary()


def _table(matrix: Matrix) -> Ints | None:
    if (table := _tables.get(matrix)) is None:
        table = _tables[matrix] = np.array([numbers]) if (numbers := described(matrix)) else None
    return table


def matmuls(x: Floats, *matrices: Matrix, is_gated: bool = False) -> list[Floats]:
    """x times each matrix, with x rounded only once. If gated, the first is silu(first) * second."""
    tables = [table for table in map(_table, matrices) if table is not None]
    if is_gated and len(matrices[0].blocks) != len(matrices[1].blocks):
        raise ValueError("The gate does not fit the matrix beside it.")
    if len(tables) < len(matrices):
        first, *rest = (matmul(x, m) if described(m) else numpy_matmul(x, m) for m in matrices)
        return [silu(first) * rest[0]] if is_gated else [first, *rest]
    x, tokens = np.ascontiguousarray(x, np.float32), len(x)
    if tokens > FEW:
        return multiply_by_tiles(x, matrices, is_gated)
    table = tables[0] if len(tables) == 1 else np.concatenate(tables)
    flat, products, at = multiply_by_rows(POOL.board(), SOME_ROWS, x, table, int(is_gated)), [], 0
    for matrix in matrices:
        rows = len(matrix.blocks)
        products.append(flat[at : (at := at + tokens * rows)].reshape(tokens, rows))
    return products


def matmul(x: Floats, matrix: Matrix) -> Floats:
    """[tokens, inputs] -> [tokens, outputs]"""
    return matmuls(x, matrix)[0]


def fused_swiglu(x: Floats, gate: Matrix, up: Matrix, down: Matrix) -> Floats:
    return matmul(matmuls(x, gate, up, is_gated=True)[0], down)
