"""From token ids to the first state of the residual stream, [tokens, width]."""

import math
from collections.abc import Callable
from typing import TypeAlias

from llmlab.arrays import Floats
from llmlab.transformer.batch import Batch
from llmlab.transformer.config import Config
from llmlab.transformer.weights import Weights

Embed: TypeAlias = Callable[[Batch], Floats]


def plain(weights: Weights, config: Config) -> Embed:
    """Each token has a row of its own."""
    table = weights.matrix("token_embd.weight", config.vocabulary_size, config.width)
    return lambda batch: table.rows(batch.ids)


def scaled(weights: Weights, config: Config) -> Embed:
    tokens = plain(weights, config)
    return lambda batch: tokens(batch) * math.sqrt(config.width)


def with_positions(weights: Weights, config: Config) -> Embed:
    """Before RoPE, each position had a learnt row too. So the context could never be stretched."""
    tokens = plain(weights, config)
    table = weights.matrix("position_embd.weight", config.keys.size("context_length"), config.width)
    return lambda batch: tokens(batch) + table.rows(batch.positions)
