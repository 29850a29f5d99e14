"""Comparing formats: the size and the error that each one gives on the same weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import Floats, as_numbers, result_of
from llmlab.checks import check_number, check_text, check_type, one_or_many
from llmlab.errors import InputError
from llmlab.quant.table import BLOCK_FORMATS, FORMATS, dequantize, find_format, quantize

BLOCK = 256  # every format's block divides this
SAMPLE_BLOCKS = 128


@dataclass(frozen=True)
class CustomFormat:
    """A format of your own. `round` takes float32 [rows, columns], and gives what would be read back."""

    name: str
    bits: float  # for each weight, with its share of any scales
    round: Callable[[Floats], ArrayLike]

    def __post_init__(self) -> None:
        check_text("A format's name", self.name)
        check_number("bits", self.bits, low=0.01, high=64)
        check_type("round", self.round, Callable, "a function of an array")
        if self.name.upper() in FORMATS:
            raise InputError(f"{self.name} is one of GGUF's formats. Give yours another name.")

    def __call__(self, weights: Floats) -> Floats:
        return result_of(f"The format {self.name}", self.round(weights.copy()), weights.shape)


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


def compare_formats(
    array: ArrayLike, types: str | CustomFormat | Iterable[str | CustomFormat] | None = None
) -> FormatCosts:
    """Quantize an even sample of `array` in each format, and measure how far the weights move."""
    weights = as_numbers("array", array).reshape(-1)
    blocks = weights[: len(weights) // BLOCK * BLOCK].reshape(-1, BLOCK)
    sample = blocks[:: max(1, len(blocks) // SAMPLE_BLOCKS)][:SAMPLE_BLOCKS].astype(np.float32)
    if not sample.any():
        raise InputError(f"array must have at least {BLOCK} weights, and not only zeros.")
    costs = {}
    for each in [format.name for format in BLOCK_FORMATS] if types is None else one_or_many(types):
        if isinstance(each, CustomFormat):
            name, bits, rounded = each.name, each.bits, each(sample)
        else:
            name, bits = find_format(each).name, find_format(each).bits_per_weight
            rounded = dequantize(quantize(sample, name), name)
        costs[name] = Cost(bits, float(np.linalg.norm(rounded - sample) / np.linalg.norm(sample)))
    return FormatCosts(dict(sorted(costs.items(), key=lambda item: -item[1].bits)), sample.size)
