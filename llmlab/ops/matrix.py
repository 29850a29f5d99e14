"""Multiplying by a matrix that is stored in blocks."""

from dataclasses import dataclass
from functools import cached_property

from llmlab.arrays import Bytes, Floats, Ints
from llmlab.quant import dequantize


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights [outputs, inputs], as the file stores them."""

    blocks: Bytes  # [outputs, bytes a row]
    type: str

    @cached_property
    def floats(self) -> Floats:
        """The decoded copy, made at first use and kept."""
        return dequantize(self.blocks, self.type)

    def rows(self, which: Ints | slice) -> Floats:
        return dequantize(self.blocks[which], self.type)


def matmul(x: Floats, matrix: Matrix) -> Floats:
    """[tokens, inputs] -> [tokens, outputs]"""
    return x @ matrix.floats.T
