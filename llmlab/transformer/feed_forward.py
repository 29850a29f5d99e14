"""The part of a layer that works on each token by itself."""

from llmlab.arrays import Floats
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.parts import linear
from llmlab.transformer.weights import Weights


def gated(weights: Weights, config: Config, family: Family) -> Part:
    """Widen twice, let one copy decide how much of the other passes, and narrow again.

    With SiLU as the activation, this is SwiGLU.
    """
    gate = linear(weights, "ffn_gate", config.hidden_width, config.width)
    up = linear(weights, "ffn_up", config.hidden_width, config.width)
    down = linear(weights, "ffn_down", config.width, config.hidden_width)

    def forward(x: Floats, batch: Batch) -> Floats:  # [tokens, width]
        hidden = family.activation(gate(x, batch)) * up(x, batch)  # [tokens, hidden width]
        return down(hidden, batch)

    return forward
