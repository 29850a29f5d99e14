"""Blocks of 32 weights that share one scale: weight = scale * small whole number.

Decoders map [blocks] to float32 [blocks, 32], and encoders go the other way. The encoders round
in float32 and in llama.cpp's order, so that they write the same bytes.
"""

import numpy as np

from llmlab.arrays import Bytes, Floats
from llmlab.quant.bits import pack, unpack
from llmlab.quant.format import Blocks, Format, column, pack_blocks

Q8_0 = np.dtype([("scale", "<f2"), ("quants", "i1", 32)])
Q4_0 = np.dtype([("scale", "<f2"), ("quants", "u1", 16)])


def decode_q8_0(blocks: Blocks) -> Floats:
    return column(blocks, "scale") * blocks["quants"].astype(np.float32)


def encode_q8_0(weights: Floats) -> Blocks:
    scale = np.abs(weights).max(axis=1, keepdims=True) / 127
    quants = round_half_away(weights * reciprocal(scale))
    return pack_blocks(Q8_0, scale=scale, quants=quants)


def decode_q4_0(blocks: Blocks) -> Floats:
    quants = unpack(blocks["quants"], bits=4, run=16)
    return column(blocks, "scale") * (quants.astype(np.float32) - 8)


def encode_q4_0(weights: Floats) -> Blocks:
    scale, quants = fit_around_zero(weights, levels=16)
    return pack_blocks(Q4_0, scale=scale, quants=pack(quants, bits=4, run=16))


def fit_around_zero(weights: Floats, levels: int) -> tuple[Floats, Bytes]:
    """Levels run from -8 to 7, say. The scale's sign puts the largest weight on the longer side."""
    scale = extreme(weights) / -(levels // 2)
    quants = np.trunc(weights * reciprocal(scale) + (levels // 2 + 0.5))
    return scale, np.minimum(quants, levels - 1).astype(np.uint8)


def extreme(weights: Floats) -> Floats:
    """The weight furthest from zero along the last axis, with its sign."""
    furthest = np.take_along_axis(weights, np.abs(weights).argmax(-1, keepdims=True), axis=-1)
    return furthest + 0  # turns -0.0 into 0.0


def reciprocal(scale: Floats) -> Floats:
    """1 / scale, or 0 where a block is all but zero."""
    usable = np.abs(scale) >= np.finfo(np.float32).tiny
    return np.divide(1, scale, out=np.zeros_like(scale), where=usable)


def round_half_away(x: Floats) -> Floats:
    """C's rounding. numpy's would send 2.5 to 2."""
    fraction, whole = np.modf(x)
    return whole + np.trunc(2 * fraction)


FORMATS = (
    Format("Q4_0", 2, 32, Q4_0, decode_q4_0, encode_q4_0),
    Format("Q8_0", 8, 32, Q8_0, decode_q8_0, encode_q8_0),
)
