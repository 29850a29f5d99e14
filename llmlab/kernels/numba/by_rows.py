"""Matrix multiplication for decode. It has few tokens, so its cost is reading the weights, and each row is
used as it arrives.
"""

from typing import Any

import numba
import numpy as np

from llmlab.kernels.numba.compiling import (
    FLOATS,
    INT,
    TABLE,
    F,
    address,
    array_at,
    helper,
    instructions,
    keep_alive,
    kernel,
    scratch,
    task,
)
from llmlab.kernels.numba.elementwise import silu_times
from llmlab.kernels.numba.formats import (
    DEPTHS,
    FIRST_OF_256,
    FIRST_QUANTIZED,
    FORMATS,
    HALVES,
    Block,
    each_format,
    read_block,
    round_token,
)
from llmlab.kernels.numba.thread_pool import parallel_for, pool_size
from llmlab.kernels.numba.vectors import F32, I16, I32, I64, LANES, Memory, Total, loop

WEIGHTS, ROWS, ROW_BYTES, FORMAT = range(4)  # the numbers that describe a matrix
SHARED_BYTES, PART_BYTES = 2**15, 2**21  # smaller matrices get one thread; long parts stream best
BYTES = tuple(256 * f.nbytes // f.weights for f in FORMATS.values())  # for 256 weights


def _add_block(block: Block, xs: list[Memory], sums: list[Memory], totals: list[Total]) -> None:
    """For each token, add to its total a vector whose sum is its dot product with the block."""
    # With one scale for all its groups, their sums can stay whole numbers until the end.
    shares_scale = block.scales is not None and len(block.scales) == 1
    wholes = [Total(x.code, I32) for x in xs]
    for g, levels in enumerate(block.levels):
        for x, whole, total in zip(xs, wholes, totals, strict=True):
            if block.scales is None:
                total.add((levels * x.read(F32, 32)).folded())
                continue
            products = levels.pair_products(x.read(I16, 32, 64 * g)).folded()
            if shares_scale:
                whole.add(products)
            else:
                total.add(products.floats() * block.scales.pick([g]))
    for whole, own, total in zip(wholes, sums, totals, strict=True):
        if shares_scale:
            total.add(whole.vector.floats() * block.scales)
        if block.depths is not None:  # many weights share a depth: it needs only their inputs' sum
            sunk = block.depths * own.read(F32, len(block.depths))
            total.add(sunk.folded().padded(LANES) * -1.0)


def _products(tokens: int) -> Any:
    """Make the inner loop: four rows, `apart` bytes apart, times some tokens, into `out` [4, tokens]."""

    @instructions(numba.void)
    def products(
        code: Any,
        number: Any,
        row: Any,
        apart: Any,
        inputs: Any,
        halves: Any,
        x: Any,
        step: Any,
        out: Any,
    ) -> None:
        starts = [Memory.at(code, x).skip(token, step) for token in range(tokens)]
        for format in each_format(code, number):
            # An addition waits for the one before it. One token and a small block leave the processor
            # with little else to do, so then the four rows go together.
            together = 4 if tokens == 1 and format.weights == 32 else 1
            with loop(code, I64(4), together) as first:
                rows = [
                    Memory.at(code, row).skip(first, apart).skip(n, apart) for n in range(together)
                ]
                totals = [[Total(code) for _ in starts] for _ in rows]
                with loop(code, inputs, format.weights) as index:
                    sums = [at.skip(inputs, 2).skip(index, 4 * format.depths) for at in starts]
                    for own, own_totals in zip(rows, totals, strict=True):
                        block = read_block(format, own, index, halves)
                        size = format.weights * (4 if block.scales is None else 2)
                        _add_block(block, [at.skip(index, size) for at in starts], sums, own_totals)
                for n, total in enumerate(each for own in totals for each in own):
                    Memory.at(code, out).skip(first, 4 * tokens).write(
                        total.vector.folded(1), 4 * n
                    )

    return products


one_token, four_tokens = _products(1), _products(4)


@helper
def _rows_of_one(matrix: Any, inputs: int, packed: Any, product: Any, start: int, end: int) -> None:
    tokens, totals = len(product), np.empty(16, F)
    # Four rows that go together are from four long streams, which memory serves best. Otherwise they
    # are neighbours. The last four may overlap those before.
    gap, stride = (end - start) // 4, 1
    if gap and matrix[FORMAT] >= FIRST_OF_256:
        gap, stride = 1, 4
    for wanted in range(start, end - 3 * gap + stride - 1, stride):
        row = min(wanted, end - 1 - 3 * gap)
        at, apart = matrix[WEIGHTS] + row * matrix[ROW_BYTES], gap * matrix[ROW_BYTES]
        for token in range(0, tokens, 4):
            x, step = address(packed) + token * packed.strides[0], packed.strides[0]
            given = (matrix[FORMAT], at, apart, inputs, address(HALVES), x, step, address(totals))
            if (count := 1 if token + 1 == tokens else 4) == 1:
                one_token(*given)
            else:
                four_tokens(*given)
            for t in range(token, min(token + 4, tokens)):
                for n in range(4):
                    product[t, row + n * gap] = totals[n * count + t - token] * packed[t, -1]
    keep_alive(totals)


@task
def _some_rows(given: Any, part: int, parts: int) -> bool:
    """One share of the rows of each matrix."""
    table, count, tokens, inputs, packed, room, width, out, is_gated = numba.carray(given, 9)
    matrices, xs = array_at(table, (count, 4), np.int64), array_at(packed, (count, room, width), F)
    at, own = out, 0
    for m in range(count):
        if matrices[m, FORMAT] != matrices[own, FORMAT]:
            own = m  # otherwise it shares the packed tokens of the matrix before
        rows = matrices[m, ROWS]
        product = array_at(at, (tokens, rows), F)
        start, end = rows * part // parts, rows * (part + 1) // parts
        _rows_of_one(matrices[m], inputs, xs[own], product, start, end)
        at += 4 * product.size
        for token in range(tokens if is_gated and m == 1 else 0):
            silu_times(array_at(out, product.shape, F)[token, start:end], product[token, start:end])
    return True


SOME_ROWS = _some_rows.address


@helper
def _pack(x: Any, format: int, packed: Any) -> None:
    """A token's row of `packed` gets its activations, then any sums of them, and last its scale."""
    tokens, inputs = x.shape
    for token in range(tokens):
        own = packed[token]
        if format >= FIRST_QUANTIZED:
            sums = own[inputs // 2 :][: inputs // 256 * DEPTHS[format]]
            own[-1] = round_token(format, x[token], own.view(np.int16), sums)
        else:
            own[-1] = 1
            for i in range(inputs):
                own[i] = x[token, i]
    for token in range(tokens, len(packed)):
        packed[token].fill(0)


@kernel(INT, INT, FLOATS[2], TABLE, INT)
def multiply_by_rows(board: int, job: int, x: Any, matrices: Any, is_gated: int) -> Any:
    """x @ weights.T for each matrix, flat and end to end. If gated, the first is silu(first) * second.

    `job` is `SOME_ROWS`, since cached code cannot hold an address.
    """
    (tokens, inputs), count = x.shape, len(matrices)
    room = tokens if tokens % 4 == 1 else -(-tokens // 4) * 4  # tokens go four at a time, or alone
    width = inputs + 16
    packed, rows, nbytes = scratch(count * room, width), 0, 0
    for m in range(count):
        format = matrices[m, FORMAT]
        if inputs * BYTES[format] != matrices[m, ROW_BYTES] * 256:
            raise ValueError("The activations do not fit the matrix.")
        if m == 0 or format != matrices[m - 1, FORMAT]:
            _pack(x, format, packed[m * room : (m + 1) * room])
        rows, nbytes = rows + matrices[m, ROWS], nbytes + matrices[m, ROWS] * matrices[m, ROW_BYTES]
    products = np.empty(tokens * rows, F)
    arguments = (
        address(matrices),
        count,
        tokens,
        inputs,
        address(packed),
        room,
        width,
        address(products),
        is_gated,
    )
    parts = pool_size(board) * (1 + nbytes * tokens // (count * PART_BYTES))
    parts = min(parts, 1 + rows // 16) if nbytes > SHARED_BYTES else 1
    parallel_for(board, job, np.array(arguments), parts)
    keep_alive((matrices, packed))
    return products
