"""K-quants: blocks of 256 weights, in groups of 16 or 32, whose scales are quantized in turn.

A group's scale is the block's scale times a small whole multiplier. In Q2_K, Q4_K and Q5_K a group
also has a depth (llama.cpp's "min"), stored the same way: how far below zero its levels start.
"""

from typing import NamedTuple

import numpy as np

from llmlab.arrays import Bytes, Floats, Ints
from llmlab.quant.fitting import (
    best_lines,
    fit_groups,
    reciprocal,
    share_scale,
    span,
    whole_numbers,
)
from llmlab.quant.format import Blocks, Format, Scaled, column, pack, pack_blocks, unpack

_SCALE, _DEPTH = ("scale", "<f2"), ("depth", "<f2")
Q2_K = np.dtype([("multipliers", "u1", 16), ("levels", "u1", 64), _SCALE, _DEPTH])
Q3_K = np.dtype([("high_bits", "u1", 32), ("levels", "u1", 64), ("multipliers", "u1", 12), _SCALE])
Q4_K = np.dtype([_SCALE, _DEPTH, ("multipliers", "u1", 12), ("levels", "u1", 128)])
Q5_K = np.dtype(
    [_SCALE, _DEPTH, ("multipliers", "u1", 12), ("high_bits", "u1", 32), ("levels", "u1", 128)]
)
Q6_K = np.dtype([("levels", "u1", 128), ("high_bits", "u1", 64), ("multipliers", "i1", 16), _SCALE])
Q8_K = np.dtype([("scale", "<f4"), ("levels", "i1", 256), ("sums", "<i2", 16)])  # for activations


def decode_q2_k(blocks: Blocks) -> Scaled:
    both = blocks["multipliers"]
    return _with_depths(blocks, unpack(blocks["levels"], bits=2, run=32), both & 15, both >> 4)


def encode_q2_k(weights: Floats) -> Blocks:
    fit = _fit_lines(weights, groups=16, top=3, top_multiplier=15)
    return pack_blocks(
        Q2_K,
        scale=fit.scale,
        depth=fit.depth,
        multipliers=fit.of_scale | fit.of_depth << 4,
        levels=pack(fit.levels, bits=2, run=32),
    )


def decode_q3_k(blocks: Blocks) -> Scaled:
    levels = unpack(blocks["levels"], 2, run=32) | unpack(blocks["high_bits"], 1, run=32) << 2
    low, high = np.hsplit(blocks["multipliers"], [8])
    multipliers = (unpack(low, bits=4, run=8) | unpack(high, bits=2, run=4) << 4).view(np.int8) - 32
    return Scaled(levels.view(np.int8) - 4, column(blocks, "scale") * multipliers)


def encode_q3_k(weights: Floats) -> Blocks:
    snap = whole_numbers(-4, 3)
    fit = fit_groups(weights.reshape(-1, 16, 16), snap, span(-4.8, -2.8, 0.4), span(-32, 31))
    levels = (snap(fit.targets) + 4).astype(np.uint8)
    return pack_blocks(
        Q3_K,
        scale=fit.scale,
        multipliers=np.hstack([pack(fit.choices, 4, run=8), pack(fit.choices >> 4, 2, run=4)]),
        levels=pack(levels, bits=2, run=32),
        high_bits=pack(levels >> 2, bits=1, run=32),
    )


def decode_q4_k(blocks: Blocks) -> Scaled:
    levels = unpack(blocks["levels"], bits=4, run=32)
    return _with_depths(blocks, levels, *_unpack_sixes(blocks["multipliers"]))


def encode_q4_k(weights: Floats) -> Blocks:
    fit = _fit_lines(weights, groups=8, top=15, top_multiplier=63)
    return pack_blocks(Q4_K, **_q4_k_fields(fit))


def decode_q5_k(blocks: Blocks) -> Scaled:
    levels = unpack(blocks["levels"], 4, run=32) | unpack(blocks["high_bits"], 1, run=32) << 4
    return _with_depths(blocks, levels, *_unpack_sixes(blocks["multipliers"]))


def encode_q5_k(weights: Floats) -> Blocks:
    fit = _fit_lines(weights, groups=8, top=31, top_multiplier=63)
    return pack_blocks(Q5_K, **_q4_k_fields(fit), high_bits=pack(fit.levels >> 4, bits=1, run=32))


def decode_q6_k(blocks: Blocks) -> Scaled:
    levels = unpack(blocks["levels"], 4, run=64) | unpack(blocks["high_bits"], 2, run=32) << 4
    return Scaled(levels.view(np.int8) - 32, column(blocks, "scale") * blocks["multipliers"])


def encode_q6_k(weights: Floats) -> Blocks:
    snap = whole_numbers(-32, 31)
    fit = fit_groups(weights.reshape(-1, 16, 16), snap, span(-32.4, -30, 0.4), span(-128, 127))
    levels = (snap(fit.targets) + 32).astype(np.uint8)
    return pack_blocks(
        Q6_K,
        scale=fit.scale,
        multipliers=fit.choices - 128,
        levels=pack(levels, bits=4, run=64),
        high_bits=pack(levels >> 4, bits=2, run=32),
    )


def decode_q8_k(blocks: Blocks) -> Scaled:
    return Scaled(blocks["levels"], column(blocks, "scale"))


class _Lines(NamedTuple):
    scale: Floats  # [blocks, 1]
    depth: Floats
    of_scale: Ints  # [blocks, groups]: the multipliers
    of_depth: Ints
    levels: Bytes  # [blocks, groups, group]


def _with_depths(blocks: Blocks, levels: Ints, of_scale: Bytes, of_depth: Bytes) -> Scaled:
    return Scaled(levels, column(blocks, "scale") * of_scale, -column(blocks, "depth") * of_depth)


def _fit_lines(weights: Floats, groups: int, top: int, top_multiplier: int) -> _Lines:
    grouped, multipliers = weights.reshape(len(weights), groups, -1), span(0, top_multiplier)
    scales, depths = best_lines(grouped, top, stretches=span(-0.8, 0.8, 0.2))
    scale, of_scale = share_scale(scales, multipliers)
    depth, of_depth = share_scale(depths, multipliers)
    # Levels are chosen last, against the scales as they will really be stored.
    raised = grouped + (depth * multipliers[of_depth])[..., None]
    levels = whole_numbers(0, top)(raised * reciprocal(scale * multipliers[of_scale])[..., None])
    return _Lines(scale, depth, of_scale, of_depth, levels.astype(np.uint8))


def _unpack_sixes(packed: Bytes) -> tuple[Bytes, Bytes]:
    """Unpack 12 bytes into sixteen 6-bit multipliers: eight for the scale, and eight for the depth.

    Groups 0 to 3 use the low 6 bits of the first eight bytes. Groups 4 to 7 keep their low 4 bits in
    the last four bytes, and their top 2 bits in the spare bits of the first eight.
    """
    scales, depths, shared = np.hsplit(packed, 3)
    return (
        np.hstack([scales & 63, shared & 15 | scales >> 6 << 4]),
        np.hstack([depths & 63, shared >> 4 | depths >> 6 << 4]),
    )


def _q4_k_fields(fit: _Lines) -> dict[str, np.ndarray]:
    (scales, late_scales), (depths, late_depths) = (np.hsplit(m, 2) for m in fit[2:4])
    shared = late_scales & 15 | (late_depths & 15) << 4
    sixes = np.hstack([scales | late_scales >> 4 << 6, depths | late_depths >> 4 << 6, shared])
    levels = pack(fit.levels, bits=4, run=32)
    return {"scale": fit.scale, "depth": fit.depth, "multipliers": sixes, "levels": levels}


K_FORMATS = (
    Format("Q8_K", 15, 256, Q8_K, decode_q8_k),
    Format("Q6_K", 14, 256, Q6_K, decode_q6_k, encode_q6_k),
    Format("Q5_K", 13, 256, Q5_K, decode_q5_k, encode_q5_k),
    Format("Q4_K", 12, 256, Q4_K, decode_q4_k, encode_q4_k),
    Format("Q3_K", 11, 256, Q3_K, decode_q3_k, encode_q3_k),
    Format("Q2_K", 10, 256, Q2_K, decode_q2_k, encode_q2_k),
)
