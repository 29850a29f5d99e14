"""Arrays as plain addresses, which is how they reach other threads and the innermost loops."""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from llmlab.fast.compiling import helper, instructions
from llmlab.fast.vectors import Memory

F = np.float32


@helper
def address(array: Any) -> Any:
    return np.int64(array.ctypes.data)


@instructions(numba.types.voidptr)
def _pointer(code: Any, at: Any) -> Any:
    return Memory.at(code, at).pointer


@helper
def array_at(at: int, shape: Any, type: Any) -> Any:
    return numba.carray(_pointer(at), shape, type)


def aligned(rows: int, columns: int) -> Any:
    """Empty floats that start on a cache line. A vector that lies across two is read at half speed."""
    spare = np.empty(rows * columns + 16, F)
    start = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[start : start + rows * columns].reshape(rows, columns)


scratch = helper(aligned)  # the same, for compiled code


@intrinsic
def keep_alive(context: Any, arrays: Any) -> Any:
    """numba frees an array after its last mention, even if its address is still in use."""
    return numba.void(arrays), lambda target, *_: target.get_dummy_value()
