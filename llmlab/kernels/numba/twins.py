"""The fast kernels, gathered. Importing this compiles them, or loads them from disk."""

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
