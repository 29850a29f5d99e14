"""Tiled matrix multiplication, for prefill. Each band of 32 rows is unpacked once for all the tokens.

A tile is a few rows times 32 tokens, with all its sums held in registers. The tokens lie side by
side, one to a SIMD lane, so each weight serves 32 tokens in one step. A row of 32 floats is 128 bytes.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from llmlab.arrays import Floats
from llmlab.kernels.numba.compiling import (
    F,
    address,
    aligned,
    array_at,
    helper,
    instructions,
    keep_alive,
    scratch,
    task,
)
from llmlab.kernels.numba.elementwise import silu_times
from llmlab.kernels.numba.formats import (
    DEPTHS,
    FIRST_QUANTIZED,
    HALVES,
    NUMBERS,
    each_format,
    read_block,
    round_token,
)
from llmlab.kernels.numba.thread_pool import POOL
from llmlab.kernels.numba.vectors import F32, I16, I32, I64, LANES, Memory, Total, loop
from llmlab.kernels.numpy.matrix import Matrix

TOKENS = 32
ROWS = 8 if LANES == 16 else 2  # as many as there are registers for


def whole_tiles(count: int) -> int:
    return -(-count // TOKENS) * TOKENS


@instructions(numba.void)
def float_tile(code: Any, w: Any, row_step: Any, step: Any, count: Any, x: Any, out: Any) -> None:
    """out [ROWS, 32] = w [ROWS, count] @ x [count, 32]. The steps through `w` are in bytes."""
    totals = [Total(code, F32, TOKENS) for _ in range(ROWS)]

    def add(i: Any) -> None:
        tokens = Memory.at(code, x).skip(i, 128).read(F32, TOKENS)
        for row, total in enumerate(totals):
            total.add(tokens * Memory.at(code, w).skip(i, step).skip(row, row_step).read(F32, 1))

    with loop(code, count, 4) as four:  # four at a time, so that less goes on the loop itself
        for n in range(4):
            add(code.add(code.mul(four, I64(4)), I64(n)))
    with loop(code, code.and_(count, I64(3))) as rest:
        add(code.add(code.and_(count, I64(-4)), rest))
    for row, total in enumerate(totals):
        Memory.at(code, out).write(total.vector, 128 * row)


@instructions(numba.void)
def add_group(code: Any, w: Any, row_step: Any, scales: Any, x: Any, out: Any) -> None:
    """out [ROWS, 32] += scales [ROWS] * (w [ROWS, 32] @ x [32, 32]), in whole numbers.

    A lane holds two neighbouring int16.
    """
    totals = [Total(code, I32, TOKENS) for _ in range(ROWS)]
    for pair in range(16):
        tokens = Memory.at(code, x).skip(pair, 128).read(I16, 2 * TOKENS)
        for row, total in enumerate(totals):
            weights = Memory.at(code, w).skip(row, row_step).skip(pair, 4).read(I32, 1)
            total.add(weights.pick([0] * TOKENS).view(I16, 2 * TOKENS).pair_products(tokens))
    for row, total in enumerate(totals):
        scale, so_far = (
            Memory.at(code, scales).read(F32, 1, 4 * row),
            Memory.at(code, out).skip(row, 128),
        )
        so_far.write(so_far.read(F32, TOKENS) + total.vector.floats() * scale)


@instructions(numba.void)
def scale_tokens(code: Any, x: Any, rows: Any, factors: Any) -> None:
    """x [rows, 32] *= factors [32]"""
    by = Memory.at(code, factors).read(F32, TOKENS)
    with loop(code, rows) as n:
        row = Memory.at(code, x).skip(n, 128)
        row.write(row.read(F32, TOKENS) * by)


@instructions(numba.void)
def _transpose_16(code: Any, source: Any, source_step: Any, target: Any, target_step: Any) -> None:
    """Transpose 16 x 16 floats in registers, with four perfect shuffles."""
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
    """Transpose 4-byte items. Both sizes are multiples of 16, and a step is a row's stride in bytes."""
    for row in range(0, rows, 16):
        for column in range(0, columns, 16):
            to = target + column * target_step + 4 * row
            _transpose_16(source + row * step + 4 * column, step, to, target_step)


BAND = 32  # rows


def multiply_by_tiles(x: Floats, matrices: Sequence[Matrix], is_gated: bool) -> list[Floats]:
    """x times each matrix. If gated, the second's product is multiplied into silu of the first's."""
    (tokens, inputs), tiles = x.shape, whole_tiles(len(x)) // TOKENS
    packings, products = dict[int, Floats](), list[Floats]()
    for matrix in matrices:
        if inputs != matrix.inputs:
            raise ValueError("The activations do not fit the matrix.")
        format, (rows, row_bytes) = NUMBERS[matrix.type], matrix.blocks.shape
        lanes, bands = inputs // 2 if format >= FIRST_QUANTIZED else inputs, -(-rows // BAND)
        width = (lanes + inputs // 16 + 1) * TOKENS  # of a tile: its activations, sums and scales
        if format not in packings:
            packings[format] = packed = aligned(tiles, width)
            POOL.parallel_for(_pack, tiles, format, inputs, lanes, packed, 4 * width, x, tokens)
        if not (gates := is_gated and bool(products)):
            products.append(aligned(tiles * TOKENS, bands * BAND)[:tokens, :rows])
        POOL.parallel_for(
            _band, bands, format, inputs, lanes, packings[format], 4 * width,
            tiles, matrix.blocks, rows, row_bytes, products[-1], gates,
        )  # fmt: skip
    return list(map(np.ascontiguousarray, products))


@task
def _pack(given: Any, tile: int, tiles: int) -> bool:
    """Transpose 32 tokens into a tile, one to a lane. For quantized weights, quantize them first."""
    format, inputs, lanes, packed, tile_bytes, x_at, tokens = numba.carray(given, 7)
    x, at = array_at(x_at, (tokens, inputs), F), packed + tile * tile_bytes
    extras = array_at(at + 128 * lanes, (inputs // 16 + 1, TOKENS), F)
    apart = scratch(TOKENS, lanes)
    for t in range(TOKENS):
        token = x[min(tile * TOKENS + t, tokens - 1)]  # the last one fills up the last tile
        if format >= FIRST_QUANTIZED:
            sums = extras[: inputs // 256 * DEPTHS[format], t]
            extras[-1, t] = round_token(format, token, apart[t].view(np.int16), sums)
        else:
            for i in range(inputs):
                apart[t, i] = token[i]
    transpose(address(apart), 4 * lanes, TOKENS, lanes, at, 128)
    keep_alive(apart)
    return True


@instructions(numba.void)
def _unpack(
    code: Any, number: Any, row: Any, inputs: Any, halves: Any, to: Any, scales: Any, lifts: Any
) -> None:
    """Decode one row: its levels into `to`, each group's scale, and minus each depth into `lifts`."""
    for format in each_format(code, number):
        with loop(code, inputs, format.weights) as index:
            block = read_block(format, Memory.at(code, row), index, halves)
            size, groups = 128 if block.scales is None else 64, format.weights // 32
            for group, levels in enumerate(block.levels):
                Memory.at(code, to).skip(index, groups * size).write(levels, group * size)
                if block.scales is not None:
                    scale = block.scales.pick([group % len(block.scales)])
                    Memory.at(code, scales).skip(index, groups * 4 * BAND).write(
                        scale, group * 4 * BAND
                    )
            if block.depths is not None:
                Memory.at(code, lifts).skip(index, 4 * format.depths).write(block.depths * -1.0)


@helper
def _rounded_products(levels: Any, scales: Any, lifts: Any, x: int, out: Any) -> None:
    groups, step = len(scales), levels.strides[0]
    sums = x + 128 * 16 * groups
    for n in range(0, BAND, ROWS):  # a depth needs only the sum of its weights' activations
        float_tile(address(lifts[n]), lifts.strides[0], 4, lifts.shape[1], sums, address(out[n]))
    for g in range(groups):
        for n in range(0, BAND, ROWS):
            w, own = address(levels) + n * step + 64 * g, address(scales) + 4 * (g * BAND + n)
            add_group(w, step, own, x + 128 * 16 * g, address(out) + 128 * n)
    scale_tokens(address(out), BAND, sums + 128 * 2 * groups)


@task
def _band(given: Any, band: int, bands: int) -> bool:
    format, inputs, lanes, packed, tile_bytes, tiles, weights, rows, row_bytes, product, gates = (
        numba.carray(given, 11)
    )
    levels, scales = scratch(BAND, lanes + 16), np.empty((inputs // 32, BAND), F)
    lifts = np.empty((BAND, inputs // 256 * DEPTHS[format]), F)
    out, gate, width = scratch(BAND, TOKENS), scratch(BAND, TOKENS), 4 * BAND * bands
    for n in range(BAND):
        row = weights + min(band * BAND + n, rows - 1) * row_bytes
        own = address(levels[n]), address(scales) + 4 * n, address(lifts[n])
        _unpack(format, row, inputs, address(HALVES), own[0], own[1], own[2])
    for tile in range(tiles):
        x = packed + tile * tile_bytes
        if format >= FIRST_QUANTIZED:
            _rounded_products(levels, scales, lifts, x, out)
        else:
            for n in range(0, BAND, ROWS):
                float_tile(address(levels[n]), levels.strides[0], 4, inputs, x, address(out[n]))
        place = product + tile * TOKENS * width + 4 * BAND * band
        if gates:
            transpose(place, width, TOKENS, BAND, address(gate), 128)
            silu_times(gate.reshape(-1), out.reshape(-1))
        transpose(address(gate) if gates else address(out), 128, BAND, TOKENS, place, width)
    keep_alive((levels, scales, lifts, out, gate))
    return True
