"""Four bits a weight, with levels that lie closer together near zero, where most weights are."""

import numpy as np

from llmlab.arrays import Floats
from llmlab.quant.bits import pack, unpack
from llmlab.quant.fitting import fit_groups, nearest, span
from llmlab.quant.format import Blocks, Format, Scaled, column, pack_blocks

IQ4_NL = np.dtype([("scale", "<f2"), ("indices", "u1", 16)])
IQ4_XS = np.dtype(
    [("scale", "<f2"), ("high_bits", "u1", 2), ("multipliers", "u1", 4), ("indices", "u1", 128)]
)

# A constant of the format, from ggml/src/ggml-common.h in llama.cpp.
LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
PEAKS = span(-135, -100, 5)


def decode_nl(blocks: Blocks) -> Scaled:
    return Scaled(LEVELS[unpack(blocks["indices"], bits=4, run=16)], column(blocks, "scale"))


def encode_nl(weights: Floats) -> Blocks:
    fit = fit_groups(weights[:, None], _snap, PEAKS, multipliers=span(1, 1))
    indices = pack(nearest(LEVELS, fit.targets), bits=4, run=16)
    return pack_blocks(IQ4_NL, scale=fit.scale, indices=indices)


def decode_xs(blocks: Blocks) -> Scaled:
    choices = unpack(blocks["multipliers"], 4, run=1) | unpack(blocks["high_bits"], 2, run=1) << 4
    scales = column(blocks, "scale") * (choices.view(np.int8) - 32)
    return Scaled(LEVELS[unpack(blocks["indices"], bits=4, run=16)], scales)


def encode_xs(weights: Floats) -> Blocks:
    fit = fit_groups(weights.reshape(-1, 8, 32), _snap, PEAKS, multipliers=span(-32, 31))
    return pack_blocks(
        IQ4_XS,
        scale=fit.scale,
        high_bits=pack(fit.choices >> 4, bits=2, run=1),
        multipliers=pack(fit.choices, bits=4, run=1),
        indices=pack(nearest(LEVELS, fit.targets), bits=4, run=16),
    )


def _snap(x: Floats) -> Floats:
    return LEVELS[nearest(LEVELS, x)]


FORMATS = (
    Format("IQ4_NL", 20, 32, IQ4_NL, decode_nl, encode_nl),
    Format("IQ4_XS", 23, 256, IQ4_XS, decode_xs, encode_xs),
)
