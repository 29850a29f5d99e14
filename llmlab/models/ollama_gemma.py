"""The Gemma 3 files in Ollama's library, which its own converter wrote in its own way.

They hold the image encoder too, name the RoPE bases differently, and leave out settings that Ollama
supplies as it loads them. llama.cpp refuses them. llmlab reads them as Ollama does.
"""

from dataclasses import replace
from typing import Any

from llmlab.errors import warn
from llmlab.gguf import GGUFFile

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
