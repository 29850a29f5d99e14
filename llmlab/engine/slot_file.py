"""A slot as a file. It is GGUF: a tensor for each layer's keys and values, and the rest as metadata."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from llmlab import gguf
from llmlab.arrays import Bytes
from llmlab.cache.kv import KVCache
from llmlab.cache.storage import split_type
from llmlab.engine.causes import Cached
from llmlab.engine.documents import BadDocument, from_document, to_document
from llmlab.engine.model import Model
from llmlab.engine.slot import Slot
from llmlab.errors import FileError, InputError
from llmlab.files import check_not_input, starts_with
from llmlab.gguf.reader import read_part
from llmlab.gguf.values import MAGIC
from llmlab.quant.table import find_format

FORMAT, VERSION = "llmlab slot", 1
KEY = "llmlab.slot."

_fingerprints: WeakKeyDictionary[gguf.GGUFFile, str] = WeakKeyDictionary()


def write_slot(path: Path, model: Model, slot: Slot) -> None:
    if not slot.ids:
        raise InputError(
            f"Slot {slot.number} holds nothing that could be reused, so it is not saved."
        )
    check_not_input(path, model.file.made_from)
    if starts_with(path, MAGIC) and read_part(path).header.stored.get("general.type") != FORMAT:
        raise FileError(f"{path} is a GGUF file, and not a saved slot. Choose another name.")
    stored, contents = slot.cache.stored(), json.dumps(to_document(FORMAT, VERSION, slot.cached))
    keys = {
        "version": VERSION,
        "model_name": model.name,
        "model_fingerprint": fingerprint(model.file),
        "cache_type": slot.cache.type,
        "long_rope": _has_long_rope(model, slot.cache),
        "checksum": _checksum(contents, stored),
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
    gguf.write(path, metadata, tensors)


def read_slot(path: Path, model: Model, cache: KVCache) -> tuple[Cached, list[Bytes]]:
    """What a saved slot holds, once it is sure to suit `cache`. Nothing is changed."""
    if starts_with(path, b"{"):
        raise FileError(f"{path} is JSON, and not a saved slot. A run opens with llmlab.Run.load.")
    file = gguf.read(path)
    keys = {name.removeprefix(KEY): value for name, value in file.metadata.items()}
    try:
        _check_suits(keys, model, cache)
        contents, rows = keys.get("contents"), _rows(file, cache)
        if not isinstance(contents, str) or keys.get("checksum") != _checksum(contents, rows):
            raise BadDocument("is damaged: it does not match its checksum. Save it again.")
        cached: Cached = from_document(FORMAT, VERSION, Cached, json.loads(contents))
        if cached.exact >= cache.limit:
            raise BadDocument(
                f"holds {cached.exact:,} tokens, and this context has {cache.limit:,}. Raise n_ctx."
            )
    except BadDocument as problem:
        raise FileError(f"{path} {problem}") from None
    return cached, [row if row.size else np.empty((cached.exact, 0), np.uint8) for row in rows]


def fingerprint(file: gguf.GGUFFile) -> str:
    """A hash of all that keys and values depend on: every weight, and the architecture's settings.

    A fine-tune has its base's name and shape, so nothing less would do. Saved files depend on this.
    """
    if file not in _fingerprints:
        architecture = file.metadata["general.architecture"]
        settings = {k: v for k, v in file.metadata.items() if k.startswith(f"{architecture}.")}
        tensors = [file.tensors[name] for name in sorted(file.tensors)]
        described = json.dumps([settings, [(t.name, t.type_id) for t in tensors]], sort_keys=True)
        _fingerprints[file] = _checksum(described, (tensor.read() for tensor in tensors))
    return _fingerprints[file]


def _check_suits(keys: dict[str, Any], model: Model, cache: KVCache) -> None:
    if keys.get("general.type") != FORMAT:
        raise BadDocument("is not a saved slot. Those come from context.save_slot.")
    if keys.get("version") != VERSION:
        raise BadDocument(
            f"has format version {keys.get('version')}, and this llmlab reads version {VERSION}. "
            "Upgrade llmlab."
        )
    if keys.get("model_fingerprint") != fingerprint(model.file):
        raise BadDocument(
            f"was saved from another model: {keys.get('model_name')!r:.80}, whose weights or "
            "settings differ from this one's. Open that file, or evaluate the prompt again."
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


def _checksum(text: str, arrays: Iterable[Bytes]) -> str:
    digest = hashlib.sha256(text.encode(errors="surrogateescape"))
    for array in arrays:
        digest.update(array.ravel().data)
    return digest.hexdigest()
