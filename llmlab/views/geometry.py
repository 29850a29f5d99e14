"""Three pictures of how attention is laid out: the mask, RoPE's turning, and the sharing of keys."""

from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from llmlab.interpret.geometry import Geometry
from llmlab.kernels.numpy.attention import causal_mask
from llmlab.views.page import fill

TOKENS = 16
DIALS = 8


class Dial(NamedTuple):
    features: tuple[int, int]
    degrees: float
    period: float  # positions for a whole turn


def geometry_view(
    geometry: Geometry, layer: int = 0, position: int = 5, window: int | None = None
) -> Markup:
    """`window` is the one to draw: a real one is far too long to see."""
    group = geometry.heads // geometry.kv_heads
    return fill(
        "geometry",
        geometry=geometry,
        layer=layer,
        position=position,
        window=window,
        mask=causal_mask(TOKENS, TOKENS, window).tolist(),
        dials=_dials(geometry, layer, position),
        groups=[range(kv * group, (kv + 1) * group) for kv in range(geometry.kv_heads)],
    )


def _dials(geometry: Geometry, layer: int, position: int) -> list[Dial]:
    frequencies = geometry.frequencies[layer]
    count = len(frequencies)
    return [
        Dial(
            (2 * pair, 2 * pair + 1) if geometry.pairing == "neighbours" else (pair, pair + count),
            float(np.degrees(position * frequencies[pair])),
            float(2 * np.pi / frequencies[pair]),
        )
        for pair in range(0, count, max(1, count // DIALS))
    ]
