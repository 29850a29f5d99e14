"""A slot as a file. It is GGUF: a tensor for each layer's keys and values, and the rest as metadata."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llmlab import gguf
from llmlab.arrays import Bytes
from llmlab.cache.kv import KVCache, split_type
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

SLOT, SLOT_VERSION = "llmlab slot", 2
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
    check_not_input(path, [*model.file.paths, *model.file.made_from])
    check_output(path, overwrite, is_slot)
    stored, contents = cache.stored(), json.dumps(to_document(SLOT, SLOT_VERSION, cached))
    keys = {
        "version": SLOT_VERSION,
        "model_name": model.name,
        "model_fingerprint": fingerprint(model.file),
        "rounded": setup.is_rounded,
        "cache_type": cache.type,
        "long_rope": setup.has_long_rope,
        "checksum": checksum(contents, stored),
        "contents": contents,
    }
    tensors = [
        gguf.Tensor(
            name, find_format(type).id, (len(data), width), data.size, partial(np.ravel, data)
        )
        for (name, type, width), data in zip(_layout(cache), stored, strict=True)
        if width
    ]
    metadata = {"general.type": SLOT} | {KEY + name: value for name, value in keys.items()}
    with replacing(path, overwrite, is_slot, private=True) as file:
        write_to(file, metadata, tensors)


def read_slot(
    path: Path, model: Header, cache: KVCache, setup: SlotSetup
) -> tuple[Cached, list[Bytes]]:
    """Read a saved slot's record and its KV rows, and check that they suit `cache`, which is not changed."""
    if starts_with(path, b"{"):
        raise FileError(f"{path} is JSON, and not a saved slot. A run opens with llmlab.Run.load.")
    file = gguf.read(path)
    keys = {name.removeprefix(KEY): value for name, value in file.metadata.items()}
    try:
        _check_suits(keys, model, cache, setup)
        contents, rows = keys.get("contents"), _rows(file, cache)
        if not isinstance(contents, str) or keys.get("checksum") != checksum(contents, rows):
            raise BadDocumentError("is damaged: it does not match its checksum. Save it again.")
        cached: Cached = from_document(SLOT, SLOT_VERSION, Cached, json.loads(contents))
        if cached.exact >= cache.limit:
            raise BadDocumentError(
                f"holds {cached.exact:,} tokens, and this context has {cache.limit:,}. Raise n_ctx."
            )
    except BadDocumentError as problem:
        raise FileError(f"{path} {problem}") from None
    return cached, [row if row.size else np.empty((cached.exact, 0), np.uint8) for row in rows]


def _check_suits(keys: dict[str, Any], model: Header, cache: KVCache, setup: SlotSetup) -> None:
    if keys.get("general.type") != SLOT:
        raise BadDocumentError("is not a saved slot. Those come from context.save_slot.")
    if keys.get("version") not in (1, SLOT_VERSION):
        raise BadDocumentError(
            f"has format version {keys.get('version')}, and this llmlab reads up to version {SLOT_VERSION}. "
            "Upgrade llmlab."
        )
    if keys.get("model_fingerprint") != fingerprint(model.file):
        raise BadDocumentError(
            f"was saved from another model: {keys.get('model_name')!r:.80}, whose weights or "
            "settings differ from this one's. Open that file, or evaluate the prompt again."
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


def _layout(cache: KVCache) -> Iterator[tuple[str, str, int]]:
    """The name, type and row width of each of `cache.stored()`."""
    key_type, value_type = split_type(cache.type)
    for layer, memory in enumerate(cache.memory):
        yield f"blk.{layer}.keys", key_type, memory.kv_heads * memory.key_dim
        yield f"blk.{layer}.values", value_type, memory.kv_heads * memory.value_dim


def _rows(file: gguf.GGUFFile, cache: KVCache) -> list[Bytes]:
    nothing = np.empty(0, np.uint8)  # latent attention stores no values
    return [file.tensors[n].blocks if n in file.tensors else nothing for n, *_ in _layout(cache)]


def is_slot(path: Path) -> bool:
    return starts_with(path, MAGIC) and read_part(path).header.stored.get("general.type") == SLOT
