"""Gemma: most layers see only a sliding window of recent tokens, and every few layers one sees all.

Its norms multiply by 1 + weight, but conversion has already added the 1.
"""

import math
from dataclasses import replace
from typing import Any

from llmlab.errors import warn
from llmlab.gguf import GGUFFile
from llmlab.kernels.numpy.activations import gelu
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.rope import (
    frequencies,
    rotate_halves,
)
from llmlab.layers.attention import Attention, Rope
from llmlab.layers.blocks import SandwichBlock
from llmlab.layers.decoder import Decoder
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.models.loader import Loader


def gemma2(loader: Loader) -> Decoder:
    hp, rope = loader.hp, loader.rope(rotate_halves)
    near_rope = (
        window_rope(hp, 2 * len(rope.frequencies), hp.rope_factor)
        if "rope.freq_base_swa" in hp
        else rope
    )
    scoring = Scoring(_scale(hp, layers_of_27b=46), cap=hp.number("attn_logit_softcapping", 50.0))
    embedding = loader.embedding(scale=math.sqrt(hp.n_embd))
    layers = [
        _block(blk, blk.attention(near_rope if blk.kv.window else rope, scoring))
        for blk in loader.blocks()
    ]
    cap = hp.number("final_logit_softcapping", 30.0)
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"), cap)


def gemma3(loader: Loader) -> Decoder:
    hp, rope = loader.hp, loader.rope(rotate_halves)
    near_rope = window_rope(hp, 2 * len(rope.frequencies))
    scoring, embedding = (
        Scoring(_scale(hp, layers_of_27b=62)),
        loader.embedding(math.sqrt(hp.n_embd)),
    )
    layers = [
        _block(blk, blk.attention(near_rope if blk.kv.window else rope, scoring, *blk.head_norms()))
        for blk in loader.blocks()
    ]
    cap = hp.number("final_logit_softcapping", 0.0)
    return loader.decoder(embedding, layers, loader.rms_norm("output_norm"), cap)


def _block(blk: Loader, attention: Attention) -> SandwichBlock:
    return SandwichBlock(
        attention_norm=blk.rms_norm("attn_norm"),
        attention=attention,
        post_attention_norm=blk.rms_norm("post_attention_norm"),
        feed_forward_norm=blk.rms_norm("ffn_norm"),
        feed_forward=blk.gated_mlp(gelu),
        post_feed_forward_norm=blk.rms_norm("post_ffw_norm"),
    )


def window_rope(hp: Hyperparameters, rope_dim: int, factor: float = 1) -> Rope:
    """The sliding-window layers have a RoPE base of their own. From Gemma 3 on, they are not scaled."""
    plain = frequencies(rope_dim, hp.rope_base("rope.freq_base_swa"))
    return Rope(rotate_halves, plain / factor, hp.number("rope.scaling.attn_factor", 1.0))


def _scale(hp: Hyperparameters, layers_of_27b: int) -> float:
    """The 27B models scale their queries differently. Only their number of layers tells them apart."""
    return float((hp.n_embd // hp.n_head if hp.n_layer == layers_of_27b else hp.head_dim) ** -0.5)


IMAGE_TENSORS = ("v.", "mm.")
_OWN_KEYS = ("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image")
_SCALED_FROM = 131_072  # the 4B, 12B and 27B reach this context by linear RoPE scaling


def is_ollama_gemma(file: GGUFFile) -> bool:
    is_gguf = bool(file.parts)  # and not a checkpoint
    return (
        is_gguf
        and file.metadata.get("general.architecture") == "gemma3"
        and (any(f"gemma3.{key}" in file.metadata for key in _OWN_KEYS) or _has_image_encoder(file))
    )


def ollama_gemma_metadata(file: GGUFFile) -> dict[str, Any]:
    """What Ollama takes llama.cpp's keys to be, where the file does not have them."""
    get = file.metadata.get
    implied = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": get("gemma3.rope.global.freq_base", 1e6),
        "rope.freq_base_swa": get("gemma3.rope.local.freq_base", 1e4),
    }
    if isinstance(length := get("gemma3.context_length"), int) and length >= _SCALED_FROM:
        implied |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return {f"gemma3.{key}": value for key, value in implied.items()}


def without_images(file: GGUFFile) -> GGUFFile:
    """Name the image encoder as unread, and drop the image tokens that have no embedding."""
    if _has_image_encoder(file):
        file = replace(file, unread=(*file.unread, "The image encoder in this file"))
    embedding, tokens = (
        file.tensors.get("token_embd.weight"),
        file.stored.get("tokenizer.ggml.tokens"),
    )
    if embedding is None or not isinstance(tokens, list) or len(tokens) <= embedding.shape[0]:
        return file
    rows = embedding.shape[0]
    warn(f"The tokens from id {rows} on have no embedding, so they are left out, as in Ollama.")
    lists = {
        key: items[:rows]
        for name in ("tokens", "scores", "token_type")
        if isinstance(items := file.metadata.get(key := f"tokenizer.ggml.{name}"), list)
    }
    return file.with_metadata(lists)


def _has_image_encoder(file: GGUFFile) -> bool:
    return any(name.startswith(IMAGE_TENSORS) for part in file.parts for name in part.tensors)
