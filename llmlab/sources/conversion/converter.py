"""The steps of a conversion: describe the model, rename its tensors, and write them."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from llmlab import gguf
from llmlab.checks import check_names, optional
from llmlab.errors import FileError, LLMLabWarning, UnsupportedError
from llmlab.files import PathLike, as_path, check_not_input
from llmlab.quant.table import find_format
from llmlab.sources.conversion import llama
from llmlab.sources.conversion.checkpoint import Checkpoint, Weight
from llmlab.sources.conversion.vocabulary import tokenizer_metadata
from llmlab.tokenizer.vocabulary import read_vocabulary

OUTTYPES = {"f32": 0, "f16": 1, "bf16": 32, "q8_0": 7}  # with their `general.file_type`
MODEL_TYPES = ("llama", "mistral")


def convert(
    source: PathLike, output: PathLike, outtype: str = "f16", *, progress: bool = False
) -> Path:
    """Write a Hugging Face folder, or `hf:org/repo`, as a GGUF file, and give its path.

    `outtype` is "f32", "f16", "bf16" or "q8_0".
    """
    outtype, output = str(outtype).lower(), as_path(output)
    check_names("outtype", [outtype], OUTTYPES)
    checkpoint = Checkpoint.open(source)
    metadata = {**_describe(checkpoint), "general.file_type": OUTTYPES[outtype]}
    _warn_of_lost_stops(checkpoint, metadata)
    check_not_input(
        output, (path for path in checkpoint.folder.iterdir() if path.suffix != ".gguf")
    )
    weights = _checked(_renamed(checkpoint.weights()), llama.shapes(checkpoint.config))
    tensors = [
        gguf.Tensor.deferred(name, weight.shape, _stored_as(weight.shape, outtype), weight.load)
        for name, weight in llama.tensors(checkpoint.config, weights)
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


def _warn_of_lost_stops(checkpoint: Checkpoint, metadata: Mapping[str, object]) -> None:
    listed = (checkpoint.optional_json("generation_config.json") or checkpoint.config).get(
        "eos_token_id"
    )
    ids = listed if isinstance(listed, list) else [listed]
    stop_ids = read_vocabulary(metadata).stop_ids
    if lost := [id for id in ids if isinstance(id, int) and id not in stop_ids]:
        warnings.warn(
            f"transformers stops on the ids {lost}, but llama.cpp and llmlab will not. If one of "
            f"them ends a reply, use --override-kv tokenizer.ggml.eot_token_id=int:{lost[0]}",
            LLMLabWarning,
            stacklevel=3,
        )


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


def _checked(
    weights: Mapping[str, Weight], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Weight]:
    """A checkpoint that does not fit its own configuration would make a file that cannot run."""
    if "output" not in shapes:  # tied: transformers would ignore a copy too
        weights = {name: weight for name, weight in weights.items() if name != "output.weight"}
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
    return dict(weights)


def _stored_as(shape: tuple[int, ...], outtype: str) -> str:
    """Norms and biases are few and delicate, so they stay exact."""
    if len(shape) == 1:
        return "F32"
    return "F16" if shape[-1] % find_format(outtype).block_size else outtype
