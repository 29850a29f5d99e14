"""numba twins of `kernels/numpy/`, for generating. Importing this compiles them, or loads them from disk.

`vectors` writes SIMD instructions, `formats` reads quantized blocks with them, and `thread_pool` shares
out the work. Decode is memory-bound and prefill is compute-bound, so each has its own kernels.
"""

from llmlab.kernels import Kernels
from llmlab.kernels.numba.attention import attend
from llmlab.kernels.numba.compiling import interruptible
from llmlab.kernels.numba.elementwise import rms_norm, rotate_both
from llmlab.kernels.numba.matrix import fused_qkv, fused_swiglu, matmul
from llmlab.kernels.numba.whole_pass import fused_layers

NUMBA = Kernels(
    "numba",
    matmul=interruptible(matmul),
    rms_norm=interruptible(rms_norm),
    rope=interruptible(rotate_both),
    attend=interruptible(attend),
    fused_qkv=interruptible(fused_qkv),
    fused_swiglu=interruptible(fused_swiglu),
    fused_layers=fused_layers,
)
