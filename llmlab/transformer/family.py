"""What sets one family of models apart from another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from llmlab.arrays import Floats
from llmlab.ops.rope import Turns
from llmlab.transformer.batch import Part
from llmlab.transformer.config import Config
from llmlab.transformer.weights import Weights

Builder: TypeAlias = Callable[[Weights, Config, "Family"], Part]


@dataclass(frozen=True, kw_only=True)
class Family:
    norm: Callable[[Weights, str, int, Config], Part]
    block: Builder  # how one layer's parts are wired to the residual stream
    attention: Builder
    rotate: Callable[[Floats, Turns], Floats]  # which features RoPE pairs up
    feed_forward: Builder
    activation: Callable[[Floats], Floats]
