"""The simplest formats: plain numbers, and blocks of 32 weights that share one scale.

The `_1` formats add an offset. Encoders map float32 [blocks, 32] to [blocks]. They round in float32
and in llama.cpp's order, so that they write the same bytes.
"""

from typing import Any

import numpy as np

from llmlab.arrays import Bytes, Floats, Ints
from llmlab.quant.fitting import extreme, reciprocal
from llmlab.quant.format import Blocks, Format, Scaled, column, pack, pack_blocks, unpack

Q8_0 = np.dtype([("scale", "<f2"), ("levels", "i1", 32)])
Q8_1 = np.dtype([("scale", "<f2"), ("sum", "<f2"), ("levels", "i1", 32)])  # for activations
Q4_0 = np.dtype([("scale", "<f2"), ("levels", "u1", 16)])
Q4_1 = np.dtype([("scale", "<f2"), ("offset", "<f2"), ("levels", "u1", 16)])
Q5_0 = np.dtype([("scale", "<f2"), ("high_bits", "u1", 4), ("levels", "u1", 16)])
Q5_1 = np.dtype([("scale", "<f2"), ("offset", "<f2"), ("high_bits", "u1", 4), ("levels", "u1", 16)])


def decode_q8(blocks: Blocks) -> Scaled:
    return Scaled(blocks["levels"], column(blocks, "scale"))


def encode_q8_0(weights: Floats) -> Blocks:
    scale = np.abs(weights).max(axis=1, keepdims=True) / 127
    return pack_blocks(Q8_0, scale=scale, levels=round_half_away(weights * reciprocal(scale)))


def decode_q4_0(blocks: Blocks) -> Scaled:
    return Scaled(_four_bits(blocks).view(np.int8) - 8, column(blocks, "scale"))


def encode_q4_0(weights: Floats) -> Blocks:
    scale, levels = _around_zero(weights, count=16)
    return pack_blocks(Q4_0, scale=scale, levels=pack(levels, bits=4, run=16))


def decode_q4_1(blocks: Blocks) -> Scaled:
    return Scaled(_four_bits(blocks), column(blocks, "scale"), column(blocks, "offset"))


def encode_q4_1(weights: Floats) -> Blocks:
    scale, offset, levels = _from_lowest(weights, count=16)
    return pack_blocks(Q4_1, scale=scale, offset=offset, levels=pack(levels, bits=4, run=16))


def decode_q5_0(blocks: Blocks) -> Scaled:
    return Scaled(_five_bits(blocks).view(np.int8) - 16, column(blocks, "scale"))


def encode_q5_0(weights: Floats) -> Blocks:
    scale, levels = _around_zero(weights, count=32)
    return pack_blocks(Q5_0, scale=scale, **_five_bit_fields(levels))


def decode_q5_1(blocks: Blocks) -> Scaled:
    return Scaled(_five_bits(blocks), column(blocks, "scale"), column(blocks, "offset"))


def encode_q5_1(weights: Floats) -> Blocks:
    scale, offset, levels = _from_lowest(weights, count=32)
    return pack_blocks(Q5_1, scale=scale, offset=offset, **_five_bit_fields(levels))


def round_half_away(x: Floats) -> Floats:
    """Round halves away from zero, as C's `roundf` does. numpy would round 2.5 to 2."""
    whole = np.trunc(x)
    return whole + np.trunc(2 * (x - whole))


def _around_zero(weights: Floats, count: int) -> tuple[Floats, Bytes]:
    """Symmetric quantization to `count` levels, such as -8 to 7. The largest weight maps to -8."""
    scale = extreme(weights) / -(count // 2)
    levels = np.trunc(weights * reciprocal(scale) + (count // 2 + 0.5))
    return scale, np.minimum(levels, count - 1).astype(np.uint8)


def _from_lowest(weights: Floats, count: int) -> tuple[Floats, Floats, Bytes]:
    """Asymmetric quantization: `count` levels, from the block's lowest weight to its highest."""
    lowest, highest = weights.min(axis=1, keepdims=True), weights.max(axis=1, keepdims=True)
    scale = (highest - lowest) / (count - 1)
    return scale, lowest, ((weights - lowest) * reciprocal(scale) + 0.5).astype(np.uint8)


def _four_bits(blocks: Blocks) -> Bytes:
    return unpack(blocks["levels"], bits=4, run=16)


def _five_bits(blocks: Blocks) -> Ints:
    return _four_bits(blocks) | unpack(blocks["high_bits"], bits=1, run=1) << 4


def _five_bit_fields(levels: Bytes) -> dict[str, Bytes]:
    return {"levels": pack(levels, bits=4, run=16), "high_bits": pack(levels >> 4, bits=1, run=1)}


BF16 = np.dtype([("value", "<u2")])  # the top half of a float32


def decode_bf16(blocks: Blocks) -> Scaled:
    return Scaled((blocks["value"][:, None].astype(np.uint32) << 16).view(np.float32))


def encode_bf16(weights: Floats) -> Blocks:
    import ml_dtypes  # which takes a second to import

    return weights.astype(ml_dtypes.bfloat16).view(BF16)


def plain(name: str, id: int, number: Any) -> Format:
    """An unquantized format: a block is one number. Only the float types can be written."""
    layout = np.dtype([("value", number)])
    return Format(
        name,
        id,
        block_size=1,
        layout=layout,
        decode=lambda blocks: Scaled(blocks["value"][:, None]),
        encode=(lambda weights: weights.astype(number).view(layout)) if "F" in name else None,
    )


PLAIN_FORMATS = (
    plain("F32", 0, "<f4"),
    plain("F16", 1, "<f2"),
    Format("BF16", 30, 1, BF16, decode_bf16, encode_bf16),
    plain("F64", 28, "<f8"),
    plain("I8", 24, "i1"),
    plain("I16", 25, "<i2"),
    plain("I32", 26, "<i4"),
    plain("I64", 27, "<i8"),
)
SIMPLE_FORMATS = (
    Format("Q8_0", 8, 32, Q8_0, decode_q8, encode_q8_0),
    Format("Q8_1", 9, 32, Q8_1, decode_q8),
    Format("Q5_1", 7, 32, Q5_1, decode_q5_1, encode_q5_1),
    Format("Q5_0", 6, 32, Q5_0, decode_q5_0, encode_q5_0),
    Format("Q4_1", 3, 32, Q4_1, decode_q4_1, encode_q4_1),
    Format("Q4_0", 2, 32, Q4_0, decode_q4_0, encode_q4_0),
)
