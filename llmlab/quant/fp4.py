"""Four-bit floats, which recent GPUs multiply directly. The scales are one-byte floats."""

import ml_dtypes
import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.quant.bits import pack, unpack
from llmlab.quant.fitting import nearest
from llmlab.quant.format import Blocks, Format, Scaled, pack_blocks

MXFP4 = np.dtype([("scale", "u1"), ("levels", "u1", 16)])
NVFP4 = np.dtype([("scales", "u1", 4), ("levels", "u1", 32)])

# A sign, two bits of exponent and one of mantissa. They are doubled here, and the scales halved.
LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.float32)
MX_SCALES = np.ldexp(np.float32(1), np.arange(256) - 128)  # powers of two alone
_E4M3 = np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
# ggml ignores the top bit. It reads the code for NaN as 0, or with that bit set as the next number.
NV_SCALES = np.hstack([_E4M3[:127], 0, _E4M3[:127], 480]).astype(np.float32) / 2


def decode_mxfp4(blocks: Blocks) -> Scaled:
    return Scaled(LEVELS[unpack(blocks["levels"], 4, run=16)], MX_SCALES[blocks["scale"]][:, None])


def encode_mxfp4(weights: Floats) -> Blocks:
    _, exponents = np.frexp(np.abs(weights).max(axis=1))
    codes = np.clip(exponents + 124, 0, 255)  # puts the largest weight between 8 and 16
    levels = _nearest_levels(weights / MX_SCALES[codes][:, None])
    return pack_blocks(MXFP4, scale=codes, levels=pack(levels, bits=4, run=16))


def decode_nvfp4(blocks: Blocks) -> Scaled:
    return Scaled(LEVELS[unpack(blocks["levels"], bits=4, run=8)], NV_SCALES[blocks["scales"]])


def encode_nvfp4(weights: Floats) -> Blocks:
    groups = weights.reshape(-1, 4, 16)
    codes = 1 + nearest(NV_SCALES[1:127], np.abs(groups).max(axis=-1) / 12)
    levels = _nearest_levels(groups / NV_SCALES[codes][..., None])
    return pack_blocks(NVFP4, scales=codes, levels=pack(levels, bits=4, run=8))


def _nearest_levels(x: Floats) -> Ints:
    return nearest(LEVELS[:8], np.abs(x)) + 8 * (x < 0)


FORMATS = (
    Format("NVFP4", 40, 64, NVFP4, decode_nvfp4, encode_nvfp4),
    Format("MXFP4", 39, 32, MXFP4, decode_mxfp4, encode_mxfp4),
)
