"""The steps of a conversion: describe the model, rename its tensors, and write them."""

import re
from collections.abc import Mapping
from pathlib import Path

from llmlab import gguf
from llmlab.checks import optional, suggest
from llmlab.errors import InputError, UnsupportedError
from llmlab.files import PathLike, as_path, check_not_input
from llmlab.quant.table import find_format
from llmlab.sources import hub
from llmlab.sources.conversion import llama
from llmlab.sources.conversion.checkpoint import DESCRIPTIONS, WEIGHTS, Checkpoint, Weight
from llmlab.sources.conversion.vocabulary import tokenizer_metadata

OUTTYPES = {"f32": 0, "f16": 1, "bf16": 32, "q8_0": 7}  # with their `general.file_type`
MODEL_TYPES = ("llama", "mistral")


def convert(
    source: PathLike, output: PathLike, outtype: str = "f16", *, progress: bool = False
) -> Path:
    """Write a Hugging Face folder, or `hf:org/repo`, as a GGUF file, and give its path.

    `outtype` is "f32", "f16", "bf16" or "q8_0".
    """
    outtype, output = str(outtype).lower(), as_path(output)
    if outtype not in OUTTYPES:
        raise InputError(f"There is no outtype {outtype!r}. {suggest(outtype, OUTTYPES)}")
    repo = source[3:] if isinstance(source, str) and source.startswith("hf:") else None
    folder = as_path(source) if repo is None else hub.download(repo, DESCRIPTIONS)
    checkpoint = Checkpoint(folder, name=Path(repo or folder.resolve()).name)
    metadata = {**_describe(checkpoint), "general.file_type": OUTTYPES[outtype]}
    check_not_input(output, (path for path in folder.iterdir() if path.suffix != ".gguf"))
    if repo is not None:  # only now, when it is known that they can be used
        hub.download(repo, WEIGHTS)
    weights = llama.tensors(checkpoint.config, _renamed(checkpoint.weights()))
    tensors = [
        gguf.Tensor.deferred(name, weight.shape, _stored_as(weight.shape, outtype), weight.load)
        for name, weight in weights
    ]
    gguf.write(output, metadata, tensors, progress=progress)
    return output


def _describe(checkpoint: Checkpoint) -> dict[str, object]:
    model_type = optional(checkpoint.config, "model_type", "")
    if model_type not in MODEL_TYPES:
        raise UnsupportedError(
            f"llmlab cannot convert a model of type {model_type!r}; it converts "
            f"{', '.join(MODEL_TYPES)}. Use llama.cpp's convert_hf_to_gguf.py."
        )
    return {
        "general.architecture": "llama",
        "general.type": "model",
        "general.name": checkpoint.name,
        "general.quantization_version": 2,
        **{f"llama.{key}": value for key, value in llama.metadata(checkpoint.config).items()},
        **tokenizer_metadata(checkpoint),
    }


def _renamed(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """model.layers.3.mlp.up_proj.weight becomes blk.3.ffn_up.weight, and layers go in order."""
    renamed = {}
    for name, weight in weights.items():
        if name.endswith("rotary_emb.inv_freq"):  # a constant that old checkpoints saved
            continue
        parts = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)", name)
        if parts is None or parts[2] not in llama.NAMES:
            raise UnsupportedError(
                f"The checkpoint has a tensor, {name}, that a llama GGUF has no place for. "
                "If it is quantized or has adapters, convert the merged, unquantized model."
            )
        layer, part, kind = parts.groups()
        block = f"blk.{layer}." if layer else ""
        renamed[int(layer or -1), f"{block}{llama.NAMES[part]}.{kind}"] = weight
    return {name: renamed[layer, name] for layer, name in sorted(renamed)}


def _stored_as(shape: tuple[int, ...], outtype: str) -> str:
    """Norms and biases are few and delicate, so they stay exact."""
    if len(shape) == 1:
        return "F32"
    return "F16" if shape[-1] % find_format(outtype).block_size else outtype
