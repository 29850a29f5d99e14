"""A checkpoint's image encoder and projector, as one of llama.cpp's projector files."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from llmlab.checks import optional, required
from llmlab.conversion.checkpoint import IMAGE_PARTS, PROJECTORS, Checkpoint
from llmlab.conversion.recipe import Config, assume
from llmlab.errors import UnsupportedError
from llmlab.gguf import GGUFFile, Tensor

_NAMES = {
    "embeddings.class_embedding": "v.class_embd",
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "pre_layrnorm": "v.pre_ln",  # as transformers spells it
    "post_layernorm": "v.post_ln",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")},
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "modality_projection.proj": "mm.model.fc",
    "linear_1": "mm.0",
    "linear_2": "mm.2",
    "mm_input_projection_weight": "mm.input_projection.weight",
    "mm_soft_emb_norm": "mm.soft_emb_norm",
}
_PART = re.compile(r"(?:vision_model\.)?(?:encoder\.layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?")
_CLIPS_COLOURS = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_USUAL = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}


def projector_file(checkpoint: Checkpoint, outtype: str = "f32") -> GGUFFile | None:
    """None if the checkpoint has no image encoder that llmlab runs. The weights are read on first use."""
    if not (kind := PROJECTORS.get(checkpoint.model_type)):
        return None
    tensors = cache(lambda: _tensors(checkpoint, kind, outtype))
    file = GGUFFile(checkpoint.location, {}, tensors, made_from=checkpoint.files)
    return file.with_metadata(_metadata(checkpoint, kind))


def _metadata(checkpoint: Checkpoint, kind: str) -> dict[str, Any]:
    config, is_clip = checkpoint.config, kind == "mlp"
    vision = _USUAL | required(config, "vision_config", dict)
    processor = optional(
        checkpoint.optional_json("processor_config.json"), "image_processor", dict[str, Any]()
    )
    processor = processor or checkpoint.optional_json("preprocessor_config.json")
    activation = optional(vision, "hidden_act", "quick_gelu" if is_clip else "gelu_pytorch_tanh")
    if activation not in ("quick_gelu", "gelu_pytorch_tanh", "gelu"):
        raise UnsupportedError(f"llmlab cannot convert an image encoder that uses {activation}.")
    mean, deviation = _CLIPS_COLOURS if is_clip else ([0.5] * 3, [0.5] * 3)
    keys: dict[str, Any] = {
        "image_size": required(vision, "image_size", int),
        "patch_size": required(vision, "patch_size", int),
        "embedding_length": required(vision, "hidden_size", int),
        "feed_forward_length": required(vision, "intermediate_size", int),
        "projection_dim": required(config, "hidden_size", int),
        "block_count": required(vision, "num_hidden_layers", int),
        "attention.head_count": required(vision, "num_attention_heads", int),
        "attention.layer_norm_epsilon": optional(
            vision, "layer_norm_eps", 1e-5 if is_clip else 1e-6
        ),
        "image_mean": list(map(float, optional(processor, "image_mean", mean))),
        "image_std": list(map(float, optional(processor, "image_std", deviation))),
    }
    keys |= _of_the_projector(kind, config, processor, keys)
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": checkpoint.name,
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind,
        "clip.use_gelu": activation != "quick_gelu",
        **{f"clip.vision.{key}": value for key, value in keys.items()},
    }


def _of_the_projector(kind: str, config: Config, processor: Config, keys: Config) -> dict[str, Any]:
    if kind == "mlp":
        assume(config, vision_feature_select_strategy="default", projector_hidden_act="gelu")
        assume(config["vision_config"], model_type="clip_vision_model")
        layer = optional(config, "vision_feature_layer", -2) % (keys["block_count"] + 1)
        return {"feature_layer": np.array([layer], np.int32)}
    if kind == "gemma3":
        assume(processor, do_pan_and_scan=False)
        side = round(optional(config, "mm_tokens_per_image", 256) ** 0.5)
        return {"projector.scale_factor": keys["image_size"] // max(keys["patch_size"] * side, 1)}
    longest = optional(
        optional(processor, "size", dict[str, Any]()), "longest_edge", 4 * keys["image_size"]
    )
    return {
        "projector.scale_factor": optional(config, "scale_factor", 2),
        "preproc_image_size": longest
        if processor.get("do_image_splitting", True)
        else keys["image_size"],
    }


def _tensors(checkpoint: Checkpoint, kind: str, outtype: str) -> Mapping[str, Tensor]:
    tensors = {}
    for old, weight in checkpoint.weights().items():
        if not (start := IMAGE_PARTS.match(old)) or old.endswith("position_ids"):
            continue
        found = _PART.fullmatch(old, start.end())
        layer, part, ending = found.groups("") if found else ("", "", "")
        if part.startswith("head.") or (kind, part) == ("mlp", "post_layernorm"):
            continue  # these serve only to classify a whole image
        if part not in _NAMES:
            raise UnsupportedError(
                f"The image encoder has a tensor, {old}, that an mmproj has no place for."
            )
        name = f"v.blk.{layer}." * bool(layer) + _NAMES[part] + ending
        if part == "mm_soft_emb_norm":  # Gemma's norms multiply by 1 + weight
            weight = weight.then(lambda w: 1 + w.astype(np.float32))
        is_plain = len(weight.shape) != 2 or "position" in name or outtype == "f32"
        tensors[name] = Tensor.deferred(
            name, weight.shape, "F32" if is_plain else "F16", weight.load
        )
    return tensors
