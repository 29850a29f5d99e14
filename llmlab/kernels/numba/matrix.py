"""Matrix multiplication, straight from the quantized blocks in the memory-mapped file.

Decode has few tokens, so its cost is reading the weights, and each row is used as it arrives. For
prefill, `by_tiles.py` takes over.
"""

from functools import reduce
from operator import add
from typing import Any

import numba
import numpy as np
from numba.core import cgutils

from llmlab.arrays import Floats
from llmlab.kernels.numba.by_tiles import multiply_by_tiles
from llmlab.kernels.numba.compiling import (
    BLOCKS,
    FLOATS,
    INT,
    THREE,
    WRITABLE,
    F,
    address,
    array_at,
    exp,
    instructions,
    keep_alive,
    kernel,
    round_token,
    scratch,
    task,
)
from llmlab.kernels.numba.formats import (
    FIRST_QUANTIZED,
    FORMATS,
    HALVES,
    NUMBERS,
    Block,
    each_format,
    read_block,
    reorder,
)
from llmlab.kernels.numba.thread_pool import POOL, parallel_for, pool_size
from llmlab.kernels.numba.vectors import F32, I16, I64, Memory, Total, Vector, loop
from llmlab.kernels.numpy.matrix import Matrix
from llmlab.kernels.numpy.matrix import matmul as numpy_matmul

SHARED_BYTES, PART_BYTES = 2**15, 2**21  # smaller matrices get one thread; long parts stream best
BYTES = tuple(256 * f.nbytes // f.weights for f in FORMATS.values())  # for 256 weights


def _block_times(block: Block, first: Any, x: Memory, sums: Memory) -> Vector:
    """A vector whose sum is the dot product of the block with the activations from `first` on."""
    if block.scales is None:
        return (block.levels[0] * x.skip(first, 4).read(F32, 32)).folded()
    rounded = [x.skip(first, 2).read(I16, 32, 64 * g) for g in range(len(block.levels))]
    products = [both.folded() for both in map(Vector.pair_products, block.levels, rounded)]
    if len(block.scales) == 1:
        total = reduce(add, products).floats() * block.scales
    else:
        total = reduce(
            add, (each.floats() * block.scales.pick([g]) for g, each in enumerate(products))
        )
    if block.depths is None:
        return total
    # A depth is the same for 16 weights, so it needs only the sum of their activations.
    return total - (block.depths * sums.skip(x.code.udiv(first, I64(16)), 4).read(F32, 16)).folded()


def _products(rows: int, tokens: int) -> Any:
    """Make the inner loop: the dot products of `rows` rows, `apart` bytes apart, with `tokens` tokens.

    Each addition to a sum waits for the one before, so several sums at once keep the processor busy.
    """

    @instructions(numba.types.UniTuple(numba.float32, rows * tokens))
    def products(
        code: Any, number: Any, row: Any, apart: Any, inputs: Any, halves: Any, x: Any, sums: Any
    ) -> Any:
        totals = [[Total(code) for _ in range(tokens)] for _ in range(rows)]
        activations = Memory.at(code, x), Memory.at(code, sums)
        for format in each_format(code, number):
            with loop(code, inputs, format.weights) as index:
                start = code.mul(index, I64(format.weights))
                for n, own in enumerate(totals):
                    block = read_block(format, Memory.at(code, row).skip(n, apart), index, halves)
                    for token, total in enumerate(own):
                        first = code.add(code.mul(I64(token), inputs), start)
                        total.add(_block_times(block, first, *activations))
        return cgutils.pack_array(code, [total.vector.sum() for own in totals for total in own])

    return products


four_rows, four_tokens = _products(rows=4, tokens=1), _products(rows=1, tokens=4)


@task
def some_rows(given: Any, part: int, parts: int) -> bool:
    format, weights, rows, row_bytes, inputs, tokens, x, sums, scales, out = numba.carray(given, 10)
    scale, product = array_at(scales, tokens, F), array_at(out, (tokens, rows), F)
    start, end = rows * part // parts, rows * (part + 1) // parts
    size = 2 if format >= FIRST_QUANTIZED else 4  # of an activation
    # Read the rows as four long streams, which memory serves best. They overlap if need be.
    gap = (end - start) // 4
    for row in range(start, end - 3 * gap):
        at, apart, token = weights + row * row_bytes, gap * row_bytes, 0
        while token < tokens:
            first = token * inputs
            own = (inputs, address(HALVES), x + size * first, sums + first // 4)
            if token + 4 <= tokens:
                for n in range(4):
                    totals = four_tokens(format, at + n * apart, 0, *own)
                    for t in range(4):
                        product[token + t, row + n * gap] = totals[t] * scale[token + t]
                token += 4
            else:
                totals = four_rows(format, at, apart, *own)
                for n in range(4):
                    product[token, row + n * gap] = totals[n] * scale[token]
                token += 1
    return True


SOME_ROWS = some_rows.address


@kernel(INT, INT, FLOATS[2], BLOCKS, INT)
def multiply_by_rows(board: int, job: int, x: Any, blocks: Any, format: int) -> Any:
    """x @ weights.T for a few tokens. `job` is `SOME_ROWS`: cached code cannot hold an address."""
    (tokens, inputs), (rows, row_bytes) = x.shape, blocks.shape
    if inputs * BYTES[format] != row_bytes * 256:
        raise ValueError("The activations do not fit the matrix.")
    levels, sums = scratch(tokens, inputs // 2), np.empty((tokens, inputs // 16), F)
    scales, product = np.ones(tokens, F), np.empty((tokens, rows), F)
    is_rounded = format >= FIRST_QUANTIZED
    for token in range(tokens if is_rounded else 0):
        scales[token] = round_token(x[token], levels[token].view(np.int16), sums[token])
        reorder(format, address(levels[token]), inputs)
    arguments = (
        format, address(blocks), rows, row_bytes, inputs, tokens,
        address(levels) if is_rounded else address(x), address(sums), address(scales), address(product),
    )  # fmt: skip
    parts = pool_size(board) * (1 + blocks.size * tokens // PART_BYTES)
    parts = min(parts, 1 + rows // 16) if blocks.size > SHARED_BYTES else 1
    parallel_for(board, job, np.array(arguments), parts)
    keep_alive((x, levels, sums, scales))
    return product


FEW = 12  # tokens. With more, tiles are quicker, even part empty


def format_of(matrix: Matrix) -> int | None:
    """The number of the matrix's format, or None if there is no kernel for it."""
    fits = matrix.inputs % 32 == 0 and matrix.blocks.flags.c_contiguous
    return NUMBERS.get(matrix.type) if fits else None


def matmul(x: Floats, matrix: Matrix) -> Floats:
    """[tokens, inputs] -> [tokens, outputs]"""
    if (format := format_of(matrix)) is None:
        return numpy_matmul(x, matrix)
    if len(x) > FEW:
        return multiply_by_tiles(x, matrix, format)
    return multiply_by_rows(
        POOL.board(), SOME_ROWS, np.ascontiguousarray(x, F), matrix.blocks, format
    )


def fused_qkv(x: Floats, q: Matrix, k: Matrix, v: Matrix) -> tuple[Floats, Floats, Floats]:
    formats = (format_of(q), format_of(k), format_of(v))
    if len(x) > FEW or None in formats:
        return matmul(x, q), matmul(x, k), matmul(x, v)
    x = np.ascontiguousarray(x, F)
    return _multiply_three(POOL.board(), SOME_ROWS, x, q.blocks, k.blocks, v.blocks, formats)


def fused_swiglu(x: Floats, gate: Matrix, up: Matrix, down: Matrix) -> Floats:
    formats = (format_of(gate), format_of(up), format_of(down))
    if len(x) > FEW or None in formats:
        return matmul(silu_times(matmul(x, gate), matmul(x, up)), down)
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
def silu_times(gate: Any, up: Any) -> Any:
    """silu(gate) * up, written over `gate`."""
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
    return multiply_by_rows(board, job, silu_times(gates, ups), down, formats[2])
