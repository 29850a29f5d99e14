"""Arithmetic that several kernels share, written so that the compiler can use vectors for it."""

from typing import Any

import numpy as np

from llmlab.fast.addresses import F
from llmlab.fast.compiling import helper

LARGEST = 2**14 - 1  # the largest rounded activation with which a block's sum still fits an int32


@helper
def exp(x: Any) -> Any:
    """Good to float32, and 0 below 1e-26, since processors are slow with the very smallest floats."""
    bounded = min(max(x, F(-60)), F(87))
    twos = np.floor(bounded * F(1.442695) + F(0.5))  # e ** x = 2 ** twos * e ** rest
    rest = bounded - twos * F(0.6931472)
    series = F(1 / 24) + rest * (F(1 / 120) + rest * F(1 / 720))
    series = F(1) + rest * (F(1) + rest * (F(1 / 2) + rest * (F(1 / 6) + rest * series)))
    return F(0) if x < F(-60) else series * np.int32((np.int32(twos) + 127) << 23).view(F)


@helper
def round_token(x: Any, levels: Any, sums: Any) -> Any:
    """One token's activations, as a scale times whole numbers, and the sum of each 32 of those."""
    bits, top = x.view(np.int32), np.int32(0)
    for i in range(len(x)):  # without their sign, floats are in the same order as their bits
        top = max(top, np.int32(bits[i] & 0x7FFFFFFF))
    scale = np.int32(top).view(F) / F(LARGEST)
    inverse = F(1) / scale if scale > F(1e-30) else F(0)
    for i in range(len(x)):
        levels[i] = np.int32(np.rint(x[i] * inverse))
    for group in range(len(sums)):
        total = np.int32(0)
        for i in range(32):
            total = np.int32(total + levels[np.uint64(32 * group + i)])
        sums[group] = total
    return scale
