"""A tile: a few rows times 32 tokens, with all its sums held in the processor's registers.

The tokens lie side by side, one to a lane. Each weight is copied into every lane, and so serves 32
tokens in one step. Everything that is 32 wide here is 128 bytes.
"""

from typing import Any

import numba

from llmlab.kernels.numba.compiling import helper, instructions
from llmlab.kernels.numba.vectors import F32, I16, I32, I64, LANES, Memory, Total, loop

TOKENS = 32
ROWS = 8 if LANES == 16 else 2  # as many as there are registers for


def whole_tiles(count: int) -> int:
    return -(-count // TOKENS) * TOKENS


@instructions(numba.void)
def float_tile(code: Any, w: Any, row_step: Any, step: Any, count: Any, x: Any, out: Any) -> None:
    """out [ROWS, 32] = w [ROWS, count] @ x [count, 32]. The steps through `w` are in bytes."""
    totals = [Total(code, F32, TOKENS) for _ in range(ROWS)]
    with loop(code, count) as i:
        tokens, column = (
            Memory.at(code, x).skip(i, 128).read(F32, TOKENS),
            Memory.at(code, w).skip(i, step),
        )
        for row, total in enumerate(totals):
            total.add(tokens * column.skip(row, row_step).read(F32, 1))
    for row, total in enumerate(totals):
        Memory.at(code, out).write(total.vector, 128 * row)


@instructions(numba.void)
def add_group(code: Any, w: Any, row_step: Any, factors: Any, x: Any, sums: Any, out: Any) -> None:
    """out [ROWS, 32] += scale * (w [ROWS, 32] @ x [32, 32]) - depth * sums [32], in whole numbers.

    A lane holds two neighbouring int16. `factors` is a scale and a depth for each row.
    """
    totals = [Total(code, I32, TOKENS) for _ in range(ROWS)]
    with loop(code, I64(16)) as pair:
        tokens = Memory.at(code, x).skip(pair, 128).read(I16, 2 * TOKENS)
        for row, total in enumerate(totals):
            weights = Memory.at(code, w).skip(row, row_step).skip(pair, 4).read(I32, 1)
            total.add(weights.pick([0] * TOKENS).view(I16, 2 * TOKENS).pair_products(tokens))
    for row, total in enumerate(totals):
        scale, depth = (Memory.at(code, factors).read(F32, 1, 8 * row + at) for at in (0, 4))
        so_far = Memory.at(code, out).skip(row, 128)
        lowered = so_far.read(F32, TOKENS) - Memory.at(code, sums).read(F32, TOKENS) * depth
        so_far.write(lowered + total.vector.floats() * scale)


@instructions(numba.void)
def scale_tokens(code: Any, x: Any, rows: Any, factors: Any) -> None:
    """x [rows, 32] *= factors [32]"""
    by = Memory.at(code, factors).read(F32, TOKENS)
    with loop(code, rows) as n:
        row = Memory.at(code, x).skip(n, 128)
        row.write(row.read(F32, TOKENS) * by)


@instructions(numba.void)
def _transpose_16(code: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> None:
    """Four perfect shuffles of 16 rows turn them into columns."""
    rows = [Memory.at(code, source).skip(n, source_step).read(F32, 16) for n in range(16)]
    riffles = [[8 * half + i // 2 + 16 * (i % 2) for i in range(16)] for half in (0, 1)]
    for _ in range(4):
        rows = [rows[n].pick(lanes, rows[n + 8]) for n in range(8) for lanes in riffles]
    for n, row in enumerate(rows):
        Memory.at(code, target).skip(n, target_step).write(row)


@helper
def transpose(
    source: int, step: int, rows: int, columns: int, target: int, target_step: int
) -> None:
    """Of items of 4 bytes, in multiples of 16. A step is the bytes from one row to the next."""
    for row in range(0, rows, 16):
        for column in range(0, columns, 16):
            to = target + column * target_step + 4 * row
            _transpose_16(source + row * step + 4 * column, step, to, target_step)
