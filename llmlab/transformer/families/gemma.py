"""Gemma: most layers see only a window of recent tokens, and every few layers one sees them all.

Its norms multiply by 1 + weight, but conversion has already added the 1.
"""

from dataclasses import replace
from functools import cache

from llmlab.ops import rope
from llmlab.ops.activations import gelu
from llmlab.ops.attention import Scoring
from llmlab.transformer import attention, blocks, embedding, feed_forward, parts
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.positions import Rope, rope_base, stretch


def _adjust_2(config: Config) -> Config:
    window = _window(config, default=4096, period=2)
    cap = config.keys.number("attn_logit_softcapping", 50.0)
    config = replace(config, scoring=Scoring(_scale(config, layers_of_27b=46), window, cap))
    has_own_base = window and "rope.freq_base_swa" in config.keys
    return _with_window_rope(config, stretch(config.keys)) if has_own_base else config


def _adjust_3(config: Config) -> Config:
    window = _window(config, default=0, period=6)
    config = replace(config, scoring=Scoring(_scale(config, layers_of_27b=62), window))
    return _with_window_rope(config, stretch=1) if window else config  # a short reach needs none


def _with_window_rope(config: Config, stretch: float) -> Config:
    keys, width = config.keys, 2 * len(config.rope.frequencies)
    base, magnitude = (
        rope_base(keys, "rope.freq_base_swa", 10_000.0),
        keys.number("rope.scaling.attn_factor", 1.0),
    )
    return replace(config, rope=_rope(width, base, stretch, magnitude))


@cache  # one object for all the windowed layers, so that a pass works out their turns once
def _rope(width: int, base: float, stretch: float, magnitude: float) -> Rope:
    return Rope(rope.frequencies(width, base) / stretch, magnitude)


def _window(config: Config, default: int, period: int) -> int | None:
    keys, name = config.keys, "attention.sliding_window_pattern"
    listed = keys.metadata.get(f"{keys.architecture}.{name}")
    if isinstance(listed, list):
        windowed = any(listed[config.layer : config.layer + 1])
    else:
        period = keys.count(name, period)
        windowed = not period or (config.layer + 1) % period != 0
    return (keys.count("attention.sliding_window", default) or None) if windowed else None


def _scale(config: Config, layers_of_27b: int) -> float:
    """The 27B models scale their queries differently, and only their depth gives them away."""
    is_27b = config.layers == layers_of_27b
    return float((config.width // config.heads if is_27b else config.key_width) ** -0.5)


GEMMA2 = Family(
    embed=embedding.scaled,
    norm=parts.rms_norm,
    block=blocks.sandwiched,
    attention=attention.grouped_query,
    rotate=rope.rotate_halves,
    feed_forward=feed_forward.gated,
    activation=gelu,
    adjust=_adjust_2,
    logit_cap=lambda keys: keys.number("final_logit_softcapping", 30.0),
)
GEMMA3 = replace(
    GEMMA2,
    head_norm=parts.head_rms_norm,
    adjust=_adjust_3,
    logit_cap=lambda keys: keys.number("final_logit_softcapping", 0.0),
)
