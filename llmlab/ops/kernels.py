"""The one record through which the decoder reaches its heavy arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass

from llmlab.arrays import Floats
from llmlab.ops import attention, matrix, norms


@dataclass(frozen=True)
class Kernels:
    name: str
    matmul: Callable[[Floats, matrix.Matrix], Floats]
    rms_norm: Callable[[Floats, Floats, float], Floats]
    attend: Callable[[Floats, Floats, Floats, attention.Scoring], Floats]


NUMPY = Kernels("numpy", matrix.matmul, norms.rms_norm, attention.attend)
