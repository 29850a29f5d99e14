"""The shape of a model's attention, which does not depend on any prompt."""

from dataclasses import dataclass, field

import numpy as np

from llmlab.arrays import Floats
from llmlab.transformer.decoder import Decoder


@dataclass(frozen=True, eq=False)
class Geometry:
    heads: int
    kv_heads: int
    key_width: int
    windows: tuple[int | None, ...]  # for each layer; None sees every earlier token
    frequencies: tuple[Floats, ...] = field(repr=False)  # for each layer: radians a position
    pairing: str | None  # "neighbours" or "halves"; None if the model has no RoPE
    model_name: str


def geometry(decoder: Decoder, model_name: str) -> Geometry:
    config, rotate = decoder.config, decoder.family.rotate
    return Geometry(
        heads=config.heads,
        kv_heads=config.kv_heads,
        key_width=config.key_width,
        windows=tuple(layer.scoring.window for layer in decoder.layers),
        frequencies=tuple(
            layer.rope.frequencies if rotate else np.empty(0) for layer in decoder.layers
        ),
        pairing=rotate.__name__.rpartition("_")[2] if rotate else None,
        model_name=model_name,
    )
