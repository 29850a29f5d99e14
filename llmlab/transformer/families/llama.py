"""Llama, and the many models that kept its shape."""

from llmlab.ops.activations import silu
from llmlab.ops.rope import rotate_neighbours
from llmlab.transformer import attention, blocks, feed_forward, parts
from llmlab.transformer.family import Family

LLAMA = Family(
    norm=parts.rms_norm,
    block=blocks.sequential,
    attention=attention.grouped_query,
    rotate=rotate_neighbours,  # conversion reorders the rows of Q and K to suit this
    feed_forward=feed_forward.gated,
    activation=silu,
)
