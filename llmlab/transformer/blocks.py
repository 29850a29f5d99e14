"""How a layer's parts are wired. Each part reads the residual stream, and adds to it."""

from llmlab.arrays import Floats
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.weights import Weights


def sequential(weights: Weights, config: Config, family: Family) -> Part:
    """Attention, then the feed-forward network, each behind a norm."""
    attention_norm = family.norm(weights, "attn_norm", config.width, config)
    attention = family.attention(weights, config, family)
    feed_forward_norm = family.norm(weights, "ffn_norm", config.width, config)
    feed_forward = family.feed_forward(weights, config, family)

    def forward(x: Floats, batch: Batch) -> Floats:  # [tokens, width]
        x = x + attention(attention_norm(x, batch), batch)
        return x + feed_forward(feed_forward_norm(x, batch), batch)

    return forward
