"""RMS norm, RoPE and SiLU. For one token, numpy's calls cost more than its arithmetic."""

from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.kernels.numba.compiling import (
    COS_SIN,
    FLOAT,
    FLOATS,
    INT,
    STRIDED,
    F,
    exp,
    helper,
    kernel,
)
from llmlab.kernels.numpy.activations import rms_norm as numpy_rms_norm
from llmlab.kernels.numpy.rope import CosSin, Rotate, rotate_halves, rotate_neighbours


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    if x.size and weight.shape == x.shape[-1:]:
        rows = np.ascontiguousarray(x, F).reshape(-1, len(weight))
        return norm_rows(rows, weight, epsilon).reshape(x.shape)
    return numpy_rms_norm(x, weight, epsilon)


@kernel(FLOATS[2], FLOATS[1], FLOAT)
def norm_rows(x: Any, weight: Any, epsilon: Any) -> Any:
    out = np.empty(x.shape, F)
    for token in range(len(x)):
        squares = F(0)
        for i in range(len(weight)):
            squares += x[token, i] * x[token, i]
        inverse = F(1) / np.sqrt(squares / F(len(weight)) + epsilon)
        for i in range(len(weight)):
            out[token, i] = x[token, i] * inverse * weight[i]
    return out


FEW = 12  # tokens. With more, the cost of calling numpy no longer matters


def rotate_both(rotate: Rotate, q: Floats, k: Floats, cos_sin: CosSin) -> tuple[Floats, Floats]:
    if len(q) <= FEW and rotate is rotate_neighbours:
        return _rotate_both(q, k, cos_sin, 2, 1)
    if len(q) <= FEW and rotate is rotate_halves:
        return _rotate_both(q, k, cos_sin, 1, cos_sin.shape[1])
    return rotate(q, cos_sin), rotate(k, cos_sin)


@helper
def rotated(x: Any, cos_sin: Any, step: int, apart: int) -> Any:
    """Apply RoPE. Pair i is the feature at i * step and the one that is `apart` after it."""
    out = np.empty(x.shape, F)
    for token in range(x.shape[0]):
        for head in range(x.shape[1]):
            before, after = x[token, head], out[token, head]
            for still in range(2 * cos_sin.shape[1], len(after)):
                after[still] = before[still]
            for pair in range(cos_sin.shape[1]):
                i, factor = np.uint64(pair * step), cos_sin[token, pair]
                j = i + np.uint64(apart)  # unsigned, so that numba need not allow for x[-1]
                after[i] = before[i] * factor.real - before[j] * factor.imag
                after[j] = before[i] * factor.imag + before[j] * factor.real
    return out


@kernel(STRIDED, STRIDED, COS_SIN, INT, INT)
def _rotate_both(q: Any, k: Any, cos_sin: Any, step: int, apart: int) -> Any:
    return rotated(q, cos_sin, step, apart), rotated(k, cos_sin, step, apart)


def silu(x: Floats) -> Floats:
    return _silu(np.ascontiguousarray(x, F).reshape(-1)).reshape(x.shape)


@kernel(FLOATS[1])
def _silu(x: Any) -> Any:
    out = np.empty(len(x), F)
    for i in range(len(x)):
        out[i] = x[i] / (F(1) + exp(-x[i]))
    return out


@helper
def silu_times(gate: Any, up: Any) -> None:
    """silu(gate) * up, written over `gate`. Both are flat."""
    for i in range(len(gate)):
        gate[i] *= up[i] / (F(1) + exp(-gate[i]))
