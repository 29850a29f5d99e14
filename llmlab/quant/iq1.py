"""Under 2 bits a weight: a codebook of 2,048 vectors of -1, 0 and 1, shifted a little up or down."""

from functools import cache

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.quant.bits import join_words, pack, split_words, unpack
from llmlab.quant.codebooks import grid, nearest_vectors
from llmlab.quant.fitting import fit_groups, span
from llmlab.quant.format import Blocks, Format, Scaled, column, pack_blocks

# A group's word holds the 3 high bits of its four indices, a 3-bit multiplier and the shift's sign.
IQ1_S = np.dtype([("scale", "<f2"), ("indices", "u1", 32), ("groups", "<u2", 8)])
# Each word holds four 3-bit multipliers, and a quarter of the block's float16 scale.
IQ1_M = np.dtype([("indices", "u1", 32), ("high_bits", "u1", 16), ("scales", "<u2", 4)])

SHIFT = np.float32(0.125)
MULTIPLIERS, PEAKS = span(1, 15, 2), span(1.2, 2.4, 0.4)


@cache
def _book() -> Floats:
    """[4096, 8]: bit 11 of an index says that the shift is down."""
    return np.vstack([grid("IQ1") + SHIFT, grid("IQ1") - SHIFT])


def decode_s(blocks: Blocks) -> Scaled:
    words = blocks["groups"]
    high = split_words(words, bits=3, count=4) | np.repeat(words >> 15, 4, axis=1) << 3
    scales = column(blocks, "scale") * MULTIPLIERS[words >> 12 & 7]
    return Scaled(_book()[blocks["indices"] | high << 8].reshape(len(blocks), -1), scales)


def encode_s(weights: Floats) -> Blocks:
    def indices_of(x: Floats) -> Ints:  # a group has one shift, the way that its weights lean
        down = x.sum(axis=-1, keepdims=True) < 0
        return nearest_vectors(grid("IQ1"), x - np.where(down, -SHIFT, SHIFT)) + 2048 * down

    groups = weights.reshape(-1, 8, 32)
    fit = fit_groups(groups, lambda x: _book()[indices_of(x)].reshape(x.shape), PEAKS, MULTIPLIERS)
    indices = indices_of(fit.targets)  # [blocks, 8, 4]
    high = join_words(indices >> 8, bits=3, count=4)[..., 0]
    words = high | fit.choices << 12 | indices[..., 0] >> 11 << 15
    return pack_blocks(IQ1_S, scale=fit.scale, indices=indices & 255, groups=words)


def decode_m(blocks: Blocks) -> Scaled:
    indices = blocks["indices"] | unpack(blocks["high_bits"], bits=4, run=1).astype(int) << 8
    scale = join_words(blocks["scales"] >> 12, bits=4, count=4).astype("<u2").view("<f2")
    scales = scale.astype(np.float32) * MULTIPLIERS[split_words(blocks["scales"], bits=3, count=4)]
    return Scaled(_book()[indices].reshape(len(blocks), -1), scales)


def encode_m(weights: Floats) -> Blocks:
    def snap(x: Floats) -> Floats:
        return _book()[nearest_vectors(_book(), x)].reshape(x.shape)

    fit = fit_groups(weights.reshape(-1, 16, 16), snap, PEAKS, MULTIPLIERS)
    indices = nearest_vectors(_book(), fit.targets)
    quarters = split_words(fit.scale.astype("<f2").view("<u2"), bits=4, count=4)
    words = join_words(fit.choices, bits=3, count=4) | quarters << 12
    high_bits = pack(indices >> 8, bits=4, run=1)
    return pack_blocks(IQ1_M, indices=indices & 255, high_bits=high_bits, scales=words)


FORMATS = (
    Format("IQ1_M", 29, 256, IQ1_M, decode_m, encode_m),
    Format("IQ1_S", 19, 256, IQ1_S, decode_s, encode_s),
)
