"""A slot as a file. It is GGUF: a tensor for each layer's keys and values, and the rest as metadata."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llmlab import gguf
from llmlab.arrays import Bytes
from llmlab.cache.kv import KVCache
from llmlab.cache.storage import split_type
from llmlab.engine.causes import Cached
from llmlab.engine.documents import BadDocument, from_document, to_document
from llmlab.engine.identity import checksum, fingerprint
from llmlab.engine.model import Model
from llmlab.engine.slot import Slot
from llmlab.errors import FileError, InputError
from llmlab.files import check_not_input, check_output, replacing, starts_with
from llmlab.gguf.reader import read_part
from llmlab.gguf.values import MAGIC
from llmlab.gguf.writer import write_to
from llmlab.quant.table import find_format

FORMAT, VERSION = "llmlab slot", 2
KEY = "llmlab.slot."


def write_slot(path: Path, model: Model, slot: Slot, overwrite: bool) -> None:
    if not slot.ids:
        raise InputError(
            f"Slot {slot.number} holds nothing that could be reused, so it is not saved."
        )
    check_not_input(path, [*model.file.paths, *model.file.made_from])
    check_output(path, overwrite, is_slot)
    stored, contents = slot.cache.stored(), json.dumps(to_document(FORMAT, VERSION, slot.cached))
    keys = {
        "version": VERSION,
        "model_name": model.name,
        "model_fingerprint": fingerprint(model.file),
        "rounded": model.kernels_name == "rounded",
        "cache_type": slot.cache.type,
        "long_rope": _has_long_rope(model, slot.cache),
        "checksum": checksum(contents, stored),
        "contents": contents,
    }
    tensors = [
        gguf.Tensor(
            name, find_format(type).id, (len(data), width), data.size, partial(np.ravel, data)
        )
        for (name, type, width), data in zip(_layout(slot.cache), stored, strict=True)
        if width
    ]
    metadata = {"general.type": FORMAT} | {KEY + name: value for name, value in keys.items()}
    with replacing(path, overwrite, is_slot, private=True) as file:
        write_to(file, metadata, tensors)


def read_slot(path: Path, model: Model, cache: KVCache) -> tuple[Cached, list[Bytes]]:
    """What a saved slot holds, once it is sure to suit `cache`. Nothing is changed."""
    if starts_with(path, b"{"):
        raise FileError(f"{path} is JSON, and not a saved slot. A run opens with llmlab.Run.load.")
    file = gguf.read(path)
    keys = {name.removeprefix(KEY): value for name, value in file.metadata.items()}
    try:
        _check_suits(keys, model, cache)
        contents, rows = keys.get("contents"), _rows(file, cache)
        if not isinstance(contents, str) or keys.get("checksum") != checksum(contents, rows):
            raise BadDocument("is damaged: it does not match its checksum. Save it again.")
        cached: Cached = from_document(FORMAT, VERSION, Cached, json.loads(contents))
        if cached.exact >= cache.limit:
            raise BadDocument(
                f"holds {cached.exact:,} tokens, and this context has {cache.limit:,}. Raise n_ctx."
            )
    except BadDocument as problem:
        raise FileError(f"{path} {problem}") from None
    return cached, [row if row.size else np.empty((cached.exact, 0), np.uint8) for row in rows]


def _check_suits(keys: dict[str, Any], model: Model, cache: KVCache) -> None:
    if keys.get("general.type") != FORMAT:
        raise BadDocument("is not a saved slot. Those come from context.save_slot.")
    if keys.get("version") not in (1, VERSION):
        raise BadDocument(
            f"has format version {keys.get('version')}, and this llmlab reads up to version {VERSION}. "
            "Upgrade llmlab."
        )
    if keys.get("model_fingerprint") != fingerprint(model.file):
        raise BadDocument(
            f"was saved from another model: {keys.get('model_name')!r:.80}, whose weights or "
            "settings differ from this one's. Open that file, or evaluate the prompt again."
        )
    is_rounded = model.kernels_name == "rounded"
    if keys.get("rounded", is_rounded) != is_rounded:  # version 1 does not say
        raise BadDocument(
            f"was saved {'without' if is_rounded else 'with'} kernels='rounded', which give other "
            "keys and values. Load the model in the same way, or evaluate the prompt again."
        )
    if keys.get("cache_type") != cache.type:
        raise BadDocument(
            f"needs a context with cache_type={keys.get('cache_type')!r:.40} (-ctk, -ctv), "
            f"not {cache.type!r}."
        )
    if keys.get("long_rope") != _has_long_rope(model, cache):
        side = "above" if keys.get("long_rope") else "of at most"
        raise BadDocument(
            f"needs an n_ctx {side} {model.decoder.config.rope.short:,}, because this model's RoPE "
            "changes there."
        )


def _has_long_rope(model: Model, cache: KVCache) -> bool:
    rope = model.decoder.config.rope
    return rope.long_frequencies is not None and cache.limit > rope.short


def _layout(cache: KVCache) -> Iterator[tuple[str, str, int]]:
    """The name, type and row width of each of `cache.stored()`."""
    shape, (key_type, value_type) = cache.shape, split_type(cache.type)
    for layer in range(shape.layers):
        yield f"blk.{layer}.keys", key_type, shape.kv_heads * shape.key_width
        yield f"blk.{layer}.values", value_type, shape.kv_heads * shape.value_width


def _rows(file: gguf.GGUFFile, cache: KVCache) -> list[Bytes]:
    nothing = np.empty(0, np.uint8)  # latent attention stores no values
    return [file.tensors[n].blocks if n in file.tensors else nothing for n, *_ in _layout(cache)]


def is_slot(path: Path) -> bool:
    return starts_with(path, MAGIC) and read_part(path).header.stored.get("general.type") == FORMAT
