"""The part of a layer that works on each token by itself."""

from llmlab.arrays import Floats
from llmlab.transformer.batch import Part, Pass
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.parts import linear
from llmlab.transformer.weights import Weights


def gated(weights: Weights, config: Config, family: Family) -> Part:
    """Widen twice, let one copy decide how much of the other passes, and narrow again.

    With SiLU as the activation, this is SwiGLU.
    """
    gate = linear(weights, "ffn_gate", config.feed_forward, config.width)
    up = linear(weights, "ffn_up", config.feed_forward, config.width)
    down = linear(weights, "ffn_down", config.width, config.feed_forward)

    def forward(x: Floats, step: Pass) -> Floats:  # [tokens, width]
        hidden = family.activation(gate(x, step)) * up(x, step)  # [tokens, feed forward]
        return down(hidden, step)

    return forward
