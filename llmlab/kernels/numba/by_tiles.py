"""Many tokens times a matrix. The cost is arithmetic, so a band of rows is unpacked once for all."""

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
    round_token,
    scratch,
    task,
)
from llmlab.kernels.numba.formats import FIRST_QUANTIZED, HALVES, each_format, read_block, reorder
from llmlab.kernels.numba.thread_pool import POOL
from llmlab.kernels.numba.tiles import (
    ROWS,
    TOKENS,
    add_group,
    float_tile,
    scale_tokens,
    transpose,
    whole_tiles,
)
from llmlab.kernels.numba.vectors import Memory, Vector, loop
from llmlab.kernels.numpy.matrix import Matrix

BAND = 32  # rows


def multiply_by_tiles(x: Floats, matrix: Matrix, format: int) -> Floats:
    (tokens, inputs), (rows, row_bytes) = x.shape, matrix.blocks.shape
    if inputs != matrix.inputs:
        raise ValueError("The activations do not fit the matrix.")
    tiles, bands = whole_tiles(tokens) // TOKENS, -(-rows // BAND)
    lanes = inputs // 2 if format >= FIRST_QUANTIZED else inputs
    # For each tile, [32] of each: the activations, the sums of their groups, and their scales.
    packed = aligned(tiles, (lanes + inputs // 32 + 1) * TOKENS)
    product = aligned(tiles * TOKENS, bands * BAND)
    shared = (format, inputs, lanes, packed, packed.strides[0])
    POOL.parallel_for(_pack, tiles, *shared, np.ascontiguousarray(x, F), tokens)
    POOL.parallel_for(_band, bands, *shared, tiles, matrix.blocks, rows, row_bytes, product)
    return np.ascontiguousarray(product[:tokens, :rows])


@task
def _pack(given: Any, tile: int, tiles: int) -> bool:
    """Lay 32 tokens side by side. For quantized weights, they are rounded first."""
    format, inputs, lanes, packed, tile_bytes, x_at, tokens = numba.carray(given, 7)
    x, at = array_at(x_at, (tokens, inputs), F), packed + tile * tile_bytes
    extras = array_at(at + 128 * lanes, (inputs // 32 + 1, TOKENS), F)
    apart = scratch(TOKENS, lanes)
    for t in range(TOKENS):
        token = x[min(tile * TOKENS + t, tokens - 1)]  # the last one fills up the last tile
        if format >= FIRST_QUANTIZED:
            extras[-1, t] = round_token(token, apart[t].view(np.int16), extras[:-1, t])
            reorder(format, address(apart[t]), inputs)
        else:
            for i in range(inputs):
                apart[t, i] = token[i]
    transpose(address(apart), 4 * lanes, TOKENS, lanes, at, 128)
    keep_alive(apart)
    return True


@instructions(numba.void)
def _unpack(
    code: Any, number: Any, row: Any, inputs: Any, halves: Any, to: Any, factors: Any
) -> None:
    """A row's levels go to `to`, and each group's scale and depth to its column of `factors`."""
    for format in each_format(code, number):
        with loop(code, inputs, format.weights) as index:
            block = read_block(format, Memory.at(code, row), index, halves)
            size, groups = 128 if block.scales is None else 64, len(block.levels)
            for group, levels in enumerate(block.levels):
                Memory.at(code, to).skip(index, groups * size).write(levels, group * size)
                if block.scales is not None:
                    own = Memory.at(code, factors).skip(index, groups * 8 * BAND)
                    own.write(_scale_and_depth(block.scales, block.depths, group), group * 8 * BAND)


def _scale_and_depth(scales: Vector, depths: Vector | None, group: int) -> Vector:
    return scales.padded(2) if depths is None else scales.pick([group, len(scales) + group], depths)


@helper
def _rounded_products(levels: Any, factors: Any, x: int, out: Any) -> None:
    groups, step = len(factors), levels.strides[0]
    sums = x + 128 * 16 * groups
    out[:] = 0
    for g in range(groups):
        for n in range(0, BAND, ROWS):
            w, own = address(levels) + n * step + 64 * g, address(factors) + 8 * (g * BAND + n)
            add_group(w, step, own, x + 128 * 16 * g, sums + 128 * g, address(out) + 128 * n)
    scale_tokens(address(out), BAND, sums + 128 * groups)


@task
def _band(given: Any, band: int, bands: int) -> bool:
    format, inputs, lanes, packed, tile_bytes, tiles, weights, rows, row_bytes, product = (
        numba.carray(given, 10)
    )
    levels, factors = scratch(BAND, lanes + 16), np.empty((inputs // 32, BAND, 2), F)
    out, width = scratch(BAND, TOKENS), 4 * BAND * bands
    for n in range(BAND):
        row = weights + min(band * BAND + n, rows - 1) * row_bytes
        _unpack(format, row, inputs, address(HALVES), address(levels[n]), address(factors[0, n]))
    for tile in range(tiles):
        x = packed + tile * tile_bytes
        if format >= FIRST_QUANTIZED:
            _rounded_products(levels, factors, x, out)
        else:
            for n in range(0, BAND, ROWS):
                float_tile(address(levels[n]), levels.strides[0], 4, inputs, x, address(out[n]))
        transpose(
            address(out),
            128,
            BAND,
            TOKENS,
            product + tile * TOKENS * width + 4 * BAND * band,
            width,
        )
    keep_alive((levels, factors, out))
    return True
