"""The part of a layer that works on each token by itself: [tokens, width] in and out."""

import numpy as np

from llmlab.arrays import Floats
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.parts import linear, without_biases
from llmlab.transformer.weights import Weights


def plain(weights: Weights, config: Config, family: Family) -> Part:
    """Widen, bend, and narrow again."""
    hidden = config.keys.size("feed_forward_length")
    up = linear(weights, "ffn_up", hidden, config.width)
    down = linear(weights, "ffn_down", config.width, hidden)
    return lambda x, batch: down(family.activation(up(x, batch)), batch)


def gated(
    weights: Weights, config: Config, family: Family, suffix: str = "", hidden: int | None = None
) -> Part:
    """Widen twice, and let one copy decide how much of the other passes. With SiLU, this is SwiGLU."""
    hidden = hidden or config.keys.size("feed_forward_length")
    names = [f"ffn_{name}{suffix}" for name in ("gate", "up", "down")]
    shapes = [(hidden, config.width), (hidden, config.width), (config.width, hidden)]
    if matrices := without_biases(weights, dict(zip(names, shapes, strict=True))):
        return lambda x, batch: batch.kernels.gated(x, *matrices, family.activation)
    gate, up, down = (
        linear(weights, name, *shape) for name, shape in zip(names, shapes, strict=True)
    )
    return lambda x, batch: down(family.activation(gate(x, batch)) * up(x, batch), batch)


def fused_gated(weights: Weights, config: Config, family: Family) -> Part:
    """The same, with the gate stored as the first half of `ffn_up`."""
    hidden = config.keys.size("feed_forward_length")
    both = linear(weights, "ffn_up", 2 * hidden, config.width)
    down = linear(weights, "ffn_down", config.width, hidden)

    def forward(x: Floats, batch: Batch) -> Floats:
        gate, up = np.split(both(x, batch), 2, axis=-1)
        return down(family.activation(gate) * up, batch)

    return forward
