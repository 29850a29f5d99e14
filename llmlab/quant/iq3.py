"""About 3 bits a weight: codebooks of 256 or 512 vectors of 4 magnitudes."""

import numpy as np

from llmlab.arrays import Floats
from llmlab.quant.bits import pack, unpack
from llmlab.quant.codebooks import SignedBook, join_sign_words, split_sign_words
from llmlab.quant.fitting import span
from llmlab.quant.format import Blocks, Format, Scaled, column, pack_blocks

IQ3_XXS = np.dtype([("scale", "<f2"), ("indices", "u1", 64), ("signs_and_multipliers", "<u4", 8)])
IQ3_S = np.dtype([
    ("scale", "<f2"), ("indices", "u1", 64), ("high_bits", "u1", 8), ("signs", "u1", 32),
    ("multipliers", "u1", 4),
])  # fmt: skip

XXS, XXS_MULTIPLIERS = SignedBook("IQ3_XXS", even_signs=True), span(0.5, 15.5) / 2
S, S_MULTIPLIERS = SignedBook("IQ3_S", even_signs=False), span(1, 31, 2)


def decode_xxs(blocks: Blocks) -> Scaled:
    signs, choices = split_sign_words(blocks["signs_and_multipliers"])
    scales = column(blocks, "scale") * XXS_MULTIPLIERS[choices]
    return Scaled(XXS.levels(blocks["indices"], signs), scales)


def encode_xxs(weights: Floats) -> Blocks:
    fit, indices, signs = XXS.fit(weights, 32, XXS_MULTIPLIERS)
    words = join_sign_words(signs, fit.choices)
    return pack_blocks(IQ3_XXS, scale=fit.scale, indices=indices, signs_and_multipliers=words)


def decode_s(blocks: Blocks) -> Scaled:
    indices = blocks["indices"] | unpack(blocks["high_bits"], bits=1, run=1).astype(int) << 8
    scales = column(blocks, "scale") * S_MULTIPLIERS[unpack(blocks["multipliers"], bits=4, run=1)]
    return Scaled(S.levels(indices, blocks["signs"]), scales)


def encode_s(weights: Floats) -> Blocks:
    fit, indices, signs = S.fit(weights, 32, S_MULTIPLIERS)
    return pack_blocks(
        IQ3_S,
        scale=fit.scale,
        indices=indices & 255,
        high_bits=pack(indices >> 8, bits=1, run=1),
        signs=signs,
        multipliers=pack(fit.choices, bits=4, run=1),
    )


FORMATS = (
    Format("IQ3_S", 21, 256, IQ3_S, decode_s, encode_s),
    Format("IQ3_XXS", 18, 256, IQ3_XXS, decode_xxs, encode_xxs),
)
