"""Multiplying by a matrix that is stored in blocks.

numpy multiplies floats, so the blocks must be decoded first. A decoded copy is quick to use again,
but is 7 times the size of a 4-bit matrix. So copies are kept only while a budget lasts.
"""

import time
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from llmlab.arrays import Bytes, Floats, Ints
from llmlab.quant import dequantize
from llmlab.quant.table import find_format

WEIGHTS_A_PIECE = 2**18


@dataclass
class Budget:
    """Bytes that a model may still spend on decoded copies."""

    left: float
    seconds: float = 0  # spent on making them, which timings leave out

    def spend(self, nbytes: int) -> bool:
        affordable = nbytes <= self.left
        self.left -= nbytes if affordable else 0
        return affordable


@dataclass(frozen=True, eq=False, repr=False)
class Matrix:
    """Weights [outputs, inputs], as the file stores them. `np.asarray` decodes a copy."""

    blocks: Bytes  # [outputs, bytes a row]
    type: str
    inputs: int
    budget: Budget

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks), self.inputs

    def __repr__(self) -> str:
        return f"Matrix({self.shape}, {self.type})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Floats:
        return np.array(self.rows(slice(None)), dtype)

    @cached_property
    def kept(self) -> Floats | None:
        """The whole matrix as floats, if that is free or the budget allows it."""
        if self.type == "F32":
            return self.blocks.view(np.float32)
        if not self.budget.spend(4 * len(self.blocks) * self.inputs):
            return None
        started = time.perf_counter()
        floats = self.rows(slice(None))
        floats.flags.writeable = False  # or an edit would change the model, if the budget allowed
        self.budget.seconds += time.perf_counter() - started
        return floats

    def floats(self) -> Floats:
        """The whole matrix: the kept copy, if there is one."""
        return self.rows(slice(None)) if self.kept is None else self.kept

    def part(self, rows: Ints | slice) -> "Matrix":
        return replace(self, blocks=self.blocks[rows])

    def rows(self, which: Ints | slice) -> Floats:
        return dequantize(self.blocks[which], self.type)


def matmul(x: Floats, matrix: Matrix) -> Floats:
    """[tokens, inputs] -> [tokens, outputs]"""
    if matrix.kept is not None:
        return x @ matrix.kept.T
    # Decode a few rows, use them and let them go. With many tokens, larger pieces multiply better.
    step = max(1, WEIGHTS_A_PIECE * min(len(x), 16) // matrix.inputs)
    product = np.empty((len(x), len(matrix.blocks)), np.float32)
    for start in range(0, len(matrix.blocks) if len(x) else 0, step):
        rows = slice(start, start + step)
        product[:, rows] = x @ matrix.rows(rows).T
    return product


def round_activations(x: Floats, bits: int, block: int) -> Floats:
    """Quantize x [tokens, inputs]: each `block` of features becomes a scale times whole numbers.

    Processors multiply small whole numbers faster than floats, so engines do this before a product
    with quantized weights. It is why a quantized model's logits differ from engine to engine.
    """
    blocks = x.reshape(len(x), x.shape[1] // block, block)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / (2 ** (bits - 1) - 1)
    levels = np.rint(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales > 0))
    return (levels * scales).reshape(x.shape)


def matmul_as_llama_cpp(x: Floats, matrix: Matrix) -> Floats:
    """`matmul`, with the activations first rounded to 8 bits, as llama.cpp rounds them."""
    block = find_format(matrix.type).block_size
    return matmul(x if block == 1 else round_activations(x, bits=8, block=block), matrix)
