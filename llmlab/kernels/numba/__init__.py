"""numba twins of `kernels/numpy/`, for generating. `twins` lists them.

`vectors` writes SIMD instructions, `formats` reads quantized blocks with them, and `thread_pool` shares
out the work. Decode is memory-bound and prefill is compute-bound, so each has its own kernels.
"""
