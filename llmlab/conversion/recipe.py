"""What conversion needs to know about one family, and the steps that all families share."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from llmlab.conversion.checkpoint import Checkpoint, Weight
from llmlab.errors import FileError, UnsupportedError

Config: TypeAlias = Mapping[str, Any]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Weights: TypeAlias = Mapping[str, Weight]

# Constants that old checkpoints saved beside their weights.
_BUFFERS = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$")
_TENSOR_NAME = re.compile(
    r"(?:model\.|transformer\.)?(?:(?:layers|h)\.(\d+)\.)?(.+)\.(weight|bias)"
)
# The hyperparameters that nearly every config.json has: GGUF's key, and the names that they go by.
_SIZE_NAMES = {
    "block_count": ("num_hidden_layers", "n_layer", "num_layers"),
    "context_length": ("max_position_embeddings", "n_positions", "seq_length"),
    "embedding_length": ("hidden_size", "n_embd", "d_model"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "vocab_size": ("vocab_size",),
    "attention.head_count": ("num_attention_heads", "n_head", "num_heads"),
    "attention.head_count_kv": (
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "multi_query_group_num",
    ),
    "attention.key_length": ("head_dim", "d_kv", "kv_channels"),
    "attention.value_length": ("v_head_dim", "head_dim", "d_kv", "kv_channels"),
    "attention.sliding_window": ("sliding_window",),
    "full_attention_interval": ("full_attention_interval",),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    architecture: str
    names: Mapping[str, str]  # each part's name in the checkpoint, and in GGUF
    metadata: Callable[[Config], dict[str, Any]]  # the keys that follow the architecture
    adapt: Callable[[Config, Weights], Iterator[tuple[str, Weight]]]  # lays weights out for GGUF
    shapes: Callable[[Config], Shapes]  # the parts that the configuration calls for

    def weights(self, checkpoint: Checkpoint) -> dict[str, Weight]:
        """The checkpoint's weights, still unread, under GGUF's names and in the order of the layers."""
        shapes = self.shapes(checkpoint.config)
        weights = self._renamed(checkpoint.weights())
        if "output" not in shapes:  # tied: transformers would ignore a copy too
            weights.pop("output.weight", None)
        weights = dict(self.adapt(checkpoint.config, weights))
        _check(weights, shapes)
        return weights

    def _renamed(self, weights: Weights) -> dict[str, Weight]:
        """Give the weights GGUF's names: model.layers.3.mlp.up_proj becomes blk.3.ffn_up."""
        renamed = {}
        for name, weight in weights.items():
            if _BUFFERS.search(name):
                continue
            parts = _TENSOR_NAME.fullmatch(name)
            if parts is None or parts[2] not in self.names:
                raise UnsupportedError(
                    f"The checkpoint has a tensor, {name}, that a {self.architecture} GGUF has no "
                    "place for. If it is quantized or has adapters, use the merged, plain model."
                )
            layer, part, kind = parts.groups()
            block = f"blk.{layer}." if layer else ""
            renamed[int(layer or -1), f"{block}{self.names[part]}.{kind}"] = weight
        return {name: renamed[layer, name] for layer, name in sorted(renamed)}


def in_every_layer(count: int, shapes: Shapes) -> Shapes:
    return {f"blk.{n}.{name}": shape for n in range(count) for name, shape in shapes.items()}


def _check(weights: Weights, shapes: Shapes) -> None:
    """Refuse weights that are missing, extra, or not of the shape that config.json calls for."""
    wanted = {f"{name}.weight": shape for name, shape in shapes.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    for name in sorted(wanted.keys() | weights.keys()):
        due = wanted.get(name) or biases.get(name) or "no such tensor"
        found = weights[name].shape if name in weights else "none"
        if found != due:
            raise FileError(
                f"For {name}, config.json calls for {due}, but the checkpoint has {found}. "
                "Save the whole model again with save_pretrained."
            )


def sizes(config: Config) -> dict[str, int]:
    """The hyperparameters in `config` under GGUF's keys, even for an architecture that we cannot run."""
    found = {}
    for key, names in _SIZE_NAMES.items():
        if values := [
            config[name] for name in names if type(config.get(name)) is int and config[name] > 0
        ]:
            found[key] = values[0]
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        found["attention.head_count_kv"] = 1
    latent = [config.get("qk_nope_head_dim"), config.get("qk_rope_head_dim")]
    if all(type(width) is int for width in latent):
        found["attention.key_length"] = sum(filter(None, latent))
    return found
