"""What sets one family of models apart from another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from llmlab.arrays import Floats
from llmlab.ops.rope import Turns
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.keys import Keys
from llmlab.transformer.parts import Shape, unchanged
from llmlab.transformer.weights import Weights

Builder: TypeAlias = Callable[[Weights, Config, "Family"], Part]


@dataclass(frozen=True, kw_only=True)
class Family:
    embed: Callable[[Weights, Config], Callable[[Batch], Floats]]
    norm: Callable[[Weights, str, Shape, Config], Part]
    block: Builder  # how one layer's parts are wired to the residual stream
    attention: Builder
    rotate: Callable[[Floats, Turns], Floats] | None  # which features RoPE pairs up, if it is used
    feed_forward: Builder
    activation: Callable[[Floats], Floats]
    # A norm for the heads of "q" or "k", given how many there are.
    head_norm: Callable[[Weights, Config, str, int], Part] = lambda *_: unchanged
    adjust: Callable[[Config], Config] = lambda config: config  # a layer's window, scale and RoPE
    logit_cap: Callable[[Keys], float | None] = lambda keys: None
    # A bias or an output matrix is used if the file has it. These ones it must have.
    needs: tuple[str, ...] = ()
    each_layer_needs: tuple[str, ...] = ()
