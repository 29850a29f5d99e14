import numpy as np
import pytest

from llmlab.kernels.numpy import rope
from llmlab.kernels.numpy.activations import silu, softmax
from llmlab.kernels.numpy.attention import Scoring, attend, attention_weights


@pytest.mark.parametrize(("window", "cap"), [(None, None), (5, None), (70, 1.5)])
def test_attention_equals_a_loop_over_heads_and_tokens(window, cap):
    random = np.random.default_rng(0)
    q, k, v = (random.normal(size=shape) for shape in [(140, 4, 8), (2, 150, 8), (2, 150, 6)])
    scoring = Scoring(0.5, window, cap)
    mixed, table = attend(q, k, v, scoring), attention_weights(q, k, scoring)
    for token, head in np.ndindex(140, 4):
        seen = np.arange(11 + token)[-(window or 150) :]
        scores = 0.5 * k[head // 2, seen] @ q[token, head]
        weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
        weights /= weights.sum()
        assert np.allclose(mixed[token, head], weights @ v[head // 2, seen])
        assert np.allclose(table[head, token, seen], weights)


def test_after_rope_a_product_depends_on_distance_alone():
    q, k = np.random.default_rng(0).normal(size=(2, 1, 1, 16)).astype(np.float32)

    def product(here, there):
        cos_sin = rope.cos_sin_at(np.array([here, there]), rope.frequencies(16, 10_000))
        return (
            rope.rotate_neighbours(q, cos_sin[:1]) * rope.rotate_neighbours(k, cos_sin[1:])
        ).sum()

    assert np.isclose(product(5, 2), product(100_005, 100_002), atol=1e-5)
    assert not np.isclose(product(5, 2), product(5, 3), atol=1e-2)


def test_huge_inputs_do_not_overflow():
    x = np.array([-1e30, 0, 1e30], np.float32)
    assert np.array_equal(silu(x), [0, 0, x[2]])
    assert np.array_equal(softmax(x), [0, 0, 1])
