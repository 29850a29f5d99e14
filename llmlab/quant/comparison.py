"""Comparing formats: the size and the error that each one gives on the same weights."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import Floats, as_numbers
from llmlab.checks import one_or_many
from llmlab.errors import InputError
from llmlab.quant.table import BLOCK_FORMATS, dequantize, find_format, quantize

BLOCK = 256  # every format's block divides this
SAMPLE_BLOCKS = 128


@dataclass(frozen=True)
class Cost:
    bits: float  # for each weight, with its share of the scales
    error: float  # the RMS error, divided by the RMS of the weights


@dataclass(frozen=True, eq=False)
class FormatCosts(Mapping[str, Cost]):
    """Each format's `bits` and `error`, by name, largest format first."""

    costs: Mapping[str, Cost]
    weights: int  # how many were measured

    def __getitem__(self, name: str) -> Cost:
        return self.costs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.costs)

    def __len__(self) -> int:
        return len(self.costs)


def compare_formats(array: ArrayLike, types: str | Iterable[str] | None = None) -> FormatCosts:
    """Quantize an even sample of `array` in each format, and measure how far the weights move."""
    weights = as_numbers("array", array).reshape(-1)
    blocks = weights[: len(weights) // BLOCK * BLOCK].reshape(-1, BLOCK)
    sample = blocks[:: max(1, len(blocks) // SAMPLE_BLOCKS)][:SAMPLE_BLOCKS].astype(np.float32)
    if not sample.any():
        raise InputError(f"array must have at least {BLOCK} weights, and not only zeros.")
    formats = BLOCK_FORMATS if types is None else map(find_format, one_or_many(types))
    costs = {
        format.name: Cost(format.bits_per_weight, relative_error(sample, format.name))
        for format in sorted(formats, key=lambda format: -format.bits_per_weight)
    }
    return FormatCosts(costs, sample.size)


def relative_error(weights: Floats, type: str) -> float:
    moved = dequantize(quantize(weights, type), type) - weights
    return float(np.linalg.norm(moved) / np.linalg.norm(weights))
