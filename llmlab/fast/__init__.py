"""numba twins of `llmlab.ops`, for generating. Importing this compiles them, or loads them from disk.

`vectors` writes instructions, `formats` reads blocks with them, and `crew` shares work among threads.
A few tokens wait on memory, and many wait on arithmetic, so there are two ways to multiply, `by_rows`
and `by_tiles`, and two ways to attend.
"""

from llmlab.fast import attention, matrix, norms, rope
from llmlab.ops.kernels import Kernels

NUMBA = Kernels(
    "numba",
    matrix.matmul,
    matrix.matmuls,
    matrix.gated,
    norms.rms_norm,
    rope.rotate,
    attention.attend,
)
