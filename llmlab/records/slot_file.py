"""A slot as a file. It is GGUF: tensors for what each layer remembers, and the rest as metadata."""

import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llmlab import gguf
from llmlab.cache.kv import KVCache, Stored
from llmlab.errors import FileError
from llmlab.files import check_not_input, check_output, replacing, starts_with
from llmlab.gguf.reader import read_part
from llmlab.gguf.values import MAGIC
from llmlab.gguf.writer import write_to
from llmlab.prompts.cache_use import Cached
from llmlab.prompts.header import Header
from llmlab.quant.table import find_format
from llmlab.records.documents import (
    BadDocumentError,
    checksum,
    fingerprint,
    from_document,
    to_document,
)

SLOT, SLOT_VERSION = "llmlab slot", 4
KEY = "llmlab.slot."


@dataclass(frozen=True)
class SlotSetup:
    """What a cache's keys and values depend on, beside the model's file and the cache's type."""

    is_rounded: bool  # made with kernels="rounded"
    has_long_rope: bool  # Phi-3's RoPE changes when n_ctx is above `short_context`
    short_context: int


def write_slot(
    path: Path, model: Header, cache: KVCache, cached: Cached, setup: SlotSetup, overwrite: bool
) -> None:
    check_not_input(path, model.file.inputs)
    check_output(path, overwrite, is_slot)
    stored, contents = cache.stored(), json.dumps(to_document(SLOT, SLOT_VERSION, cached))
    layout = cache.layout(cached.checkpoints)
    keys = {
        "version": SLOT_VERSION,
        "model_name": model.name,
        "model_fingerprint": fingerprint(model.file),
        "rounded": setup.is_rounded,
        "cache_type": cache.type,
        "long_rope": setup.has_long_rope,
        "checksum": checksum(contents, (stored[name] for name in layout)),
        "contents": contents,
    }
    tensors = [
        gguf.Tensor(
            name,
            find_format(type).id,
            (*stored[name].shape[:-1], width),
            stored[name].size,
            partial(np.ravel, stored[name]),
        )
        for name, (type, width) in layout.items()
        if width
    ]
    metadata = {"general.type": SLOT} | {KEY + name: value for name, value in keys.items()}
    with replacing(path, overwrite, is_slot, private=True) as file:
        write_to(file, metadata, tensors)


def read_slot(path: Path, model: Header, cache: KVCache, setup: SlotSetup) -> tuple[Cached, Stored]:
    """Read a saved slot's record and its KV rows, and check that they suit `cache`, which is not changed."""
    if starts_with(path, b"{"):
        raise FileError(f"{path} is JSON, and not a saved slot. A run opens with llmlab.Run.load.")
    file = gguf.read(path)
    keys = {name.removeprefix(KEY): value for name, value in file.metadata.items()}
    try:
        _check_suits(keys, model, cache, setup)
        contents, rows = keys.get("contents"), {name: t.blocks for name, t in file.tensors.items()}
        if not isinstance(contents, str) or keys.get("checksum") != checksum(
            contents, rows.values()
        ):
            raise BadDocumentError("is damaged: it does not match its checksum. Save it again.")
        cached: Cached = from_document(SLOT, SLOT_VERSION, Cached, json.loads(contents))
        if cached.prompt.images:  # a bare id would not say which picture it stands for
            own = cached.prompt.ids[: len(cached.ids)]
            cached = replace(cached, ids=[*own, *cached.ids[len(own) :]])
        layout = cache.layout(cached.checkpoints)
        if list(rows) != [name for name, (_, width) in layout.items() if width]:
            raise BadDocumentError("is damaged: its tensors are not this model's. Save it again.")
        if cached.exact >= cache.limit:
            raise BadDocumentError(
                f"holds {cached.exact:,} tokens, and this context has {cache.limit:,}. Raise n_ctx."
            )
    except BadDocumentError as problem:
        raise FileError(f"{path} {problem}") from None
    # A part of no width is not written, such as the values of latent attention.
    return cached, {name: rows.get(name, np.empty((cached.exact, 0), np.uint8)) for name in layout}


def _check_suits(keys: dict[str, Any], model: Header, cache: KVCache, setup: SlotSetup) -> None:
    if keys.get("general.type") != SLOT:
        raise BadDocumentError("is not a saved slot. Those come from context.save_slot.")
    if keys.get("version") not in range(1, SLOT_VERSION + 1):
        raise BadDocumentError(
            f"has format version {keys.get('version')}, and this llmlab reads up to version {SLOT_VERSION}. "
            "Upgrade llmlab."
        )
    if keys.get("model_fingerprint") != fingerprint(model.file):
        raise BadDocumentError(
            f"was saved from another model: {keys.get('model_name')!r:.80}, whose weights, "
            "adapters or settings differ from this one's. Open that file, or evaluate the prompt again."
            + " The adapters' scales must be the same too: see with_lora_scales."
            * bool(model.adapters)
        )
    is_rounded = setup.is_rounded
    if keys.get("rounded", is_rounded) != is_rounded:  # version 1 does not say
        raise BadDocumentError(
            f"was saved {'without' if is_rounded else 'with'} kernels='rounded', which give other "
            "keys and values. Load the model in the same way, or evaluate the prompt again."
        )
    if keys.get("cache_type") != cache.type:
        raise BadDocumentError(
            f"needs a context with cache_type={keys.get('cache_type')!r:.40} (-ctk, -ctv), "
            f"not {cache.type!r}."
        )
    if keys.get("long_rope") != setup.has_long_rope:
        side = "above" if keys.get("long_rope") else "of at most"
        raise BadDocumentError(
            f"needs an n_ctx {side} {setup.short_context:,}, because this model's RoPE "
            "changes there."
        )


def is_slot(path: Path) -> bool:
    return starts_with(path, MAGIC) and read_part(path).header.stored.get("general.type") == SLOT
