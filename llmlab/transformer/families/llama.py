"""Llama, and the many models that kept its shape."""

from llmlab.ops.activations import silu
from llmlab.ops.rope import rotate_neighbours
from llmlab.transformer import attention, blocks, embedding, experts, feed_forward, parts
from llmlab.transformer.batch import Part
from llmlab.transformer.config import Config
from llmlab.transformer.family import Builder, Family
from llmlab.transformer.weights import Weights


def _feed_forward(weights: Weights, config: Config, family: Family) -> Part:
    """Mixtral is stored as a Llama that has experts."""
    build: Builder = experts.mixture if config.keys.count("expert_count") else feed_forward.gated
    return build(weights, config, family)


LLAMA = Family(
    embed=embedding.plain,
    norm=parts.rms_norm,
    block=blocks.sequential,
    attention=attention.grouped_query,
    rotate=rotate_neighbours,  # conversion reorders the rows of Q and K to suit this
    feed_forward=_feed_forward,
    activation=silu,
)
