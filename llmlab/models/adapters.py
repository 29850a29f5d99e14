"""Running LoRA adapters on top of a model.

In GGUF, an adapter has the tensors NAME.lora_a and NAME.lora_b for each matrix NAME that it changes.
One that came from a PEFT folder may also have whole embeddings, which replace the base's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from llmlab.arrays import Floats
from llmlab.checks import Named, optional, some_of
from llmlab.errors import FileError, LLMLabError, MisfitError, UnsupportedError, warn
from llmlab.gguf import GGUFFile, Tensor
from llmlab.gguf.file import Adapter
from llmlab.layers.basic import Embedding, Linear, LoRA, with_each_part
from llmlab.layers.decoder import Decoder

EMBEDDINGS, OUTPUT = "token_embd.weight", "output.weight"
# A tied output stays as it was, though the input is new.
KEEPS_OUTPUT = "llmlab.adapter.keeps_output"
MERGE = "Merge it into its base with PEFT's merge_and_unload, and open the merged model."
_SAME_BASE = "Load it over the model that it was trained on."


def with_adapters(base: GGUFFile, adapters: Sequence[Adapter]) -> GGUFFile:
    """The file with these adapters too, and with any embeddings, tokens and template that they bring."""
    for adapter in adapters:
        _check_is_lora(adapter.file)
        if any(each.file.inputs == adapter.file.inputs != [] for each in base.adapters):
            warn(f"{adapter.file.location} is applied twice.")
        if not adapter.file.parts:  # llama.cpp reads none of this from a GGUF adapter
            base = _with_what_it_brings(base, adapter)
        unread = (*base.unread, *adapter.file.unread, *_norms(adapter.file))
        base = replace(base, adapters=(*base.adapters, adapter), unread=unread)
    return base


def _check_is_lora(file: GGUFFile) -> None:
    if (file.metadata.get("general.type"), file.metadata.get("adapter.type")) != (
        "adapter",
        "lora",
    ):
        raise FileError(
            f"{file.location} is not a LoRA adapter. Give a PEFT folder, or a GGUF made from one."
        )
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise UnsupportedError(f"{file.location} is an activated LoRA, which llmlab does not run.")


def _norms(file: GGUFFile) -> Iterator[str]:
    if any(name.endswith("_norm.weight") for name in file.tensors):
        yield f"The norms in {file.location}, which llama.cpp skips too"


def saved_tensors(file: GGUFFile) -> dict[str, Tensor]:
    """An adapter's whole tensors."""
    return {name: file.tensors[name] for name in (EMBEDDINGS, OUTPUT) if name in file.tensors}


def _with_what_it_brings(base: GGUFFile, adapter: Adapter) -> GGUFFile:
    own, saved = adapter.file.metadata, saved_tensors(adapter.file)
    keys = {key: value for key, value in own.items() if key.startswith("tokenizer.")}
    if base.modelfile:  # Ollama has a template of its own
        keys.pop("tokenizer.chat_template", None)
    changed = base.with_metadata(keys)
    if not saved:
        return changed
    if any(saved_tensors(earlier.file) for earlier in base.adapters):
        raise MisfitError(
            "Two of these adapters have embeddings of their own. Only one can be used."
        )
    if adapter.scale != 1:
        warn(f"The embeddings of {adapter.file.location} are used whole, at any scale.")

    @cache
    def tensors() -> Mapping[str, Tensor]:
        untied = {OUTPUT: replace(base.tensors[EMBEDDINGS], name=OUTPUT)}
        return Named(
            "tensor", {**(untied if own.get(KEEPS_OUTPUT) else {}), **base.tensors, **saved}
        )

    def shapes() -> Mapping[str, tuple[int, ...]]:
        untied = {OUTPUT: base.shapes[EMBEDDINGS]} if own.get(KEEPS_OUTPUT) else {}
        return untied | base.shapes | {name: tensor.shape for name, tensor in saved.items()}

    return replace(changed, find_tensors=tensors, find_shapes=shapes)


def check_fit(adapter: GGUFFile, base: GGUFFile) -> None:
    """Raise if the adapter has another architecture, or a matrix that the base lacks. No weight is read."""
    theirs, ours = (each.metadata.get("general.architecture") for each in (adapter, base))
    if theirs != ours:
        raise MisfitError(
            f"{adapter.location} is for {theirs!r:.40}, not {ours!r:.40}. {_SAME_BASE}"
        )
    shapes = base.shapes
    if EMBEDDINGS in shapes:
        shapes.setdefault(OUTPUT, shapes[EMBEDDINGS])
    rows = len(base.metadata.get("tokenizer.ggml.tokens", ()))
    for name in (EMBEDDINGS, OUTPUT) if saved_tensors(adapter) else ():
        if shapes[name] != (wanted := (rows, base.metadata.get(f"{ours}.embedding_length"))):
            raise MisfitError(
                f"With {adapter.location}, {name} has the shape {shapes[name]}, and the model needs "
                f"{wanted}. If tokens were added, train with both embed_tokens and lm_head in "
                f"modules_to_save. If not: {_SAME_BASE}"
            )
    for name, (a, b) in pairs(adapter).items():
        if name not in shapes:
            raise MisfitError(
                f"{adapter.location} changes {name}, which this model lacks. {_SAME_BASE}"
            )
        outer, inner = (a.shape, b.shape[::-1]) if name == EMBEDDINGS else (b.shape, a.shape)
        if (shape := outer[:-1] + inner[-1:]) != shapes[name] or outer[-1:] != inner[-2:-1]:
            raise MisfitError(
                f"{adapter.location} is for a {name} of shape {shape}, and this model's is "
                f"{shapes[name]}. {_SAME_BASE}"
            )


def pairs(adapter: GGUFFile) -> dict[str, tuple[Tensor, Tensor]]:
    """Its A and B, by the name of the matrix that they change."""
    tensors, found = adapter.tensors, {}
    for name in tensors:
        matrix, _, half = name.rpartition(".lora_")
        if half in ("a", "b") and all(f"{matrix}.lora_{each}" in tensors for each in "ab"):
            found[matrix] = tensors[f"{matrix}.lora_a"], tensors[f"{matrix}.lora_b"]
        elif not name.endswith("_norm.weight") and (
            adapter.parts or name not in (EMBEDDINGS, OUTPUT)
        ):
            raise FileError(f"{adapter.location} has {name}, which is not one of a LoRA's pairs.")
    return found


def read_loras(adapter: GGUFFile, base: GGUFFile) -> dict[str, LoRA]:
    """The adapter's weights, at a scale of 1, by the name of the matrix that each changes."""
    check_fit(adapter, base)
    alpha, loras = optional(adapter.metadata, "adapter.lora.alpha", 0.0), {}
    for name, pair in pairs(adapter).items():
        a, b = (_finite(tensor, adapter) for tensor in pair)
        a = a.T if name == EMBEDDINGS else a  # stored with a row for each token
        # Dividing by the rank lets one learning rate suit every rank.
        loras[name] = LoRA(a, b, alpha / a.shape[-2] if alpha else 1.0)
    return loras


def _finite(tensor: Tensor, adapter: GGUFFile) -> Floats:
    try:
        if np.isfinite(weights := np.array(tensor.dequantize())).all():
            return weights
    except LLMLabError as error:
        if "NaN" not in str(error):
            raise
    raise FileError(
        f"{tensor.name} in {adapter.location} holds NaN or infinity, so its training diverged. "
        "Use an earlier checkpoint."
    )


def adapted(decoder: Decoder, loras: Mapping[str, LoRA], scale: float) -> Decoder:
    """A copy of the network in which each matrix has its LoRA."""
    unused = set(loras)

    def with_lora(part: Any) -> Any:
        if not isinstance(part, Linear | Embedding):
            return part
        name = (
            EMBEDDINGS if isinstance(part, Embedding) else part.name.partition("[")[0] + ".weight"
        )
        name = OUTPUT if part is decoder.output else name  # even if it is tied to the embeddings
        unused.discard(name)
        if name not in loras or not scale:
            return part
        lora, place = loras[name], part.place if isinstance(part, Linear) else ()
        a = lora.a[place[0]] if lora.a.ndim == 3 else lora.a  # each expert has its own
        return replace(part, adapters=(*part.adapters, LoRA(a, lora.b[place], lora.scale * scale)))

    changed = with_each_part(decoder, with_lora)
    if unused:
        raise UnsupportedError(f"llmlab cannot apply a LoRA to {some_of(sorted(unused), 3)}.")
    return changed
