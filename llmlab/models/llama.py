"""Llama, and the models that kept its shape. Mixtral is stored as a Llama with experts."""

from collections.abc import Callable

from llmlab.errors import FileError
from llmlab.kernels.numpy.activations import silu
from llmlab.kernels.numpy.rope import rotate_neighbours
from llmlab.layers.attention import Rope, SharpeningRope
from llmlab.layers.blocks import Block
from llmlab.layers.decoder import Decoder
from llmlab.models.loader import Loader


def llama(loader: Loader) -> Decoder:
    rope = loader.rope(rotate_neighbours)  # conversion reorders the rows of Q and K to suit this
    return _llama(loader, lambda layer: rope)


def _llama(loader: Loader, rope_of: Callable[[int], Rope | None]) -> Decoder:
    embedding, has_experts = loader.embedding(), loader.hp.count("expert_count")
    layers = [
        Block(
            attention_norm=blk.rms_norm("attn_norm"),
            attention=blk.attention(rope_of(blk.index)),
            feed_forward_norm=blk.rms_norm("ffn_norm"),
            feed_forward=blk.experts(silu) if has_experts else blk.gated_mlp(silu),
        )
        for blk in loader.blocks()
    ]
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"))


def smollm3(loader: Loader) -> Decoder:
    """Every fourth layer has no RoPE. It can tell order only from the causal mask."""
    rope = loader.rope(rotate_neighbours)
    return _llama(loader, lambda layer: rope if (layer + 1) % 4 else None)


def mistral3(loader: Loader) -> Decoder:
    """Its files tune YaRN, and its attention sharpens past the original context."""
    hp = loader.hp
    turns = (
        hp.number("rope.scaling.yarn_beta_fast", 32.0),
        hp.number("rope.scaling.yarn_beta_slow", 1.0),
    )
    if not all(turns):
        raise FileError("The model's yarn_beta_fast and yarn_beta_slow should be above 0.")
    rope = loader.rope(rotate_neighbours, turns=turns)
    if (multiplier := hp.number("rope.scaling.yarn_log_multiplier", 0.0)) and hp.is_yarn:
        rope.magnitude /= hp.yarn_magnitude(0.1 * multiplier)
    if rate := hp.number("attention.temperature_scale", 0.0):
        rope = SharpeningRope(**vars(rope), rate=rate, step=hp.original_context)
    return _llama(loader, lambda layer: rope)
