"""The two uses of a conversion: writing a GGUF, and opening a checkpoint as if it were one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from llmlab import gguf
from llmlab.checks import check_names
from llmlab.errors import FileError, LLMLabError, UnsupportedError, warn
from llmlab.files import PathLike, as_path, check_output
from llmlab.gguf.values import replacement
from llmlab.habits import Habits
from llmlab.quant.table import find_format
from llmlab.sources.cache_folder import cache_folder, fingerprint
from llmlab.sources.conversion import gpt2, llama, qwen
from llmlab.sources.conversion.beyond import fit_to_write
from llmlab.sources.conversion.checkpoint import Checkpoint, Weight
from llmlab.sources.conversion.generation import sampling_metadata
from llmlab.sources.conversion.recipe import Recipe
from llmlab.sources.conversion.sizes import sizes
from llmlab.sources.conversion.vocabulary import (
    check_tokenizer,
    habits_of,
    template_metadata,
    tokenizer_metadata,
)

OUTTYPES = {"f32": 0, "f16": 1, "bf16": 32, "q8_0": 7}  # with their `general.file_type`
RECIPES = {  # by `model_type`
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "gpt2": gpt2.GPT2,
}
VERSION = 2  # raise it when a conversion that is in the cache must be made again


def convert(
    source: PathLike,
    output: PathLike,
    outtype: str = "f16",
    *,
    overwrite: bool = False,
    progress: bool = False,
) -> Path:
    """Write a Hugging Face folder, or `hf:org/repo`, as a GGUF file, and give its path.

    `outtype` is "f32", "f16", "bf16" or "q8_0".
    """
    outtype, output = str(outtype).lower(), as_path(output)
    check_names("outtype", [outtype], OUTTYPES)
    check_output(output, overwrite)
    checkpoint = Checkpoint.open(source)
    recipe = _recipe(checkpoint)
    metadata = _model_metadata(checkpoint, recipe.architecture, recipe.metadata(checkpoint.config))
    metadata |= {"general.file_type": OUTTYPES[outtype], **tokenizer_metadata(checkpoint)}
    metadata |= template_metadata(checkpoint)
    check_tokenizer(checkpoint, metadata)

    def tensors() -> Mapping[str, gguf.Tensor]:
        return {name: _tensor(name, w, outtype) for name, w in recipe.weights(checkpoint).items()}

    file = _as_file(checkpoint, metadata, tensors, habits_of(checkpoint))
    if file.unread:
        warn(f"Not in the new file: {'; '.join(file.unread)}.")
    return file.save(output, overwrite=overwrite, progress=progress)


def open_checkpoint(checkpoint: Checkpoint) -> gguf.GGUFFile:
    """The metadata now, whatever the architecture, and the weights when they are first wanted."""
    architecture, keys, refusal = checkpoint.model_type, sizes(checkpoint.config), None
    try:
        recipe = _recipe(checkpoint)
        architecture, keys = recipe.architecture, recipe.metadata(checkpoint.config)
    except LLMLabError as error:
        refusal = error
    metadata, habits = _model_metadata(checkpoint, architecture, keys), Habits(checkpoint.stop_ids)
    try:
        metadata |= tokenizer_metadata(checkpoint)
        habits = habits_of(checkpoint)
    except FileError as error:
        warn(str(error))
    try:
        metadata |= template_metadata(checkpoint)
    except FileError as error:
        habits = replace(habits, template_problem=str(error))

    @cache
    def tensors() -> Mapping[str, gguf.Tensor]:
        if refusal:
            raise refusal
        return _converted(checkpoint, recipe).tensors

    return _as_file(checkpoint, metadata, tensors, habits)


def _as_file(
    checkpoint: Checkpoint,
    metadata: Mapping[str, Any],
    tensors: Callable[[], Mapping[str, gguf.Tensor]],
    habits: Habits,
) -> gguf.GGUFFile:
    stored = {key: replacement(key, None, v) for key, v in metadata.items() if v is not None}
    sampling, unread = sampling_metadata(checkpoint.generation_config)
    return gguf.GGUFFile(
        checkpoint.location,
        stored | sampling,
        tensors,
        made_from=checkpoint.files,
        habits=habits,
        before_writing=fit_to_write,
        unread=unread,
    )


def _converted(checkpoint: Checkpoint, recipe: Recipe) -> gguf.GGUFFile:
    """The weights at their own precision, kept in the cache until the checkpoint changes."""
    folder, which = cache_folder("converted"), fingerprint(checkpoint.location)
    path = folder / f"{which}-{fingerprint(VERSION, checkpoint.config, checkpoint.stamp())}.gguf"
    with suppress(FileError):
        if not (file := gguf.read(path)).parts[0].missing_bytes:
            return file
    tensors = [_tensor(name, w, w.type) for name, w in recipe.weights(checkpoint).items()]
    gguf.write(path, {"general.name": checkpoint.location}, tensors, overwrite=True, progress=True)
    for outdated in set(folder.glob(f"{which}-*.gguf")) - {path}:
        with suppress(OSError):  # it may still be open
            outdated.unlink()
    return gguf.read(path)


def _recipe(checkpoint: Checkpoint) -> Recipe:
    if checkpoint.model_type not in RECIPES:
        raise UnsupportedError(
            f"llmlab cannot convert the weights of a model of type {checkpoint.model_type!r}; it "
            f"converts {', '.join(RECIPES)}. Use a GGUF of it, or llama.cpp's convert_hf_to_gguf.py."
        )
    return RECIPES[checkpoint.model_type]


def _model_metadata(
    checkpoint: Checkpoint, architecture: str, keys: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": checkpoint.name,
        "general.quantization_version": 2,
        **{f"{architecture}.{key}": value for key, value in keys.items()},
    }


def _tensor(name: str, weight: Weight, type: str) -> gguf.Tensor:
    if len(weight.shape) == 1 or name == "position_embd.weight":  # few and delicate, so kept exact
        type = "F32"
    elif weight.shape[-1] % find_format(type).block_size:
        type = "F16"
    return gguf.Tensor.deferred(name, weight.shape, type, weight.load)
