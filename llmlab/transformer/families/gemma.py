"""Gemma: most layers see only a window of recent tokens, and every few layers one sees them all.

Its norms multiply by 1 + weight, but conversion has already added the 1.
"""

from dataclasses import replace

from llmlab.ops import rope
from llmlab.ops.activations import gelu
from llmlab.ops.attention import Scoring
from llmlab.transformer import attention, blocks, embedding, feed_forward, parts
from llmlab.transformer.config import Config
from llmlab.transformer.family import Family
from llmlab.transformer.positions import Rope, rope_base


def _adjust_2(config: Config) -> Config:
    window = _window(config, default=4096, period=2)
    cap = config.keys.number("attn_logit_softcapping", 50.0)
    return replace(config, scoring=Scoring(_scale(config, layers_of_27b=46), window, cap))


def _adjust_3(config: Config) -> Config:
    window = _window(config, default=0, period=6)
    config = replace(config, scoring=Scoring(_scale(config, layers_of_27b=62), window))
    if window is None:
        return config
    base = rope_base(config.keys, "rope.freq_base_swa", 10_000.0)  # short reach needs no stretching
    return replace(config, rope=Rope(rope.frequencies(2 * len(config.rope.frequencies), base)))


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
