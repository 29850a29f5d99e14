"""Four bits a weight, with levels that lie closer together near zero, where most weights are.

IQ4 has a table of levels. FP4 has four-bit floats, which recent GPUs multiply directly, and
one-byte floats as scales.
"""

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.quant.fitting import fit_groups, nearest, span
from llmlab.quant.format import Blocks, Format, Scaled, column, pack, pack_blocks, unpack

IQ4_NL = np.dtype([("scale", "<f2"), ("indices", "u1", 16)])
IQ4_XS = np.dtype(
    [("scale", "<f2"), ("high_bits", "u1", 2), ("multipliers", "u1", 4), ("indices", "u1", 128)]
)

# A constant of the format, from ggml/src/ggml-common.h in llama.cpp.
IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
IQ4_PEAKS = span(-135, -100, 5)

MXFP4 = np.dtype([("scale", "u1"), ("levels", "u1", 16)])
NVFP4 = np.dtype([("scales", "u1", 4), ("levels", "u1", 32)])

# A sign, two bits of exponent and one of mantissa. They are doubled here, and the scales halved.
FP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
MX_SCALES = np.ldexp(np.float32(1), np.arange(256) - 128)  # MXFP4's scales are powers of two
_EXPONENT, _MANTISSA = np.divmod(np.arange(128), 8)  # four bits and three
_E4M3 = np.ldexp(_MANTISSA / 8 + (_EXPONENT > 0), np.maximum(_EXPONENT, 1) - 7)
# NVFP4's scales are E4M3 floats. ggml ignores their sign bit, and reads the NaNs as 0 and 480.
NV_SCALES = np.hstack([_E4M3[:127], 0, _E4M3[:127], 480]).astype(np.float32) / 2


def decode_iq4_nl(blocks: Blocks) -> Scaled:
    return Scaled(IQ4_LEVELS[unpack(blocks["indices"], bits=4, run=16)], column(blocks, "scale"))


def encode_iq4_nl(weights: Floats) -> Blocks:
    fit = fit_groups(weights[:, None], _snap_iq4, IQ4_PEAKS, multipliers=span(1, 1))
    indices = pack(nearest(IQ4_LEVELS, fit.targets), bits=4, run=16)
    return pack_blocks(IQ4_NL, scale=fit.scale, indices=indices)


def decode_iq4_xs(blocks: Blocks) -> Scaled:
    choices = unpack(blocks["multipliers"], 4, run=1) | unpack(blocks["high_bits"], 2, run=1) << 4
    scales = column(blocks, "scale") * (choices.view(np.int8) - 32)
    return Scaled(IQ4_LEVELS[unpack(blocks["indices"], bits=4, run=16)], scales)


def encode_iq4_xs(weights: Floats) -> Blocks:
    fit = fit_groups(weights.reshape(-1, 8, 32), _snap_iq4, IQ4_PEAKS, multipliers=span(-32, 31))
    return pack_blocks(
        IQ4_XS,
        scale=fit.scale,
        high_bits=pack(fit.choices >> 4, bits=2, run=1),
        multipliers=pack(fit.choices, bits=4, run=1),
        indices=pack(nearest(IQ4_LEVELS, fit.targets), bits=4, run=16),
    )


def _snap_iq4(x: Floats) -> Floats:
    return IQ4_LEVELS[nearest(IQ4_LEVELS, x)]


def decode_mxfp4(blocks: Blocks) -> Scaled:
    levels = FP4_LEVELS[unpack(blocks["levels"], bits=4, run=16)]
    return Scaled(levels, MX_SCALES[blocks["scale"]][:, None])


def encode_mxfp4(weights: Floats) -> Blocks:
    _, exponents = np.frexp(np.abs(weights).max(axis=1))
    codes = np.clip(exponents + 124, 0, 255)  # puts the largest weight between 8 and 16
    levels = _nearest_fp4(weights / MX_SCALES[codes][:, None])
    return pack_blocks(MXFP4, scale=codes, levels=pack(levels, bits=4, run=16))


def decode_nvfp4(blocks: Blocks) -> Scaled:
    return Scaled(FP4_LEVELS[unpack(blocks["levels"], bits=4, run=8)], NV_SCALES[blocks["scales"]])


def encode_nvfp4(weights: Floats) -> Blocks:
    groups = weights.reshape(-1, 4, 16)
    codes = 1 + nearest(NV_SCALES[1:127], np.abs(groups).max(axis=-1) / 12)
    levels = _nearest_fp4(groups / NV_SCALES[codes][..., None])
    return pack_blocks(NVFP4, scales=codes, levels=pack(levels, bits=4, run=8))


def _nearest_fp4(x: Floats) -> Ints:
    return nearest(FP4_LEVELS[:8], np.abs(x)) + 8 * (x < 0)


IQ4_FORMATS = (
    Format("IQ4_NL", 20, 32, IQ4_NL, decode_iq4_nl, encode_iq4_nl),
    Format("IQ4_XS", 23, 256, IQ4_XS, decode_iq4_xs, encode_iq4_xs),
)
FP4_FORMATS = (
    Format("NVFP4", 40, 64, NVFP4, decode_nvfp4, encode_nvfp4),
    Format("MXFP4", 39, 32, MXFP4, decode_mxfp4, encode_mxfp4),
)
