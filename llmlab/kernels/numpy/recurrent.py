"""The arithmetic of recurrent layers, which keep a state of fixed size in place of a KV cache.

Attention keeps every key and value. These layers keep only the sum of their outer products, one
matrix for each head, and let it fade. A query times that matrix gives back a blend of the values.
"""

import numpy as np

from llmlab.arrays import Floats

CHUNK = 64  # tokens


def causal_convolution(
    x: Floats,  # [tokens, channels]
    recent: Floats,  # [width - 1, channels]: the inputs before these
    taps: Floats,  # [width, channels], the oldest first
) -> tuple[Floats, Floats]:
    """Each channel becomes a weighted sum of its own last few values. Also gives the new `recent`."""
    inputs = np.concatenate([recent, x])
    y = taps[0] * inputs[: len(x)]
    for offset in range(1, len(taps)):
        y += taps[offset] * inputs[offset : offset + len(x)]
    return y, inputs[len(x) :].copy()


def scan_by_token(
    q: Floats,  # [tokens, heads, key_dim]
    k: Floats,  # [tokens, heads, key_dim]
    v: Floats,  # [tokens, heads, value_dim]
    decay: Floats,  # [tokens, heads]: the share of the state that outlasts each token
    state: Floats,  # [heads, key_dim, value_dim]
    beta: Floats | None = None,  # [tokens, heads]
) -> tuple[Floats, Floats]:  # [tokens, heads, value_dim], and the new state
    """Fade the state, write a value under its key, and read with the query. That is Mamba-2.

    With `beta` it is the delta rule. That writes only the difference from what the key already
    gives, so a new value replaces the old one. A `beta` of 1 replaces it wholly.
    """
    y = np.empty(v.shape, np.float32)
    for t in range(len(q)):
        state, value = state * decay[t, :, None, None], v[t]
        if beta is not None:
            value = beta[t, :, None] * (value - _look_up(k[t], state))
        state += k[t, :, :, None] * value[:, None, :]
        y[t] = _look_up(q[t], state)
    return y, state


def _look_up(key: Floats, state: Floats) -> Floats:  # [heads, key_dim] -> [heads, value_dim]
    return (key[:, None, :] @ state)[:, 0]


def scan_in_chunks(
    q: Floats, k: Floats, v: Floats, decay: Floats, state: Floats, beta: Floats | None = None
) -> tuple[Floats, Floats]:
    """The same result as `scan_by_token`, by matrix products, which are far quicker for a prompt.

    Within a chunk it is attention without the softmax. The state carries all that came before.
    """
    y = np.empty(v.shape, np.float32)
    for start in range(0, len(q), CHUNK):
        rows = slice(start, start + CHUNK)
        queries, keys, values = (x[rows].swapaxes(0, 1) for x in (q, k, v))  # [heads, tokens, dim]
        faded = np.log(np.maximum(decay[rows].T, 1e-30), dtype=np.float64).cumsum(axis=1)
        of_state = _exp(faded)[
            ..., None
        ]  # [heads, tokens, 1]: what is left of the state at token i
        of_token = np.tril(
            _exp(faded[:, :, None] - faded[:, None, :])
        )  # and of token j: [heads, i, j]
        if beta is not None:
            # What each token writes depends on what those before it wrote: a triangular system.
            rate = beta[rows].T[..., None]
            overlap = np.tril(rate * of_token * (keys @ keys.mT), -1)
            values = _inverse_of_one_plus(overlap) @ (rate * (values - of_state * (keys @ state)))
        mixed = of_state * (queries @ state) + (of_token * (queries @ keys.mT)) @ values
        y[rows] = mixed.swapaxes(0, 1)
        state = of_state[:, -1:] * state + (keys * of_token[:, -1, :, None]).mT @ values
    return y, state


def _exp(logarithms: Floats) -> Floats:
    """For shares. The tiniest become 0, since processors are slow at numbers that small."""
    return np.exp(np.minimum(logarithms, 0).astype(np.float32)) * (logarithms > -40)


def _inverse_of_one_plus(lower: Floats) -> Floats:
    """The inverse of I + lower, [heads, n, n], where `lower` is zero on and above its diagonal."""
    inverse = np.zeros_like(lower) + np.eye(lower.shape[-1], dtype=np.float32)
    for i in range(1, lower.shape[-1]):
        inverse[:, i, :i] = -(lower[:, i, None, :i] @ inverse[:, :i, :i])[:, 0]
    return inverse


def scan(
    q: Floats, k: Floats, v: Floats, decay: Floats, state: Floats, beta: Floats | None = None
) -> tuple[Floats, Floats]:
    return (scan_in_chunks if len(q) > 4 else scan_by_token)(q, k, v, decay, state, beta)
