"""Parsing a header: magic, version, two counts, metadata, tensor descriptions, padding."""

import math
import mmap
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from llmlab.gguf.values import MAGIC, BadHeader, Cursor, Stored, check_limit
from llmlab.quant.table import FORMATS_BY_ID

MAX_TENSORS = 65_536
MAX_KEYS = 16_384
MAX_DIMENSIONS = 4
DEFAULT_ALIGNMENT = 32

_AGAIN = "Download it again from the direct link: on Hugging Face, one with /resolve/, not /blob/."
_CONVERT = (
    "Give the folder that holds config.json (for an adapter, adapter_config.json) and the "
    "safetensors weights."
)
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
# Files that are often mistaken for a GGUF, by their first bytes.
_OTHER_FILES = {
    rb"version https://git-lfs": "is a git-lfs pointer, not the model. Run `git lfs pull` in its folder.",
    rb"lmgg|fmgg|tjgg|algg": "is in the old GGML/GGJT format, which GGUF replaced. Get a GGUF of the model.",
    rb"PK\x03\x04|\x80[\x02-\x05]": "is a PyTorch pickle or a zip archive. A pickle can run code, so "
    f"llmlab never opens one. {_CONVERT}",
    rb'.{4}\0{4}\{\s*"': f"is a safetensors file, which holds weights alone. {_CONVERT}",
    _TEXT + rb"<": f"is an HTML or XML page, not a model. {_AGAIN}",
    _TEXT + rb"[{\[]": "is JSON, not a model. If it is a config.json, give its folder. If it is "
    "a server's error reply, download the model again.",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd": "is a compressed archive. Unpack it first.",
    rb"\0{16}": "begins with zeros, as a download does before its data arrives. Let it finish.",
    rb"[ -~\s]{8,}\Z": f"is text, such as a server's error reply, and not a model. {_AGAIN}",
}  # fmt: skip


@dataclass(frozen=True)
class Entry:
    """What the header says of one tensor."""

    name: str
    shape: tuple[int, ...]  # numpy's order
    type_id: int
    offset: int  # from the start of the data
    nbytes: int | None  # None for a type that we do not know


@dataclass(frozen=True)
class ParsedHeader:
    version: int
    stored: dict[str, Stored]
    entries: list[Entry]
    key_ends: list[int]  # where each key's value ends
    end: int
    data_start: int  # the end, rounded up to the alignment


def parse_header(data: bytes | mmap.mmap) -> ParsedHeader:
    cursor = Cursor(data)
    if not MAGIC.startswith(data[:4]):
        raise BadHeader(identify(data[:256]))
    cursor.take(4)
    version = _version(cursor.take(4))
    tensor_count, key_count = cursor.unsigned(8), cursor.unsigned(8)
    check_limit("tensors", tensor_count, MAX_TENSORS)
    check_limit("metadata keys", key_count, MAX_KEYS)
    stored, key_ends = _metadata(cursor, key_count)
    entries = [_entry(cursor) for _ in range(tensor_count)]
    alignment = alignment_of(stored)
    _check_entries(entries, alignment)
    return ParsedHeader(
        version, stored, entries, key_ends, cursor.at, aligned(cursor.at, alignment)
    )


def alignment_of(stored: Mapping[str, Stored]) -> int:
    alignment = stored.get("general.alignment", np.uint32(DEFAULT_ALIGNMENT))
    if not isinstance(alignment, np.uint32) or int(alignment).bit_count() != 1:
        raise BadHeader("has a general.alignment that is not a power of two, stored as uint32.")
    return int(alignment)


def aligned(size: int, alignment: int) -> int:
    return size + -size % alignment


def _version(data: bytes) -> int:
    version = int.from_bytes(data, "little")
    if version in (2, 3):
        return version
    if int.from_bytes(data, "big") in (1, 2, 3):  # nothing else gives the byte order away
        raise BadHeader("is a big-endian GGUF, made for IBM Z. Get the usual little-endian file.")
    if version == 1:
        raise BadHeader("is GGUF version 1, which llama.cpp dropped in 2023. Get a newer file.")
    raise BadHeader(
        f"is GGUF version {version}, and llmlab reads versions 2 and 3. "
        "Update llmlab, or download the file again."
    )


def _metadata(cursor: Cursor, count: int) -> tuple[dict[str, Stored], list[int]]:
    stored: dict[str, Stored] = {}
    ends = []
    for _ in range(count):
        key = cursor.string()
        if not key or key in stored:
            raise BadHeader(f"is damaged: the metadata key {key[:80]!r} is empty or comes twice.")
        stored[key] = cursor.value(cursor.unsigned(4))
        ends.append(cursor.at)
    return stored, ends


def _entry(cursor: Cursor) -> Entry:
    name, dimensions = cursor.string(), cursor.unsigned(4)
    check_limit("dimensions for one tensor", dimensions, MAX_DIMENSIONS)
    shape = tuple(reversed([cursor.unsigned(8) for _ in range(dimensions)]))
    check_limit("weights in one tensor", math.prod(max(size, 1) for size in shape), 2**60)
    type_id, offset = cursor.unsigned(4), cursor.unsigned(8)
    format = FORMATS_BY_ID.get(type_id)
    if format and (shape[-1] if shape else 1) % format.block_size:
        raise BadHeader(f"is damaged: the rows of {name[:80]!r} do not fit {format.name} blocks.")
    nbytes = format.row_bytes(math.prod(shape)) if format else None
    return Entry(name, shape, type_id, offset, nbytes)


def _check_entries(entries: list[Entry], alignment: int) -> None:
    """Check that names are unique and that the tensors lie end to end, so that none overlaps another."""
    names: set[str] = set()
    expected, exact = 0, True
    for entry in entries:
        if entry.name in names:
            raise BadHeader(f"is damaged: it has two tensors named {entry.name[:80]!r}.")
        if entry.offset < expected or (exact and entry.offset > expected):
            raise BadHeader(
                f"is damaged: tensor {entry.name[:80]!r} is at offset {entry.offset:,}, "
                f"where {expected:,} was due. Download or convert it again."
            )
        names.add(entry.name)
        expected = aligned(entry.offset + (entry.nbytes or 0), alignment)
        exact = entry.nbytes is not None


def identify(start: bytes) -> str:
    """Say what a file that is not a GGUF is, from its first bytes, as the end of a sentence."""
    for sign, verdict in _OTHER_FILES.items():
        if re.match(sign, start, re.DOTALL):
            return verdict
    return "is not a GGUF file: it does not begin with the letters GGUF. Check the name."
