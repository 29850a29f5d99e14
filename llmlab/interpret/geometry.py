"""The shape of a model's attention, which does not depend on any prompt."""

from dataclasses import dataclass, field

import numpy as np

from llmlab.arrays import Floats
from llmlab.layers.decoder import Decoder


@dataclass(frozen=True, eq=False)
class Geometry:
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer; None sees every earlier token
    frequencies: tuple[Floats, ...] = field(repr=False)  # for each layer: radians a position
    pairing: str | None  # "neighbours" or "halves"; None if the model has no RoPE
    model_name: str


def geometry(decoder: Decoder, model_name: str) -> Geometry:
    layers = [block.attention for block in decoder.layers]
    return Geometry(
        heads=layers[0].heads,
        kv_heads=layers[0].memory.kv_heads,
        head_dim=layers[0].memory.key_dim,
        windows=tuple(each.scoring.window for each in layers),
        frequencies=tuple(each.rope.frequencies if each.rope else np.empty(0) for each in layers),
        pairing=decoder.rope.rotate.__name__.rpartition("_")[2] if decoder.rope else None,
        model_name=model_name,
    )
