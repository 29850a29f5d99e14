"""Rounding activations, which is why a quantized model's logits differ from engine to engine.

Processors multiply small whole numbers faster than floats. So before a product with quantized
weights, an engine quantizes the activations too.
"""

import numpy as np

from llmlab.arrays import Floats
from llmlab.ops.matrix import Matrix, matmul
from llmlab.quant.table import find_format


def round_activations(x: Floats, bits: int, block: int) -> Floats:
    """[tokens, width], with each `block` of features moved to a scale times whole numbers."""
    blocks = x.reshape(len(x), x.shape[1] // block, block)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / (2 ** (bits - 1) - 1)
    levels = np.rint(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales > 0))
    return (levels * scales).reshape(x.shape)


def matmul_as_llama_cpp(x: Floats, matrix: Matrix) -> Floats:
    """It rounds to 8 bits, in blocks of the same size as the weights'. The fast kernels keep 15."""
    block = find_format(matrix.type).block_size
    return matmul(x if block == 1 else round_activations(x, bits=8, block=block), matrix)
