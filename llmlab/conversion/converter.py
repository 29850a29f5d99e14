"""Converting a Hugging Face checkpoint: writing it as a GGUF, or opening it as if it were one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from llmlab import gguf
from llmlab.checks import required
from llmlab.conversion import glm, gpt2, lfm2, llama, mamba, qwen35, windowed
from llmlab.conversion.checkpoint import PROJECTORS, Checkpoint, Weight
from llmlab.conversion.mixes import LEFT_ALONE
from llmlab.conversion.recipe import Recipe, mismatch, sizes
from llmlab.conversion.vision import projector_file
from llmlab.conversion.vocabulary import (
    check_tokenizer,
    fit_to_write,
    habits_of,
    template_metadata,
    tokenizer_metadata,
)
from llmlab.downloads.cache_folder import cache_folder, fingerprint
from llmlab.errors import (
    FileError,
    InputError,
    LLMLabError,
    UnsupportedError,
    gathering_warnings,
    warn,
)
from llmlab.gguf.values import Stored, replacement
from llmlab.habits import SIZES_ONLY, Habits
from llmlab.models import check_tensors
from llmlab.quant.table import find_format

OUTTYPES = {"f32": 0, "f16": 1, "bf16": 32, "q8_0": 7}  # with their `general.file_type`
RECIPES = {  # by `model_type`
    "llama": llama.LLAMA,
    "mistral": llama.LLAMA,
    "mixtral": llama.MIXTRAL,
    **dict.fromkeys(["mistral3", "ministral3"], llama.MISTRAL3),
    "smollm3": llama.SMOLLM3,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "qwen3_moe": llama.QWEN3_MOE,
    "qwen3_next": qwen35.QWEN3_NEXT,
    **dict.fromkeys(["qwen3_5", "qwen3_5_text"], qwen35.QWEN35),
    **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text"], qwen35.QWEN35_MOE),
    "stablelm": llama.STABLELM,
    "gemma3_text": windowed.GEMMA3,
    **dict.fromkeys(["gemma4", "gemma4_text"], windowed.GEMMA4),
    "gpt_oss": windowed.GPT_OSS,
    "olmo2": windowed.OLMO2,
    "olmo3": windowed.OLMO3,
    "lfm2": lfm2.LFM2,
    "lfm2_moe": lfm2.LFM2_MOE,
    "granite": mamba.GRANITE,
    **dict.fromkeys(["granitemoe", "granitemoeshared"], mamba.GRANITE_MOE),
    "granitemoehybrid": mamba.GRANITE_HYBRID,
    "mamba2": mamba.MAMBA2,
    "nemotron_h": mamba.NEMOTRON_H,
    "glm4": glm.GLM4,
    "glm4_moe": glm.GLM4_MOE,
    "gpt2": gpt2.GPT2,
}
VERSION = 2  # raise it when a conversion that is in the cache must be made again

_INT, _FLOAT = np.int32(), np.float32()
# For each setting of generation_config.json, its key under `general.sampling` and the key's type.
_SAMPLING_KEYS: dict[str, tuple[str, Stored]] = {
    "sequence": ("sequence", ""),
    "temperature": ("temp", _FLOAT),
    "repetition_penalty": ("penalty_repeat", _FLOAT),  # transformers' name for it
    **{name: (name, _INT) for name in ("top_k", "penalty_last_n", "mirostat")},
    **{name: (name, _FLOAT) for name in ("top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: (name, _FLOAT) for name in ("penalty_repeat", "mirostat_tau", "mirostat_eta")},
}
# Settings that change what is generated and are not carried over, with the value that is "off".
_UNCONVERTED: dict[str, Any] = {
    "do_sample": True, "num_beams": 1, "typical_p": 1, "top_h": None, "epsilon_cutoff": 0,
    "eta_cutoff": 0, "penalty_alpha": 0, "guidance_scale": 1, "presence_penalty": 0,
    "frequency_penalty": 0, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0,
    "max_new_tokens": None, "stop_strings": [], "suppress_tokens": [], "begin_suppress_tokens": [],
    "bad_words_ids": [], "sequence_bias": [], "forced_bos_token_id": None,
    "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
}  # fmt: skip


def converted_file(checkpoint: Checkpoint, outtype: str) -> gguf.GGUFFile:
    """The GGUF to write for a checkpoint. Its weights are read as they are written."""
    recipe = _recipe(checkpoint)
    metadata = _model_metadata(checkpoint, recipe.architecture, recipe.metadata(checkpoint.config))
    metadata |= {"general.file_type": OUTTYPES[outtype], **tokenizer_metadata(checkpoint)}
    metadata |= template_metadata(checkpoint)
    check_tokenizer(checkpoint, metadata)

    tensors = cache(lambda: _tensors(checkpoint, recipe, outtype))
    return _as_file(checkpoint, metadata, tensors, habits_of(checkpoint))


def open_checkpoint(checkpoint: Checkpoint) -> gguf.GGUFFile:
    """Open a checkpoint of any architecture as a GGUF. The weights are converted on first use."""
    architecture, keys, refusal = checkpoint.model_type, sizes(checkpoint.config), None
    try:
        recipe = _recipe(checkpoint)
        architecture, keys = recipe.architecture, recipe.metadata(checkpoint.config)
    except LLMLabError as error:
        refusal = error
    metadata, habits = _model_metadata(checkpoint, architecture, keys), Habits(checkpoint.stop_ids)
    metadata |= {SIZES_ONLY: True} if refusal else {}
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

    @cache
    def shapes() -> Mapping[str, tuple[int, ...]]:
        if refusal:
            raise refusal
        with gathering_warnings():  # converting gives them
            return {name: tensor.shape for name, tensor in _tensors(checkpoint, recipe).items()}

    file = replace(_as_file(checkpoint, metadata, tensors, habits), find_shapes=shapes)
    return with_projector(file, checkpoint, "f32")


def with_projector(file: gguf.GGUFFile, checkpoint: Checkpoint, outtype: str) -> gguf.GGUFFile:
    try:
        return replace(file, projector=projector_file(checkpoint, outtype))
    except LLMLabError as error:
        return replace(file, unread=(*file.unread, f"The image encoder ({str(error).rstrip('.')})"))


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
    """Convert the weights at their own precision. The result is cached until the checkpoint changes."""
    folder, which = cache_folder("converted"), fingerprint(checkpoint.location)
    path = folder / f"{which}-{fingerprint(VERSION, checkpoint.config, checkpoint.stamp())}.gguf"
    with suppress(FileError):
        if not (file := gguf.read(path)).parts[0].missing_bytes:
            return file
    tensors = list(_tensors(checkpoint, recipe).values())
    gguf.write(path, {"general.name": checkpoint.location}, tensors, overwrite=True, progress=True)
    for outdated in set(folder.glob(f"{which}-*.gguf")) - {path}:
        with suppress(OSError):  # it may still be open
            outdated.unlink()
    return gguf.read(path)


def _recipe(checkpoint: Checkpoint) -> Recipe:
    if checkpoint.model_type in PROJECTORS and checkpoint.config["model_type"] in RECIPES:
        return RECIPES[checkpoint.config["model_type"]]  # which is its text model's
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


def _tensors(
    checkpoint: Checkpoint, recipe: Recipe, type: str | None = None
) -> dict[str, gguf.Tensor]:
    """The weights, still unread. The family's own loader checks that they are all there, and fit."""
    weights = recipe.weights(checkpoint)
    tensors = {name: _tensor(name, weight, type or weight.type) for name, weight in weights.items()}
    with gathering_warnings():  # they have been given already
        metadata = _model_metadata(
            checkpoint, recipe.architecture, recipe.metadata(checkpoint.config)
        )
    metadata["tokenizer.ggml.tokens"] = [""] * required(checkpoint.config, "vocab_size", int)
    try:
        check_tensors(_as_file(checkpoint, metadata, lambda: tensors, Habits()))
    except LLMLabError as error:
        raise mismatch(str(error).split(". ")[0].removesuffix(".") + ".") from None
    return tensors


def _tensor(name: str, weight: Weight, type: str) -> gguf.Tensor:
    if len(weight.shape) == 1 or not name.endswith("weight") or LEFT_ALONE.search(name):
        type = "F32"  # these are few and delicate
    elif weight.shape[-1] % find_format(type).block_size:
        type = "F16"
    return gguf.Tensor.deferred(name, weight.shape, type, weight.load)


def sampling_metadata(settings: Mapping[str, Any]) -> tuple[dict[str, Stored], tuple[str, ...]]:
    """The sampling defaults of generation_config.json as GGUF metadata, and the settings left out."""
    metadata = {}
    left_out = [name for name, off in _UNCONVERTED.items() if settings.get(name) not in (None, off)]
    for name, (key, usual) in _SAMPLING_KEYS.items():
        if settings.get(name) is not None:
            try:
                metadata[f"general.sampling.{key}"] = replacement(key, usual, settings[name])
            except InputError:
                left_out.append(name)
    return metadata, tuple(
        f"The setting {name}={settings[name]!r:.40} in generation_config.json" for name in left_out
    )
