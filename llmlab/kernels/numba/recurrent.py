"""A recurrent layer's convolution, and its scan, during which a head's state stays in cache."""

from itertools import product
from typing import Any

import numba
import numpy as np

from llmlab.arrays import Floats
from llmlab.kernels.numba.compiling import FLOATS, F, instructions, kernel, task
from llmlab.kernels.numba.thread_pool import POOL
from llmlab.kernels.numba.vectors import F32, I64, Memory, Total, loop
from llmlab.kernels.numpy.recurrent import scan as numpy_scan

COLUMNS = 32  # of the state. Each column has no need of the others


def causal_convolution(x: Floats, recent: Floats, taps: Floats) -> tuple[Floats, Floats]:
    """As in `kernels/numpy/recurrent.py`, in one pass."""
    if not x.shape[1] == recent.shape[1] == taps.shape[1] or len(recent) != len(taps) - 1:
        raise ValueError("The convolution does not fit its input.")
    x, recent, taps = (np.ascontiguousarray(each, F) for each in (x, recent, taps))
    return _convolved(x, recent, taps), np.concatenate(
        [recent[len(x) :], x[max(len(x) - len(recent), 0) :]]
    )


@kernel(FLOATS[2], FLOATS[2], FLOATS[2])
def _convolved(x: Any, recent: Any, taps: Any) -> Any:
    y = np.zeros(x.shape, F)
    for t in range(len(x)):
        for offset in range(len(taps)):
            at = t + offset - len(recent)
            source, tap, out = x[at] if at >= 0 else recent[at], taps[offset], y[t]
            for i in range(len(out)):
                out[i] += tap[i] * source[i]
    return y


def scan(
    q: Floats, k: Floats, v: Floats, decay: Floats, state: Floats, beta: Floats | None = None
) -> tuple[Floats, Floats]:
    """As `scan_by_token` in `kernels/numpy/recurrent.py`, which takes the shapes that do not fit."""
    tokens, (heads, key_dim, value_dim) = len(q), state.shape
    if value_dim % COLUMNS or not tokens:
        return numpy_scan(q, k, v, decay, state, beta)
    rate = np.ones_like(decay) if beta is None else beta
    widths = zip((q, k, v, decay, rate), (key_dim, key_dim, value_dim, 1, 1), strict=True)
    given = [np.ascontiguousarray(each.reshape(tokens, heads, width), F) for each, width in widths]
    old, new, y = np.ascontiguousarray(state, F), np.empty(state.shape, F), np.empty(v.shape, F)
    POOL.parallel_for(
        _one_head, heads, tokens, key_dim, value_dim, beta is not None, *given, old, new, y
    )
    return y, new


@instructions(numba.void)
def _one_token(
    code: Any,
    rows: Any,
    step: Any,
    is_delta: Any,
    q: Any,
    k: Any,
    v: Any,
    decay: Any,
    beta: Any,
    old: Any,
    new: Any,
    y: Any,
) -> None:
    """Fade some columns of the state, write the value, and read. Its rows are `step` bytes apart."""

    def read(at: Any, count: int, index: Any = 0, size: Any = 4) -> Any:
        return Memory.at(code, at).skip(index, size).read(F32, count)

    recalled, out, fade = Total(code, F32, COLUMNS), Total(code, F32, COLUMNS), read(decay, 1)
    with code.if_then(code.icmp_signed("!=", is_delta, I64(0))), loop(code, rows) as i:
        recalled.add(read(old, COLUMNS, i, step) * read(k, 1, i))
    value = (read(v, COLUMNS) - recalled.vector * fade) * read(beta, 1)
    with loop(code, rows) as i:
        row = read(old, COLUMNS, i, step) * fade + value * read(k, 1, i)
        Memory.at(code, new).skip(i, step).write(row)
        for at, ahead in product((old, new), (128, 192)):  # the next columns
            Memory.at(code, at).skip(i, step).prefetch(ahead)
        out.add(row * read(q, 1, i))
    Memory.at(code, y).write(out.vector)


@task
def _one_head(given: Any, head: int, heads: int) -> bool:
    tokens, key_dim, value_dim, is_delta, q, k, v, decay, beta, old, new, y = numba.carray(
        given, 12
    )
    for column in range(0, value_dim, COLUMNS):
        start = 4 * (head * key_dim * value_dim + column)
        for t in range(tokens):
            at = 4 * (t * heads + head)
            of_key, of_value = at * key_dim, at * value_dim + 4 * column
            _one_token(
                key_dim, 4 * value_dim, is_delta, q + of_key, k + of_key, v + of_value,
                decay + at, beta + at, (new if t else old) + start, new + start, y + of_value,
            )  # fmt: skip
    return True
