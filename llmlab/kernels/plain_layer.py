"""A layer of the commonest kind, as bare weights, so that a kernel can run many in one call."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from llmlab.arrays import Floats, Ints
from llmlab.kernels.numpy.matrix import Matrix
from llmlab.kernels.numpy.rope import CosSin, Rotate


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    rotate: Rotate
    scale: float  # of the attention scores
    epsilon: float  # of every norm


class PlainLayer(NamedTuple):
    """RMS norms, attention with RoPE, and SwiGLU: Llama's layer, and Qwen's."""

    sizes: Sizes
    matrices: tuple[Matrix, ...]  # q, k, v, output, gate, up, down
    # The norms of attention and of the feed-forward; any biases of q, k and v; any norms of q and k.
    vectors: tuple[Floats | None, ...]


# From the residual stream [tokens, n_embd], its tokens' RoPE, and for each sequence: its number of new
# tokens, its cache's length, and the addresses of each layer's keys and values.
Pass: TypeAlias = Callable[[Floats, CosSin, Ints], Floats]
Fuse: TypeAlias = Callable[[Sequence[PlainLayer]], Pass | None]
MOST_TOKENS = 8  # in such a pass. With more, the time is in the products, and not in the calls
