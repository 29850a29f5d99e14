"""StableLM: a Llama with LayerNorm and partial RoPE. The 12B model has head norms, and is parallel."""

from dataclasses import replace

from llmlab.transformer import blocks, parts
from llmlab.transformer.batch import Part
from llmlab.transformer.config import Config
from llmlab.transformer.families.qwen import QWEN2
from llmlab.transformer.family import Family
from llmlab.transformer.weights import Weights


def _block(weights: Weights, config: Config, family: Family) -> Part:
    wiring = blocks.sequential if "ffn_norm.weight" in weights else blocks.parallel
    return wiring(weights, config, family)


def _head_norm(weights: Weights, config: Config, name: str, heads: int) -> Part:
    if f"{name}.weight" not in weights:
        return parts.unchanged
    return parts.layer_norm(weights, name, (heads, config.key_width), config)


STABLELM = replace(
    QWEN2, norm=parts.layer_norm, block=_block, head_norm=_head_norm, needs=("output.weight",)
)
