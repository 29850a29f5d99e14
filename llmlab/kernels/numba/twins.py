"""The fast kernels, gathered. Importing this compiles them, or loads them from disk."""

from llmlab.kernels import Kernels
from llmlab.kernels.numba.attention import attend
from llmlab.kernels.numba.compiling import interruptible
from llmlab.kernels.numba.elementwise import rms_norm, rotate_both, silu
from llmlab.kernels.numba.matrix import fused_swiglu, matmul, matmuls
from llmlab.kernels.numba.recurrent import causal_convolution, scan
from llmlab.kernels.numba.whole_pass import fused_layers

NUMBA = Kernels(
    "numba",
    matmul=interruptible(matmul),
    rms_norm=interruptible(rms_norm),
    rope=interruptible(rotate_both),
    attend=interruptible(attend),
    silu=interruptible(silu),
    convolve=interruptible(causal_convolution),
    scan=interruptible(scan),
    matmuls=interruptible(matmuls),
    fused_swiglu=interruptible(fused_swiglu),
    fused_layers=fused_layers,
)
