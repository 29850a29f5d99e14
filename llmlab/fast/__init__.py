"""numba twins of `llmlab.ops`, for generating. Importing this compiles them, or loads them from disk.

`vectors` writes instructions, `formats` reads blocks with them, and `crew` shares work among threads.
A few tokens wait on memory, and many wait on arithmetic, so there are two ways to multiply, `by_rows`
and `by_tiles`, and two ways to attend.
"""

from collections.abc import Callable
from typing import Any

from llmlab.fast import attention, matrix, norms, rope
from llmlab.fast.compiling import interruptible
from llmlab.ops.kernels import Kernels

_TWINS: tuple[Callable[..., Any], ...] = (
    matrix.matmul,
    matrix.matmuls,
    matrix.gated,
    norms.rms_norm,
    rope.rotate,
    attention.attend,
)
NUMBA = Kernels("numba", *map(interruptible, _TWINS))
