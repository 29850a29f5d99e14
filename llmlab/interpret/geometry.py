"""The shape of a model's attention, which does not depend on any prompt."""

from dataclasses import dataclass, field

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.memory import Memory
from llmlab.layers.decoder import Decoder


@dataclass(frozen=True, eq=False)
class Geometry:
    heads: int  # these three are the first attention layer's, and 0 if there is none
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer; None if it has none
    frequencies: tuple[Floats, ...] = field(repr=False)  # for each layer: radians a position
    pairing: str | None  # "neighbours" or "halves"; None if the model has no RoPE
    model_name: str
    memory: tuple[Memory, ...] = field(repr=False)  # what each layer remembers
    has_learnt_positions: bool = field(repr=False)


def geometry(decoder: Decoder, model_name: str) -> Geometry:
    layers = [decoder.attention_layers.get(index) for index in range(len(decoder.layers))]
    first = next(filter(None, layers), None)
    return Geometry(
        heads=first.heads if first else 0,
        kv_heads=first.memory.kv_heads if first else 0,
        head_dim=first.memory.key_dim if first else 0,
        windows=tuple(each.scoring.window if each else None for each in layers),
        frequencies=tuple(
            each.rope.frequencies if each and each.rope else np.empty(0) for each in layers
        ),
        pairing=decoder.rope.rotate.__name__.rpartition("_")[2] if decoder.rope else None,
        model_name=model_name,
        memory=tuple(decoder.memory),
        has_learnt_positions=decoder.embedding.positions is not None,
    )
