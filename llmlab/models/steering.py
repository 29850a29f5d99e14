"""Control vectors: for some layers, a direction that is added to the residual stream after each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llmlab import gguf
from llmlab.arrays import Floats
from llmlab.checks import check_number
from llmlab.errors import FileError, InputError, MisfitError
from llmlab.files import PathLike, as_path
from llmlab.gguf import GGUFFile, Tensor
from llmlab.layers.decoder import Decoder


@dataclass(frozen=True, eq=False)
class ControlVector:
    """`directions` has a vector [n_embd] for each layer that it steers. `hint` is the architecture."""

    directions: Mapping[int, Floats] = field(repr=False)
    hint: str = ""

    @classmethod
    def load(cls, path: PathLike) -> "ControlVector":
        """Read one of llama.cpp's control vectors."""
        file = gguf.read(path)
        return cls(directions_in(file), str(file.metadata.get("controlvector.model_hint", "")))

    def hooks(self, scale: float = 1.0) -> dict[str, Any]:
        """Hooks that add it, for a `Context` or for `Model.logits`."""
        check_number("scale", scale, low=-np.inf)
        return {f"blk.{n}.residual": partial(_added, scale * v) for n, v in self.directions.items()}

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write it as a GGUF, which `--control-vector` takes both here and in llama.cpp."""
        if min(self.directions, default=0) < 1 or any(
            np.ndim(v) != 1 for v in self.directions.values()
        ):
            raise InputError(
                "A control vector's file has one vector for each layer, from layer 1 on."
            )
        metadata = {"general.architecture": "controlvector", "controlvector.model_hint": self.hint}
        tensors = [
            Tensor.from_array(f"direction.{n}", v) for n, v in sorted(self.directions.items())
        ]
        count = {"controlvector.layer_count": np.int32(len(tensors))}
        gguf.write(path, metadata | count, tensors, overwrite=overwrite)
        return as_path(path)


def _added(direction: Floats, x: Floats) -> Floats:
    if len(direction) != x.shape[-1]:
        raise InputError(
            f"The control vector has {len(direction):,} numbers, and this model takes {x.shape[-1]:,}."
        )
    return x + direction


def directions_in(file: GGUFFile) -> dict[int, Floats]:
    found = [re.fullmatch(r"direction\.([1-9]\d{0,5})", name) for name in file.tensors]
    if not (found and all(found)) or any(len(t.shape) != 1 for t in file.tensors.values()):
        raise FileError(
            f"{file.location} is not a control vector, which has direction.1, direction.2 and so on."
        )
    return {int(name[1]): file.tensors[name[0]].dequantize() for name in found if name}


def within_layers(file: GGUFFile, first: int, last: int) -> GGUFFile:
    names = [f"direction.{layer}" for layer in directions_in(file) if first <= layer <= last]
    if not (tensors := {name: file.tensors[name] for name in names}):
        raise InputError(f"{file.location} has no direction for the layers {first} to {last}.")
    return replace(file, find_tensors=lambda: tensors)


def steered(decoder: Decoder, file: GGUFFile) -> Decoder:
    """The network, with the sum of the file's control vectors."""
    total, width = dict[int, Floats](), decoder.embedding.tokens.inputs
    for vector in file.control_vectors:
        for layer, direction in directions_in(vector.file).items():
            if (
                len(direction) != width
                or layer >= len(decoder.layers)
                or not np.isfinite(direction).all()
            ):
                raise MisfitError(
                    f"{vector.file.location} has {len(direction):,} numbers for layer {layer}. This model "
                    f"takes {width:,} finite ones, for layers up to {len(decoder.layers) - 1}."
                )
            total[layer] = total.get(layer, 0) + vector.scale * direction
    return replace(decoder, steering=total)
