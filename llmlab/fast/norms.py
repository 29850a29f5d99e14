"""RMS norm in one pass. numpy takes five, and for one token each costs more to call than to do."""

from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.fast.addresses import F
from llmlab.fast.compiling import FLOAT, FLOATS, kernel
from llmlab.ops import norms as reference


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    if x.ndim == 2 and weight.shape == x.shape[1:]:
        return _rms_norm(np.ascontiguousarray(x, F), weight, epsilon)
    return reference.rms_norm(x, weight, epsilon)


@kernel(FLOATS[2], FLOATS[1], FLOAT)
def _rms_norm(x: Any, weight: Any, epsilon: Any) -> Any:
    out = np.empty(x.shape, F)
    for token in range(len(x)):
        squares = F(0)
        for i in range(len(weight)):
            squares += x[token, i] * x[token, i]
        inverse = F(1) / np.sqrt(squares / F(len(weight)) + epsilon)
        for i in range(len(weight)):
            out[token, i] = x[token, i] * inverse * weight[i]
    return out
