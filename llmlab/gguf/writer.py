"""Writing a file, one tensor at a time, so that memory never holds the whole model."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from llmlab.errors import InputError
from llmlab.files import PathLike, as_path, replacing
from llmlab.gguf.header import aligned, alignment_of, parse_header
from llmlab.gguf.tensor import Tensor
from llmlab.gguf.values import MAGIC, BadHeader, Stored, item_code, to_stored, type_code
from llmlab.progress import Progress

MAX_NAME_BYTES = 63  # llama.cpp refuses a longer tensor name


def write(
    path: PathLike,
    metadata: Mapping[str, Any],
    tensors: Iterable[Tensor] = (),
    *,
    overwrite: bool = False,
    progress: bool = False,
) -> None:
    """Write a GGUF file. It appears under `path` only once it is whole.

    A plain `int` is stored as uint32 and a `float` as float32. Pass numpy values for other types.
    Without `overwrite`, it replaces nothing.
    """
    with replacing(as_path(path), overwrite) as file:
        write_to(file, metadata, tensors, progress=progress)


def write_to(
    file: BinaryIO,
    metadata: Mapping[str, Any],
    tensors: Iterable[Tensor],
    version: int = 3,
    padded: bool = False,
    progress: bool = False,
) -> None:
    """Write a GGUF to an open file. `padded` pads the header even if no tensor follows it."""
    tensors = list(tensors)
    stored = {key: to_stored(key, value) for key, value in metadata.items()}
    try:
        alignment = alignment_of(stored)
        header = _header(version, stored, tensors, alignment)
        parse_header(header)  # never write what could not be read back
    except UnicodeEncodeError as error:
        raise InputError(f"Not written: {error.object[:80]!r} holds a lone surrogate.") from None
    except BadHeader as problem:
        raise InputError(f"Not written, because the result {problem}") from None

    total = sum(tensor.nbytes for tensor in tensors)
    with Progress("Writing GGUF", total, "B", progress) as bar:
        file.write(header + bytes(-len(header) % alignment if tensors or padded else 0))
        for tensor in tensors:
            file.write(tensor.read().data)
            file.write(bytes(-tensor.nbytes % alignment))
            bar.advance(tensor.nbytes)


def _header(
    version: int, stored: Mapping[str, Stored], tensors: Sequence[Tensor], alignment: int
) -> bytes:
    parts = [MAGIC, struct.pack("<IQQ", version, len(tensors), len(stored))]
    for key, value in stored.items():
        parts += [_value(key), struct.pack("<I", type_code(value)), _value(value)]
    offset = 0
    for tensor in tensors:
        parts.append(_description(tensor, offset))
        offset += aligned(tensor.nbytes, alignment)
    return b"".join(parts)


def _description(tensor: Tensor, offset: int) -> bytes:
    name, dimensions = _value(tensor.name), tensor.shape[::-1]  # innermost dimension first
    if len(name) - 8 > MAX_NAME_BYTES:
        raise InputError(f"The tensor name {tensor.name!r} is over {MAX_NAME_BYTES} bytes long.")
    count = len(dimensions)
    return name + struct.pack(f"<I{count}QIQ", count, *dimensions, tensor.type_id, offset)


def _value(value: Stored) -> bytes:
    if isinstance(value, str):
        data = value.encode("utf-8", "surrogateescape")
        return struct.pack("<Q", len(data)) + data
    if isinstance(value, np.generic):
        return value.tobytes()
    items = value.tobytes() if isinstance(value, np.ndarray) else b"".join(map(_value, value))
    return struct.pack("<IQ", item_code(value), len(value)) + items
