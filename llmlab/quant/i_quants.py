"""I-quants: below 4 bits, weights are stored 4 or 8 at a time, as the nearest vector in a codebook.

IQ3 has codebooks of 256 or 512 vectors of 4 magnitudes, and IQ2 of 256, 512 or 1,024 vectors of 8.
IQ1 has 2,048 vectors of -1, 0 and 1, shifted a little up or down.
"""

import tomllib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from llmlab.arrays import Bools, Floats, Ints
from llmlab.quant.fitting import Fit, fit_groups, span
from llmlab.quant.format import (
    Blocks,
    Format,
    Scaled,
    column,
    join_words,
    pack,
    pack_blocks,
    split_words,
    unpack,
)

IQ3_XXS = np.dtype([("scale", "<f2"), ("indices", "u1", 64), ("signs_and_multipliers", "<u4", 8)])
IQ3_S = np.dtype([
    ("scale", "<f2"), ("indices", "u1", 64), ("high_bits", "u1", 8), ("signs", "u1", 32),
    ("multipliers", "u1", 4),
])  # fmt: skip
_IQ2_XXS_GROUP = np.dtype([("indices", "u1", 4), ("signs", "<u4")])
IQ2_XXS = np.dtype([("scale", "<f2"), ("groups", _IQ2_XXS_GROUP, 8)])
IQ2_XS = np.dtype([("scale", "<f2"), ("indices_and_signs", "<u2", 32), ("multipliers", "u1", 8)])
IQ2_S = np.dtype([
    ("scale", "<f2"), ("indices", "u1", 32), ("signs", "u1", 32), ("high_bits", "u1", 8),
    ("multipliers", "u1", 8),
])  # fmt: skip
# A group's word holds the 3 high bits of its four indices, a 3-bit multiplier and the shift's sign.
IQ1_S = np.dtype([("scale", "<f2"), ("indices", "u1", 32), ("groups", "<u2", 8)])
# Each word holds four 3-bit multipliers, and a quarter of the block's float16 scale.
IQ1_M = np.dtype([("indices", "u1", 32), ("high_bits", "u1", 16), ("scales", "<u2", 4)])

IQ3_XXS_MULTIPLIERS, IQ3_S_MULTIPLIERS = span(0.5, 15.5) / 2, span(1, 31, 2)
IQ2_MULTIPLIERS = span(0.5, 15.5) / 4
IQ1_MULTIPLIERS, IQ1_PEAKS = span(1, 15, 2), span(1.2, 2.4, 0.4)
IQ1_SHIFT = np.float32(0.125)


@cache
def _grids() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("grids.toml").read_text(encoding="utf-8"))


@cache
def grid(name: str) -> Floats:
    """The codebook with that name, as [entries, 4 or 8]."""
    digits = [list(map(int, entry)) for entry in _grids()[name]["entries"].split()]
    return np.array(_grids()[name]["values"], np.float32)[digits]


def nearest_vectors(book: Floats, x: Floats) -> Ints:
    """For [..., n], the index of the nearest entry to each run of 4 or 8 numbers."""
    vectors, half_squares = x.reshape(-1, book.shape[1]), np.vecdot(book, book) / 2
    parts = np.split(vectors, range(256, len(vectors), 256))  # keeps the table of scores small
    indices = [(part @ book.T - half_squares).argmax(axis=1) for part in parts]
    return np.concatenate(indices).reshape(*x.shape[:-1], -1)


@dataclass(frozen=True)
class SignedBook:
    """A codebook of magnitudes. The signs are stored separately, one bit for each weight."""

    name: str
    even_signs: bool  # only 7 signs of 8 are stored; the last makes the count of minuses even

    def levels(self, indices: Ints, signs: Ints) -> Floats:
        """Indices [blocks, vectors] and signs [blocks, 32] to levels [blocks, 256]."""
        if self.even_signs:
            signs = signs | (np.bitwise_count(signs) & 1) << 7
        magnitudes = grid(self.name)[indices].reshape(len(indices), -1)
        return np.where(split_words(signs, bits=1, count=8), -magnitudes, magnitudes)

    def fit(self, weights: Floats, group: int, multipliers: Floats) -> tuple[Fit, Ints, Ints]:
        """Weights [blocks, 256] to their scales, indices and signs."""
        peaks = span(0.6, 1.3, 0.1) * self._largest
        fit = fit_groups(weights.reshape(len(weights), -1, group), self._snap, peaks, multipliers)
        indices, negative = self._codes(fit.targets.reshape(weights.shape))
        return fit, indices, join_words(negative.astype(int), bits=1, count=8)

    @cached_property
    def _largest(self) -> float:
        return float(grid(self.name).max())

    def _snap(self, x: Floats) -> Floats:
        indices, negative = self._codes(x)
        magnitudes = grid(self.name)[indices].reshape(x.shape)
        return np.where(negative, -magnitudes, magnitudes)

    def _codes(self, x: Floats) -> tuple[Ints, Bools]:
        eights = x.reshape(-1, 8)
        negative = eights < 0
        if self.even_signs:  # where the count is odd, the smallest weight takes the wrong sign
            odd = np.flatnonzero(negative.sum(axis=1) % 2)
            negative[odd, np.abs(eights[odd]).argmin(axis=1)] ^= True
        negative = negative.reshape(x.shape)
        return nearest_vectors(grid(self.name), np.where(negative, -x, x)), negative


IQ3_XXS_BOOK = SignedBook("IQ3_XXS", even_signs=True)
IQ3_S_BOOK = SignedBook("IQ3_S", even_signs=False)
IQ2_XXS_BOOK = SignedBook("IQ2_XXS", even_signs=True)
IQ2_XS_BOOK = SignedBook("IQ2_XS", even_signs=True)
IQ2_S_BOOK = SignedBook("IQ2_S", even_signs=False)


def split_sign_words(words: Ints) -> tuple[Ints, Ints]:
    """The signs and the multiplier in an XXS group's 32-bit word: four sets of 7 bits, then 4 bits."""
    return split_words(words, bits=7, count=4), words >> 28


def join_sign_words(signs: Ints, choices: Ints) -> Ints:
    return join_words(signs, bits=7, count=4) | choices << 28


def decode_iq3_xxs(blocks: Blocks) -> Scaled:
    signs, choices = split_sign_words(blocks["signs_and_multipliers"])
    scales = column(blocks, "scale") * IQ3_XXS_MULTIPLIERS[choices]
    return Scaled(IQ3_XXS_BOOK.levels(blocks["indices"], signs), scales)


def encode_iq3_xxs(weights: Floats) -> Blocks:
    fit, indices, signs = IQ3_XXS_BOOK.fit(weights, 32, IQ3_XXS_MULTIPLIERS)
    words = join_sign_words(signs, fit.choices)
    return pack_blocks(IQ3_XXS, scale=fit.scale, indices=indices, signs_and_multipliers=words)


def decode_iq3_s(blocks: Blocks) -> Scaled:
    indices = blocks["indices"] | unpack(blocks["high_bits"], bits=1, run=1).astype(int) << 8
    choices = unpack(blocks["multipliers"], bits=4, run=1)
    scales = column(blocks, "scale") * IQ3_S_MULTIPLIERS[choices]
    return Scaled(IQ3_S_BOOK.levels(indices, blocks["signs"]), scales)


def encode_iq3_s(weights: Floats) -> Blocks:
    fit, indices, signs = IQ3_S_BOOK.fit(weights, 32, IQ3_S_MULTIPLIERS)
    return pack_blocks(
        IQ3_S,
        scale=fit.scale,
        indices=indices & 255,
        high_bits=pack(indices >> 8, bits=1, run=1),
        signs=signs,
        multipliers=pack(fit.choices, bits=4, run=1),
    )


def decode_iq2_xxs(blocks: Blocks) -> Scaled:
    signs, choices = split_sign_words(blocks["groups"]["signs"])
    indices = blocks["groups"]["indices"].reshape(len(blocks), -1)
    return Scaled(IQ2_XXS_BOOK.levels(indices, signs), _iq2_scales(blocks, choices))


def encode_iq2_xxs(weights: Floats) -> Blocks:
    fit, indices, signs = IQ2_XXS_BOOK.fit(weights, 32, IQ2_MULTIPLIERS)
    words = join_sign_words(signs, fit.choices).reshape(-1)
    groups = pack_blocks(_IQ2_XXS_GROUP, signs=words, indices=indices)
    return pack_blocks(IQ2_XXS, scale=fit.scale, groups=groups)


def decode_iq2_xs(blocks: Blocks) -> Scaled:
    words, choices = blocks["indices_and_signs"], unpack(blocks["multipliers"], bits=4, run=1)
    return Scaled(IQ2_XS_BOOK.levels(words & 511, words >> 9), _iq2_scales(blocks, choices))


def encode_iq2_xs(weights: Floats) -> Blocks:
    fit, indices, signs = IQ2_XS_BOOK.fit(weights, 16, IQ2_MULTIPLIERS)
    words, multipliers = indices | (signs & 127) << 9, pack(fit.choices, bits=4, run=1)
    return pack_blocks(IQ2_XS, scale=fit.scale, indices_and_signs=words, multipliers=multipliers)


def decode_iq2_s(blocks: Blocks) -> Scaled:
    indices = blocks["indices"] | unpack(blocks["high_bits"], bits=2, run=1).astype(int) << 8
    choices = unpack(blocks["multipliers"], bits=4, run=1)
    return Scaled(IQ2_S_BOOK.levels(indices, blocks["signs"]), _iq2_scales(blocks, choices))


def encode_iq2_s(weights: Floats) -> Blocks:
    fit, indices, signs = IQ2_S_BOOK.fit(weights, 16, IQ2_MULTIPLIERS)
    return pack_blocks(
        IQ2_S,
        scale=fit.scale,
        indices=indices & 255,
        signs=signs,
        high_bits=pack(indices >> 8, bits=2, run=1),
        multipliers=pack(fit.choices, bits=4, run=1),
    )


def _iq2_scales(blocks: Blocks, choices: Ints) -> Floats:
    return column(blocks, "scale") * IQ2_MULTIPLIERS[choices]


@cache
def _iq1_book() -> Floats:
    """IQ1's codebook shifted up, then shifted down: [4096, 8]. Bit 11 of an index picks the shift."""
    return np.vstack([grid("IQ1") + IQ1_SHIFT, grid("IQ1") - IQ1_SHIFT])


def decode_iq1_s(blocks: Blocks) -> Scaled:
    words = blocks["groups"]
    high = split_words(words, bits=3, count=4) | np.repeat(words >> 15, 4, axis=1) << 3
    scales = column(blocks, "scale") * IQ1_MULTIPLIERS[words >> 12 & 7]
    return Scaled(_iq1_book()[blocks["indices"] | high << 8].reshape(len(blocks), -1), scales)


def encode_iq1_s(weights: Floats) -> Blocks:
    def indices_of(x: Floats) -> Ints:  # a group shifts down if its weights sum to less than 0
        down = x.sum(axis=-1, keepdims=True) < 0
        return nearest_vectors(grid("IQ1"), x - np.where(down, -IQ1_SHIFT, IQ1_SHIFT)) + 2048 * down

    groups = weights.reshape(-1, 8, 32)
    fit = fit_groups(
        groups, lambda x: _iq1_book()[indices_of(x)].reshape(x.shape), IQ1_PEAKS, IQ1_MULTIPLIERS
    )
    indices = indices_of(fit.targets)  # [blocks, 8, 4]
    high = join_words(indices >> 8, bits=3, count=4)[..., 0]
    words = high | fit.choices << 12 | indices[..., 0] >> 11 << 15
    return pack_blocks(IQ1_S, scale=fit.scale, indices=indices & 255, groups=words)


def decode_iq1_m(blocks: Blocks) -> Scaled:
    indices = blocks["indices"] | unpack(blocks["high_bits"], bits=4, run=1).astype(int) << 8
    scale = join_words(blocks["scales"] >> 12, bits=4, count=4).astype("<u2").view("<f2")
    choices = split_words(blocks["scales"], bits=3, count=4)
    scales = scale.astype(np.float32) * IQ1_MULTIPLIERS[choices]
    return Scaled(_iq1_book()[indices].reshape(len(blocks), -1), scales)


def encode_iq1_m(weights: Floats) -> Blocks:
    def snap(x: Floats) -> Floats:
        return _iq1_book()[nearest_vectors(_iq1_book(), x)].reshape(x.shape)

    fit = fit_groups(weights.reshape(-1, 16, 16), snap, IQ1_PEAKS, IQ1_MULTIPLIERS)
    indices = nearest_vectors(_iq1_book(), fit.targets)
    quarters = split_words(fit.scale.astype("<f2").view("<u2"), bits=4, count=4)
    words = join_words(fit.choices, bits=3, count=4) | quarters << 12
    high_bits = pack(indices >> 8, bits=4, run=1)
    return pack_blocks(IQ1_M, indices=indices & 255, high_bits=high_bits, scales=words)


CODEBOOK_FORMATS = (
    Format("IQ3_S", 21, 256, IQ3_S, decode_iq3_s, encode_iq3_s),
    Format("IQ3_XXS", 18, 256, IQ3_XXS, decode_iq3_xxs, encode_iq3_xxs),
    Format("IQ2_S", 22, 256, IQ2_S, decode_iq2_s, encode_iq2_s),
    Format("IQ2_XS", 17, 256, IQ2_XS, decode_iq2_xs, encode_iq2_xs),
    Format("IQ2_XXS", 16, 256, IQ2_XXS, decode_iq2_xxs, encode_iq2_xxs),
    Format("IQ1_M", 29, 256, IQ1_M, decode_iq1_m, encode_iq1_m),
    Format("IQ1_S", 19, 256, IQ1_S, decode_iq1_s, encode_iq1_s),
)
