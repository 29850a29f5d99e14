"""Quantizing a whole model, a few rows at a time."""

import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from llmlab.arrays import Bytes
from llmlab.checks import check_names, check_type
from llmlab.conversion.mixes import MIXES, choose_types, fitting, is_quantized
from llmlab.errors import FileError, InputError, UnsupportedError, warn
from llmlab.files import PathLike, as_path, check_not_input, check_output
from llmlab.gguf import GGUFFile, Tensor
from llmlab.quant import dequantize, quantize
from llmlab.quant.table import FORMATS, find_format
from llmlab.sources.locate import open_source
from llmlab.tokenizer.vocabulary import read_vocabulary

TYPES = (*MIXES, "COPY")
WEIGHTS_A_TASK = 2**19


def quantize_model(
    source: PathLike | None,
    output: PathLike,
    type: str,
    *,
    overrides: Mapping[str, Any] | None = None,
    tensor_types: Mapping[str, str] | None = None,
    allow_requantize: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Path:
    """Write `source`, which is anything that `load` takes, as a GGUF of `type`, such as "Q4_K_M".

    "COPY" leaves the weights as they are. `overrides` change the metadata of the result.
    `tensor_types` gives a format, such as "Q8_0", to the matrices whose names a pattern is found in.
    """
    type = _checked(type)
    check_not_input(as_path(output), [as_path(source)] if source else [])  # --force would not help
    check_output(as_path(output), overwrite)
    original = open_source(source)
    if original.adapters:
        raise UnsupportedError(
            f"{source} has an adapter, which a GGUF model does not hold. Quantize its base, and give the "
            "adapter with that as lora= or --lora."
        )
    file = original.with_metadata(overrides or {})  # a wrong one is refused before any work
    if type != "COPY" or tensor_types:
        file = quantized(original, type, tensor_types, allow_requantize).with_metadata(
            overrides or {}
        )
    if any(key.startswith("tokenizer.ggml.") for key in overrides or {}):
        read_vocabulary(file.metadata)  # fails here, and not when the copy is first used
    if lost := [
        *file.unread,
        *(["The image encoder, which llmlab convert writes"] if file.projector else []),
        *["Ollama's template, system message and parameters"] * bool(file.modelfile),
    ]:
        warn(f"Not in the new file: {'; '.join(lost)}.")
    return file.save(output, overwrite=overwrite, progress=progress)


def _checked(type: str) -> str:
    if (type := str(type).upper()) not in TYPES and type in FORMATS:
        raise UnsupportedError(
            f"llmlab reads {type} models but does not write them. Use llama-quantize."
        )
    check_names("quantization", [type], TYPES)
    return type


def quantized(
    file: GGUFFile,
    type: str,
    tensor_types: Mapping[str, str] | None = None,
    allow_requantize: bool = False,
) -> GGUFFile:
    """The file in the mix `type`. Each tensor is quantized when it is read."""
    if not file.tensors:
        raise FileError(f"{file.location} has no weights to quantize.")
    mix = MIXES.get(_checked(type))
    types = choose_types(file.tensors, file.metadata, mix) if mix else {}
    types |= _asked_for(file, tensor_types or {})
    tensors = {
        name: _as_type(tensor, types.get(name, tensor.type), allow_requantize)
        for name, tensor in file.tensors.items()
    }
    labels = {"general.file_type": mix.file_type, "general.quantization_version": 2} if mix else {}
    return replace(file.with_metadata(labels), find_tensors=lambda: tensors)


def _asked_for(file: GGUFFile, tensor_types: Mapping[str, str]) -> dict[str, str]:
    """As in llama-quantize, the first pattern that is found in a matrix's name decides."""
    check_type("tensor_types", tensor_types, Mapping, 'a dict, such as {"attn_v": "Q8_0"}')
    matrices, types = list(filter(is_quantized, file.tensors.values())), dict[str, str]()
    for pattern, name in tensor_types.items():
        check_names(
            "format for a tensor", [type := str(name).upper()], {m.base for m in MIXES.values()}
        )
        try:
            found = [tensor for tensor in matrices if re.search(pattern, tensor.name)]
        except (re.error, TypeError) as error:
            raise InputError(f"{pattern!r} is not a regular expression: {error}.") from None
        if not found:
            raise InputError(
                f"No matrix has {pattern!r} in its name. llmlab inspect --tensors lists them."
            )
        for tensor in found:
            types.setdefault(tensor.name, fitting(type, tensor.shape[-1]))
        if others := {fitting(type, tensor.shape[-1]) for tensor in found} - {type}:
            warn(
                f"Some rows of {pattern} do not divide into {type}'s blocks, so they get {min(others)}."
            )
    return types


def _as_type(tensor: Tensor, type: str, allow_requantize: bool) -> Tensor:
    if type == tensor.type:
        return tensor
    format = find_format(type)
    if (
        tensor.format
        and min(tensor.format.block_size, format.block_size) > 1
        and not allow_requantize
    ):
        raise InputError(
            f"{tensor.name} is already quantized, as {tensor.type}, and doing it twice adds the two "
            "errors together. Start from the F16 file, or pass --allow-requantize."
        )
    nbytes = format.row_bytes(tensor.size)
    return Tensor(tensor.name, format.id, tensor.shape, nbytes, lambda: _recoded(tensor, type))


def _recoded(tensor: Tensor, type: str) -> Bytes:
    """The tensor's bytes in the format `type`. numpy releases the GIL, so a thread pool uses every core."""
    rows = tensor.blocks.reshape(-1, tensor.blocks.shape[-1])
    tasks = np.array_split(rows, min(len(rows), 1 + tensor.size // WEIGHTS_A_TASK))
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            done = pool.map(lambda task: quantize(dequantize(task, tensor.type), type), tasks)
            return np.concatenate(list(done)).reshape(-1)
    except InputError as error:
        raise InputError(f"Tensor {tensor.name}: {error}") from None
