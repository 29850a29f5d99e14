"""Below 4 bits, weights are stored 4 or 8 at a time, as the nearest vector in a fixed codebook."""

import tomllib
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from llmlab.arrays import Bools, Floats, Ints
from llmlab.quant.bits import join_words, split_words
from llmlab.quant.fitting import Fit, fit_groups, span


@cache
def _grids() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("grids.toml").read_text(encoding="utf-8"))


@cache
def grid(name: str) -> Floats:
    """A codebook, [entries, 4 or 8]."""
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
    """A codebook of magnitudes, with the signs stored apart, 8 weights to a byte."""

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


def split_sign_words(words: Ints) -> tuple[Ints, Ints]:
    """The XXS formats give a group one 32-bit word: four sets of 7 signs, then its multiplier."""
    return split_words(words, bits=7, count=4), words >> 28


def join_sign_words(signs: Ints, choices: Ints) -> Ints:
    return join_words(signs, bits=7, count=4) | choices << 28
