"""`llmlab.convert`: writing a Hugging Face model, or a PEFT adapter, as a GGUF that llama.cpp loads."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from llmlab.arrays import Floats
from llmlab.checks import check_names
from llmlab.conversion.checkpoint import Checkpoint
from llmlab.conversion.converter import OUTTYPES, converted_file, with_projector
from llmlab.conversion.peft import base_name, open_peft
from llmlab.errors import InputError, UnsupportedError, warn
from llmlab.files import PathLike, as_path, check_not_input, check_output
from llmlab.gguf import GGUFFile, Tensor
from llmlab.gguf.file import Adapter
from llmlab.models.adapters import (
    EMBEDDINGS,
    MERGE,
    OUTPUT,
    pairs,
    read_loras,
    saved_tensors,
    with_adapters,
)
from llmlab.quant.table import find_format
from llmlab.sources.locate import open_source


def convert(
    source: PathLike,
    output: PathLike,
    outtype: str = "f16",
    *,
    base: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Path:
    """Write a Hugging Face folder, or `hf:org/repo`, as a GGUF file, and give its path.

    `outtype` is "f32", "f16", "bf16" or "q8_0". A PEFT adapter becomes a GGUF adapter for `base`,
    which is by default the model that its config names. An image encoder goes beside it, as mmproj-NAME.
    """
    outtype, output = str(outtype).lower(), as_path(output)
    check_names("outtype", [outtype], OUTTYPES)
    check_output(output, overwrite)
    checkpoint = Checkpoint.open(source)
    if checkpoint.is_adapter:
        model = open_source(base or base_name(checkpoint))
        check_not_input(output, model.inputs)
        file = _for_llama_cpp(open_peft(checkpoint, model), model, outtype)
    elif base is not None:
        raise InputError(f"base is for an adapter, and {checkpoint.location} is a whole model.")
    else:
        file = with_projector(converted_file(checkpoint, outtype), checkpoint, outtype)
    if file.unread:
        warn(f"Not in the new file: {'; '.join(file.unread)}.")
    if file.projector:
        check_output(beside := output.with_name(f"mmproj-{output.name}"), overwrite)
    file.save(output, overwrite=overwrite, progress=progress)
    if file.projector:
        file.projector.save(beside, overwrite=overwrite, progress=progress)
    return output


def _for_llama_cpp(adapter: GGUFFile, base: GGUFFile, outtype: str) -> GGUFFile:
    """The adapter as pairs of A and B alone, which is all that llama.cpp reads."""
    if "tokenizer.ggml.tokens" in adapter.metadata:
        raise UnsupportedError(
            f"{adapter.location} adds tokens, and a GGUF adapter cannot. {MERGE}"
        )
    read_loras(
        adapter, with_adapters(base, [Adapter(adapter)])
    )  # which refuses one that does not fit
    arrays = {name: tuple(t.dequantize() for t in pair) for name, pair in pairs(adapter).items()}
    for name, saved in saved_tensors(adapter).items():
        original = base.tensors.get(name, base.tensors[EMBEDDINGS]).dequantize()
        if (change := saved.dequantize() - original).any():
            alpha = adapter.metadata["adapter.lora.alpha"]
            arrays[name] = _with_full_rank(name, change, arrays.get(name), alpha)
    if OUTPUT not in base.tensors and arrays.keys() & {EMBEDDINGS, OUTPUT}:
        raise UnsupportedError(
            f"{adapter.location} changes the embeddings or the output matrix. In this base those are "
            f"one tensor, and llama.cpp cannot adapt it. {MERGE}"
        )
    tensors = {
        f"{name}.lora_{half}": _stored(f"{name}.lora_{half}", array, outtype)
        for name, pair in arrays.items()
        for half, array in zip("ab", pair, strict=True)
    }
    file = adapter.with_metadata({"general.file_type": OUTTYPES[outtype]})
    return replace(file, find_tensors=lambda: tensors, unread=(*file.unread, *_left_behind(file)))


def _with_full_rank(
    name: str, change: Floats, lora: tuple[Floats, ...] | None, alpha: float
) -> tuple[Floats, Floats]:
    """Any change [vocabulary, n_embd] is the product of itself and the identity, so it is a LoRA too."""
    tall, wide = (
        change,
        np.eye(change.shape[1], dtype=np.float32),
    )  # [vocabulary, rank], [rank, n_embd]
    if lora:
        own_tall, own_wide = (lora[0], lora[1].T) if name == EMBEDDINGS else (lora[1], lora[0])
        tall, wide = (
            np.hstack([tall, own_tall]),
            np.vstack([wide, own_wide * alpha / len(own_wide)]),
        )
    wide = wide * len(wide) / alpha  # which llama.cpp's own scale undoes
    return (tall, wide.T) if name == EMBEDDINGS else (wide, tall)


def _stored(name: str, array: Floats, outtype: str) -> Tensor:
    fits = array.shape[-1] % find_format(outtype).block_size == 0
    return Tensor.from_array(name, np.ascontiguousarray(array), outtype if fits else "F16")


def _left_behind(adapter: GGUFFile) -> Iterator[str]:
    """The file keeps these for the doctor, but llama.cpp reads them from the base alone."""
    if "tokenizer.chat_template" in adapter.metadata:
        yield "The adapter's own chat template, so give that as --chat-template-file"
    if (eos := adapter.metadata.get(key := "tokenizer.ggml.eos_token_id")) is not None:
        yield f"The adapter's own EOS, so give --override-kv {key}=int:{eos}"
