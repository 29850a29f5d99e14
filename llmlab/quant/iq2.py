"""About 2 bits a weight: codebooks of 256, 512 or 1,024 vectors of 8 magnitudes."""

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.quant.bits import pack, unpack
from llmlab.quant.codebooks import SignedBook, join_sign_words, split_sign_words
from llmlab.quant.fitting import span
from llmlab.quant.format import Blocks, Format, Scaled, column, pack_blocks

_GROUP = np.dtype([("indices", "u1", 4), ("signs", "<u4")])
IQ2_XXS = np.dtype([("scale", "<f2"), ("groups", _GROUP, 8)])
IQ2_XS = np.dtype([("scale", "<f2"), ("indices_and_signs", "<u2", 32), ("multipliers", "u1", 8)])
IQ2_S = np.dtype([
    ("scale", "<f2"), ("indices", "u1", 32), ("signs", "u1", 32), ("high_bits", "u1", 8),
    ("multipliers", "u1", 8),
])  # fmt: skip

XXS = SignedBook("IQ2_XXS", even_signs=True)
XS = SignedBook("IQ2_XS", even_signs=True)
S = SignedBook("IQ2_S", even_signs=False)
MULTIPLIERS = span(0.5, 15.5) / 4


def decode_xxs(blocks: Blocks) -> Scaled:
    signs, choices = split_sign_words(blocks["groups"]["signs"])
    indices = blocks["groups"]["indices"].reshape(len(blocks), -1)
    return Scaled(XXS.levels(indices, signs), _scales(blocks, choices))


def encode_xxs(weights: Floats) -> Blocks:
    fit, indices, signs = XXS.fit(weights, 32, MULTIPLIERS)
    words = join_sign_words(signs, fit.choices).reshape(-1)
    groups = pack_blocks(_GROUP, signs=words, indices=indices)
    return pack_blocks(IQ2_XXS, scale=fit.scale, groups=groups)


def decode_xs(blocks: Blocks) -> Scaled:
    words, choices = blocks["indices_and_signs"], unpack(blocks["multipliers"], bits=4, run=1)
    return Scaled(XS.levels(words & 511, words >> 9), _scales(blocks, choices))


def encode_xs(weights: Floats) -> Blocks:
    fit, indices, signs = XS.fit(weights, 16, MULTIPLIERS)
    words, multipliers = indices | (signs & 127) << 9, pack(fit.choices, bits=4, run=1)
    return pack_blocks(IQ2_XS, scale=fit.scale, indices_and_signs=words, multipliers=multipliers)


def decode_s(blocks: Blocks) -> Scaled:
    indices = blocks["indices"] | unpack(blocks["high_bits"], bits=2, run=1).astype(int) << 8
    choices = unpack(blocks["multipliers"], bits=4, run=1)
    return Scaled(S.levels(indices, blocks["signs"]), _scales(blocks, choices))


def encode_s(weights: Floats) -> Blocks:
    fit, indices, signs = S.fit(weights, 16, MULTIPLIERS)
    return pack_blocks(
        IQ2_S,
        scale=fit.scale,
        indices=indices & 255,
        signs=signs,
        high_bits=pack(indices >> 8, bits=2, run=1),
        multipliers=pack(fit.choices, bits=4, run=1),
    )


def _scales(blocks: Blocks, choices: Ints) -> Floats:
    return column(blocks, "scale") * MULTIPLIERS[choices]


FORMATS = (
    Format("IQ2_S", 22, 256, IQ2_S, decode_s, encode_s),
    Format("IQ2_XS", 17, 256, IQ2_XS, decode_xs, encode_xs),
    Format("IQ2_XXS", 16, 256, IQ2_XXS, decode_xxs, encode_xxs),
)
