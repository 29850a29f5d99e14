"""What conversion needs to know about one family, and the steps that all families share."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from llmlab.errors import FileError, UnsupportedError
from llmlab.sources.conversion.checkpoint import Checkpoint, Weight

Config: TypeAlias = Mapping[str, Any]
Shapes: TypeAlias = dict[str, tuple[int, ...]]
Weights: TypeAlias = Mapping[str, Weight]

# Constants that old checkpoints saved beside their weights.
_BUFFERS = re.compile(r"rotary_emb\.inv_freq$|\.attn\.(masked_)?bias$")
_NAME = re.compile(r"(?:model\.|transformer\.)?(?:(?:layers|h)\.(\d+)\.)?(.+)\.(weight|bias)")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    architecture: str
    names: Mapping[str, str]  # each part's name in the checkpoint, and in GGUF
    metadata: Callable[[Config], dict[str, Any]]  # the keys that follow the architecture
    adapt: Callable[[Config, Weights], Iterator[tuple[str, Weight]]]  # lays weights out for GGUF
    shapes: Callable[[Config], Shapes]  # the parts that the configuration calls for

    def weights(self, checkpoint: Checkpoint) -> dict[str, Weight]:
        """Under GGUF's names, in the order of the layers. None of them has been read yet."""
        shapes = self.shapes(checkpoint.config)
        weights = self._renamed(checkpoint.weights())
        if "output" not in shapes:  # tied: transformers would ignore a copy too
            weights.pop("output.weight", None)
        weights = dict(self.adapt(checkpoint.config, weights))
        _check(weights, shapes)
        return weights

    def _renamed(self, weights: Weights) -> dict[str, Weight]:
        """model.layers.3.mlp.up_proj.weight becomes blk.3.ffn_up.weight."""
        renamed = {}
        for name, weight in weights.items():
            if _BUFFERS.search(name):
                continue
            parts = _NAME.fullmatch(name)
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
    """A checkpoint that does not fit its own configuration would make a file that cannot run."""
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
