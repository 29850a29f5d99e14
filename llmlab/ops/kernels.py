"""The one record through which the decoder reaches its heavy arithmetic."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from llmlab.arrays import Floats
from llmlab.ops import attention, matrix, norms, rope, rounding
from llmlab.ops.activations import Activation
from llmlab.ops.matrix import Matrix

Matmul = Callable[[Floats, Matrix], Floats]


@dataclass(frozen=True)
class Kernels:
    name: str
    matmul: Matmul
    # These two are only matmuls, but other kernels can save time by taking them together.
    matmuls: Callable[[Floats, Matrix, Matrix, Matrix], tuple[Floats, Floats, Floats]]
    gated: Callable[[Floats, Matrix, Matrix, Matrix, Activation], Floats]
    rms_norm: Callable[[Floats, Floats, float], Floats]
    rotate: Callable[[rope.Layout, Floats, Floats, rope.Turns], tuple[Floats, Floats]]
    attend: Callable[[Floats, Floats, Floats, attention.Scoring], Floats]


def thread_count() -> int:
    """One for each real core that this process may use. Past 8, memory is what holds them back."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("NUMBA_NUM_THREADS", "")
    if asked.isdecimal():
        return max(int(asked), 1)
    return min(usable or 1, psutil.cpu_count(logical=False) or 1, 8)


def in_numpy(name: str, matmul: Matmul) -> Kernels:
    def matmuls(x: Floats, q: Matrix, k: Matrix, v: Matrix) -> tuple[Floats, Floats, Floats]:
        return matmul(x, q), matmul(x, k), matmul(x, v)

    def gated(x: Floats, gate: Matrix, up: Matrix, down: Matrix, activation: Activation) -> Floats:
        return matmul(activation(matmul(x, gate)) * matmul(x, up), down)

    return Kernels(name, matmul, matmuls, gated, norms.rms_norm, rope.rotate, attention.attend)


NUMPY = in_numpy("numpy", matrix.matmul)
ROUNDED = in_numpy("rounded", rounding.matmul_as_llama_cpp)
