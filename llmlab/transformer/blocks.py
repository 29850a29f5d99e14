"""How a layer's parts are wired. Each part reads the residual stream, and adds to it."""

from llmlab.arrays import Floats
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.weights import Weights


def sequential(weights: Weights, config: Config, family: Family) -> Part:
    """Attention, then the feed-forward network, each behind a norm."""
    attention_norm = family.norm(weights, "attn_norm", (config.width,), config)
    attention = family.attention(weights, config, family)
    feed_forward_norm = family.norm(weights, "ffn_norm", (config.width,), config)
    feed_forward = family.feed_forward(weights, config, family)

    def forward(x: Floats, batch: Batch) -> Floats:  # [tokens, width]
        x = x + attention(attention_norm(x, batch), batch)
        return x + feed_forward(feed_forward_norm(x, batch), batch)

    return forward


def parallel(weights: Weights, config: Config, family: Family) -> Part:
    """Both parts read the same input, behind one norm."""
    norm = family.norm(weights, "attn_norm", (config.width,), config)
    attention = family.attention(weights, config, family)
    feed_forward = family.feed_forward(weights, config, family)

    def forward(x: Floats, batch: Batch) -> Floats:
        normed = norm(x, batch)
        return x + attention(normed, batch) + feed_forward(normed, batch)

    return forward


def sandwiched(weights: Weights, config: Config, family: Family) -> Part:
    """Like `sequential`, with a norm after each part as well as before it."""

    def between_norms(before: str, part: Part, after: str) -> Part:
        first, last = (
            family.norm(weights, name, (config.width,), config) for name in (before, after)
        )
        return lambda x, batch: x + last(part(first(x, batch), batch), batch)

    attention = between_norms(
        "attn_norm", family.attention(weights, config, family), "post_attention_norm"
    )
    feed_forward = between_norms(
        "ffn_norm", family.feed_forward(weights, config, family), "post_ffw_norm"
    )
    return lambda x, batch: feed_forward(attention(x, batch), batch)
