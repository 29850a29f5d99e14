"""A file with the shape of a real model and random weights, which costs the same to run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from llmlab import gguf
from llmlab.conversion.mixes import MIXES, choose_types
from llmlab.quant import quantize
from llmlab.quant.table import find_format

Shapes = dict[str, tuple[int, ...]]
LLAMA_2_7B = {"layers": 32, "width": 4096, "hidden": 11_008, "heads": 32, "vocabulary": 32_000}
LLAMA_3_1B = {
    "layers": 16, "width": 2048, "hidden": 8192, "heads": 32, "kv_heads": 8, "vocabulary": 128_256, "tied": 1,
}  # fmt: skip


def write_llama(path: Path, mix: str, size: Mapping[str, int], is_pure: bool = False) -> Path:
    """With `is_pure`, `mix` is a format, which every matrix gets."""
    shapes = _named(size, [_llama_layer(size)] * size["layers"])
    pure = {name: mix for name, shape in shapes.items() if len(shape) == 2}
    return _write(path, _metadata(size, "llama", {}), shapes, pure if is_pure else mix)


def write_hybrid(path: Path) -> Path:
    """The shape of Qwen3.5-0.8B, in Q4_K_M. Three layers in four are recurrent."""
    size = {
        "layers": 24,
        "width": 1024,
        "hidden": 3584,
        "heads": 8,
        "kv_heads": 2,
        "vocabulary": 248_320,
    }
    keys = {
        "attention.key_length": 256, "attention.value_length": 256, "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4, "ssm.inner_size": 2048,
        "ssm.state_size": 128, "ssm.time_step_rank": 16, "ssm.group_count": 16,
    }  # fmt: skip
    every: Shapes = {"attn_norm": (1024,), "post_attention_norm": (1024,), "ffn_down": (1024, 3584)}
    every |= {"ffn_gate": (3584, 1024), "ffn_up": (3584, 1024)}
    recurrent: Shapes = {
        "attn_qkv": (6144, 1024), "attn_gate": (2048, 1024), "ssm_out": (1024, 2048),
        "ssm_alpha": (16, 1024), "ssm_beta": (16, 1024), "ssm_conv1d": (6144, 4), "ssm_norm": (128,),
        "ssm_dt.bias": (16,), "ssm_a": (16,),
    }  # fmt: skip
    attention: Shapes = {
        "attn_q": (4096, 1024), "attn_k": (512, 1024), "attn_v": (512, 1024),
        "attn_output": (1024, 2048), "attn_q_norm": (256,), "attn_k_norm": (256,),
    }  # fmt: skip
    layers = [every | (attention if n % 4 == 3 else recurrent) for n in range(24)]
    return _write(
        path, _metadata(size, "qwen35", keys), _named(size | {"tied": 1}, layers), "Q4_K_M"
    )


def write_experts(path: Path) -> Path:
    """Four of gpt-oss-20b's layers, with 8 of its 32 experts in MXFP4, and a sixth of its vocabulary."""
    width = 2880
    size = {
        "layers": 4,
        "width": width,
        "hidden": width,
        "heads": 64,
        "kv_heads": 8,
        "vocabulary": 32_000,
    }
    keys = {
        "attention.key_length": 64, "attention.value_length": 64, "attention.sliding_window": 128,
        "expert_count": 8, "expert_used_count": 4, "expert_feed_forward_length": width,
    }  # fmt: skip
    layer: Shapes = {"attn_q": (4096, width), "attn_k": (512, width), "attn_v": (512, width)}
    layer |= {"attn_output": (width, 4096), "ffn_gate_inp": (8, width)}
    layer |= {f"ffn_{name}_exps": (8, width, width) for name in ("gate", "up", "down")}
    layer |= {f"{name}.bias": shape[:-1] for name, shape in layer.items()}
    layer |= {"attn_norm": (width,), "post_attention_norm": (width,), "attn_sinks": (64,)}
    shapes = _named(size, [layer] * 4)
    types = {
        name: "MXFP4" if "exps" in name else "Q8_0"
        for name, shape in shapes.items()
        if len(shape) > 1 and not name.endswith(("bias", "gate_inp.weight"))
    }
    return _write(path, _metadata(size, "gpt-oss", keys), shapes, types)


def _write(
    path: Path, metadata: dict[str, Any], shapes: Shapes, types: str | dict[str, str]
) -> Path:
    """`types` is a mix's name, or has the type of each tensor that is not F32."""
    if isinstance(types, str):
        floats = {name: _tiled(name, shape, "F32") for name, shape in shapes.items()}
        types = choose_types(floats, metadata, MIXES[types])
    tensors = [_tiled(name, shape, types.get(name, "F32")) for name, shape in shapes.items()]
    gguf.write(path, metadata, tensors, progress=True)
    return path


def _tiled(name: str, shape: tuple[int, ...], type: str) -> gguf.Tensor:
    """A random tensor made by repeating a small sample. Quantizing it all would take many minutes."""
    format = find_format(type)
    nbytes = format.row_bytes(int(np.prod(shape)))
    centre = -1 if name.endswith("ssm_a") else 1 if "norm" in name else 0
    sample = np.random.default_rng(0).normal(centre, 0.02, 257 * 256)
    return gguf.Tensor(
        name, format.id, shape, nbytes, lambda: np.resize(quantize(sample, type), nbytes)
    )


def _llama_layer(size: Mapping[str, int]) -> Shapes:
    width, hidden = size["width"], size["hidden"]
    layer: Shapes = {"attn_norm": (width,), "ffn_norm": (width,)}
    shared = width // size["heads"] * size.get("kv_heads", size["heads"])
    layer |= dict.fromkeys(["attn_q", "attn_output"], (width, width))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (shared, width))
    layer |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    return layer


def _named(size: Mapping[str, int], layers: list[Shapes]) -> Shapes:
    """Every tensor of the file, by its whole name."""
    ends = ["token_embd"] if size.get("tied") else ["token_embd", "output"]
    shapes = {
        f"blk.{n}.{name}": shape for n, layer in enumerate(layers) for name, shape in layer.items()
    }
    shapes |= dict.fromkeys(ends, (size["vocabulary"], size["width"])) | {
        "output_norm": (size["width"],)
    }
    return {
        name + ".weight" * (not name.endswith((".bias", "ssm_a"))): each
        for name, each in shapes.items()
    }


def _metadata(size: Mapping[str, int], family: str, more: Mapping[str, Any]) -> dict[str, Any]:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    keys = {
        "block_count": size["layers"],
        "context_length": 4096,
        "embedding_length": size["width"],
        "feed_forward_length": size["hidden"],
        "attention.head_count": size["heads"],
        "attention.head_count_kv": size.get("kv_heads", size["heads"]),
        "attention.layer_norm_rms_epsilon": 1e-5,
        **more,
    }
    return {
        "general.architecture": family,
        **{f"{family}.{key}": value for key, value in keys.items()},
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * (size["vocabulary"] - 259)],
        "tokenizer.ggml.tokens": tokens
        + [f"t{id}" for id in range(len(tokens), size["vocabulary"])],
    }
