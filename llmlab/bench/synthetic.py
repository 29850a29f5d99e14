"""A file with the shape of a real model and random weights, which costs the same to run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llmlab import gguf
from llmlab.conversion.mixes import MIXES, choose_types
from llmlab.quant import quantize
from llmlab.quant.table import find_format

LLAMA_2_7B = {"layers": 32, "width": 4096, "hidden": 11_008, "heads": 32, "vocabulary": 32_000}
LLAMA_3_1B = {
    "layers": 16, "width": 2048, "hidden": 8192, "heads": 32, "kv_heads": 8, "vocabulary": 128_256, "tied": 1,
}  # fmt: skip


def write_llama(path: Path, mix: str, size: Mapping[str, int], is_pure: bool = False) -> Path:
    """With `is_pure`, `mix` is a format, which every matrix gets."""
    metadata = _metadata(size)
    floats = {name: _tiled(name, shape, "F32") for name, shape in _shapes(size).items()}
    if is_pure:
        types = {name: mix for name, tensor in floats.items() if len(tensor.shape) == 2}
    else:
        types = choose_types(floats, metadata, MIXES[mix])
    tensors = [_tiled(name, t.shape, types.get(name, "F32")) for name, t in floats.items()]
    gguf.write(path, metadata, tensors, progress=True)
    return path


def _tiled(name: str, shape: tuple[int, ...], type: str) -> gguf.Tensor:
    """A random tensor made by repeating a small sample. Quantizing it all would take many minutes."""
    format = find_format(type)
    nbytes = format.row_bytes(int(np.prod(shape)))
    centre = 1 if len(shape) == 1 else 0
    sample = np.random.default_rng(0).normal(centre, 0.02, 257 * 256)
    return gguf.Tensor(
        name, format.id, shape, nbytes, lambda: np.resize(quantize(sample, type), nbytes)
    )


def _shapes(size: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    width, hidden = size["width"], size["hidden"]
    layer: dict[str, tuple[int, ...]] = {"attn_norm": (width,), "ffn_norm": (width,)}
    shared = width // size["heads"] * size.get("kv_heads", size["heads"])
    layer |= dict.fromkeys(["attn_q", "attn_output"], (width, width))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (shared, width))
    layer |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    shapes = {
        f"blk.{n}.{name}": shape for n in range(size["layers"]) for name, shape in layer.items()
    }
    shapes |= dict.fromkeys(
        ["token_embd"] if size.get("tied") else ["token_embd", "output"],
        (size["vocabulary"], width),
    )
    return {f"{name}.weight": shape for name, shape in (shapes | {"output_norm": (width,)}).items()}


def _metadata(size: Mapping[str, int]) -> dict[str, Any]:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    return {
        "general.architecture": "llama",
        "llama.block_count": size["layers"],
        "llama.context_length": 4096,
        "llama.embedding_length": size["width"],
        "llama.feed_forward_length": size["hidden"],
        "llama.attention.head_count": size["heads"],
        "llama.attention.head_count_kv": size.get("kv_heads", size["heads"]),
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * (size["vocabulary"] - 259)],
        "tokenizer.ggml.tokens": tokens
        + [f"t{id}" for id in range(len(tokens), size["vocabulary"])],
    }
