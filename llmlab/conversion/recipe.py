"""What conversion needs to know about one family, and the steps that all families share."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from llmlab.conversion.checkpoint import IMAGE_PARTS, PROJECTORS, Checkpoint, Weight
from llmlab.errors import FileError, UnsupportedError, warn

Config: TypeAlias = Mapping[str, Any]
Weights: TypeAlias = Mapping[str, Weight]
Named: TypeAlias = Iterator[tuple[str, Weight]]

# Constants that old checkpoints saved beside their weights.
_BUFFERS = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$")
# Encoders for images and sound, and layers that guess further tokens. Text runs without them.
_OTHER_PARTS = re.compile(
    r"(?:model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector|mtp)\."
)
_TENSOR_NAME = re.compile(
    r"(?:(?:model|language_model|text_model|transformer|backbone)\.)*(?:(?:layers|h)\.(\d+)\.)?(.+?)(\.weight|\.bias)?"
)
_ONE_EXPERT = re.compile(r"(?<=experts)\.(\d+)")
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
    # It lays the weights out for GGUF.
    adapt: Callable[[Config, Weights], Named] = lambda config, weights: iter(weights.items())
    # Whether the embeddings are also the output matrix, if config.json is silent.
    is_tied: bool = False

    def weights(self, checkpoint: Checkpoint) -> dict[str, Weight]:
        """The checkpoint's weights, still unread, under GGUF's names and in the order of the layers."""
        config = checkpoint.config
        last = config.get("num_hidden_layers") if config.get("num_nextn_predict_layers") else None
        weights = checkpoint.weights()
        if checkpoint.model_type in PROJECTORS:  # those go to a file of their own
            weights = {name: w for name, w in weights.items() if not IMAGE_PARTS.match(name)}
        weights = self.renamed(weights, last)
        if config.get("tie_word_embeddings", self.is_tied):  # transformers would ignore a copy too
            weights.pop("output.weight", None)
        elif "output.weight" not in weights:
            raise mismatch("It lacks the tensor output.weight.")
        try:
            return dict(self.adapt(config, dict(with_gates_apart(weights))))
        except (ValueError, IndexError) as error:
            raise mismatch("A tensor has another shape.") from error

    def renamed(self, weights: Weights, layers: int | None = None) -> dict[str, Weight]:
        """Give the weights GGUF's names: model.layers.3.mlp.up_proj becomes blk.3.ffn_up."""
        found: dict[tuple[int, str], dict[int | None, Weight]] = defaultdict(dict)
        left_out = set()
        for name, weight in weights.items():
            parts = _TENSOR_NAME.fullmatch(name)
            layer, part, kind = parts.groups("") if parts else ("", "", "")
            if (other := _OTHER_PARTS.match(name)) or (layers and int(layer or 0) >= layers):
                left_out.add(other[1] if other else "mtp")
            elif not _BUFFERS.search(name):
                if (new := self.names.get(_ONE_EXPERT.sub("", part))) is None:
                    raise UnsupportedError(
                        f"The checkpoint has a tensor, {name}, that a {self.architecture} GGUF has no "
                        "place for. If it is quantized or has adapters, use the merged, plain model."
                    )
                expert, block = _ONE_EXPERT.search(part), f"blk.{layer}." if layer else ""
                kind = ".weight" if new.endswith("_exps") and not kind else kind
                found[int(layer or -1), block + new + kind][int(expert[1]) if expert else None] = (
                    weight
                )
        if left_out:
            warn(f"Only the text model is converted. Left out: {', '.join(sorted(left_out))}.")
        return {name: _stacked(name, found[layer, name]) for layer, name in sorted(found)}


def mismatch(how: str) -> FileError:
    return FileError(
        f"The checkpoint is not what its config.json calls for. {how} "
        "Save the whole model again with save_pretrained."
    )


def _stacked(name: str, experts: Mapping[int | None, Weight]) -> Weight:
    """GGUF has one tensor for a matrix of all the experts."""
    if None in experts:
        return experts[None]
    if set(experts) != set(range(len(experts))) or len({w.shape for w in experts.values()}) > 1:
        raise mismatch(f"The experts of {name} are not all there, or not all alike.")
    each = [experts[number] for number in range(len(experts))]
    return Weight(
        (len(each), *each[0].shape), lambda: np.stack([w.load() for w in each]), each[0].type
    )


def with_gates_apart(weights: Weights) -> Named:
    """Where a recipe has named a matrix `ffn_gate+up`, split it in two."""
    for name, weight in weights.items():
        if "gate+up" not in name:
            yield name, weight
            continue
        half = weight.shape[-2] // 2
        yield name.replace("gate+up", "gate"), weight.picked(np.s_[..., :half, :])
        yield name.replace("gate+up", "up"), weight.picked(np.s_[..., half:, :])


def assume(config: Config, **assumed: Any) -> None:
    """Refuse a setting that GGUF has no key for, unless it has the value that is taken for granted."""
    for name, value in assumed.items():
        if config.get(name) is not None and config[name] != value:
            raise UnsupportedError(
                f"This family's GGUF cannot say that {name} is {config[name]!r:.80}."
            )


def part_of(name: str) -> str:
    """ "attn_q", from "blk.3.attn_q.weight"."""
    return re.sub(r"\Ablk\.\d+\.|\.(weight|bias)\Z", "", name)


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
