"""Metadata values: their types in a file, and a cursor that reads them within limits.

A *stored* value carries its GGUF type: it is a numpy scalar, a numpy array, a `str`, or a list of
strings or of arrays. A *plain* value is the same in ordinary Python.
"""

import mmap
import re
import reprlib
import struct
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from llmlab.errors import InputError

Stored: TypeAlias = np.generic | np.ndarray | str | list[Any]

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 128 * 2**20
MAX_ARRAY_ITEMS = 4_194_304
MAX_NESTING = 4
STRING, ARRAY = 8, 9
NUMBERS: dict[int, np.dtype[Any]] = {
    code: np.dtype(name)
    for code, name in {
        0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?",
        10: "<u8", 11: "<i8", 12: "<f8",
    }.items()
}  # fmt: skip
_CODES = {dtype: code for code, dtype in NUMBERS.items()}
# A value of the type that llama.cpp wants, for keys that are often added by hand.
_USUAL: dict[str, Stored] = {
    r"\.ggml\.add_\w+$": np.bool_(),
    r"\.(\w+_token_id|context_length|sliding_window)$": np.uint32(),
    r"(freq_base(_swa)?|epsilon|scaling\.(attn_)?factor|softcapping)$": np.float32(),
    r"^general\.name$|\.ggml\.pre$|\.chat_template$|scaling\.type$": "",
}


def type_code(value: Stored) -> int:
    """GGUF's code for this value's type."""
    if isinstance(value, str):
        return STRING
    return _CODES[value.dtype] if isinstance(value, np.generic) else ARRAY


def item_code(array: np.ndarray | list[Any]) -> int:
    """GGUF's code for the type of an array's items."""
    if isinstance(array, np.ndarray):
        return _CODES[array.dtype]
    return type_code(array[0]) if array else STRING


def to_plain(value: Stored) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, list) and item_code(value) == ARRAY:
        return [to_plain(item) for item in value]
    return value


def to_stored(key: str, value: Any) -> Stored:
    """Give a plain value the type that llama.cpp expects of such a value. A stored one is kept."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype in _CODES and value.ndim <= 1:
        return np.asarray(value)[()]  # an array of no dimensions becomes a scalar
    if isinstance(value, list | tuple):
        if all(isinstance(item, str) for item in value):
            return list(value)
        if all(isinstance(item, list | tuple | np.ndarray) for item in value):
            return [to_stored(key, item) for item in value]
        return _numbers(key, value, whole_types=("<i4", "<i8", "<u8"))
    return _numbers(key, [value], whole_types=("<u4", "<i4", "<u8", "<i8"))[0]


def _numbers(key: str, values: Any, whole_types: tuple[str, ...]) -> np.ndarray:
    if all(isinstance(value, bool | np.bool_) for value in values):
        return np.array(values, bool)
    if all(isinstance(value, int | np.integer) for value in values):
        for name in whole_types:
            if np.iinfo(name).min <= min(values) and max(values) <= np.iinfo(name).max:
                return np.array(values, name)
    elif all(isinstance(value, int | float | np.integer | np.floating) for value in values):
        with suppress(FloatingPointError, OverflowError), np.errstate(over="raise"):
            return np.array(values, "<f4")
    raise InputError(
        f"GGUF cannot store {reprlib.repr(values)} under {key}. It holds text, true or false, "
        "whole numbers of up to 64 bits, float32 numbers, and lists of one of those."
    )


def replacement(key: str, old: Stored | None, value: Any) -> Stored:
    """Convert `value` to the type that the key has or usually has. llama.cpp refuses any other.

    A numpy value keeps its own type.
    """
    new = to_stored(key, value)
    if old is None and not isinstance(value, list | tuple):
        old = next((usual for ending, usual in _USUAL.items() if re.search(ending, key)), None)
    if old is None or isinstance(value, np.generic | np.ndarray):
        return new
    if isinstance(old, np.generic | np.ndarray) and isinstance(new, np.generic | np.ndarray):
        with np.errstate(all="ignore"):
            same_type = new.astype(old.dtype)
        kinds = old.dtype.kind + new.dtype.kind
        exact = np.array_equal(same_type, new) and kinds.count("b") != 1
        if old.ndim == new.ndim and (exact or kinds in ("ff", "fu", "fi")):
            return np.asarray(value, old.dtype)[()]
    elif isinstance(old, str) == isinstance(new, str) and not isinstance(old, np.generic):
        return new
    raise InputError(f"{key} holds {type_name(old)}, so it cannot be {reprlib.repr(value)}.")


def type_name(value: Stored) -> str:
    """The value's type for display, such as "uint32" or "string[49152]"."""
    if isinstance(value, str):
        return "string"
    if isinstance(value, np.generic):
        return value.dtype.name
    code = item_code(value)
    item = NUMBERS[code].name if code in NUMBERS else "string" if code == STRING else "array"
    return f"{item}[{len(value)}]"


class BadHeader(Exception):
    """A header cannot be parsed. The message ends a sentence that begins with the file's name."""


class CutHeader(BadHeader):
    """The data ends before the header does."""


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise BadHeader(
            f"declares {found:,} {what}, and the limit is {limit:,}. "
            "It is probably damaged: download it again."
        )


class Cursor:
    """Reads a header's values in order, never past the end of the data or the limits above."""

    def __init__(self, data: bytes | mmap.mmap) -> None:
        self.data = data
        self.at = 0
        self._end = min(len(data), MAX_HEADER_BYTES)

    def take(self, size: int) -> bytes:
        self._check_reach(self.at + size)
        self.at += size
        return self.data[self.at - size : self.at]

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self, code: int) -> Stored:
        """Read one value of the type `code`."""
        return self._items(code, count=1, depth=0)[0]

    def _items(self, code: int, count: int, depth: int) -> np.ndarray | list[Stored] | list[str]:
        if code == STRING:
            return self._strings(count)
        if code == ARRAY:
            return [self._array(depth + 1) for _ in range(count)]
        if code not in NUMBERS:
            raise BadHeader(f"is damaged: no value has type {code}, near byte {self.at:,}.")
        data = self.take(count * NUMBERS[code].itemsize)
        if NUMBERS[code].kind == "b":  # any byte but 0 is true
            return np.frombuffer(data, np.uint8).astype(bool)
        return np.frombuffer(data, NUMBERS[code])

    def _array(self, depth: int) -> Stored:
        check_limit("levels of arrays within arrays", depth, MAX_NESTING)
        code, count = self.unsigned(4), self.unsigned(8)
        check_limit("items in one array", count, MAX_ARRAY_ITEMS)
        return self._items(code, count, depth)

    def _strings(self, count: int) -> list[str]:
        """Read `count` strings. Most of a header is its vocabulary, so this is the hot loop."""
        data, at, end, length_at = self.data, self.at, self._end, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = at + 8
            at = start + length_at(data, at)[0] if start <= end else start
            if at > end:
                self._check_reach(at)
            # llama.cpp does not ask for valid UTF-8. Stray bytes are kept, to be written back.
            strings.append(data[start:at].decode("utf-8", "surrogateescape"))
        self.at = at
        return strings

    def _check_reach(self, position: int) -> None:
        check_limit("bytes of header", position, MAX_HEADER_BYTES)
        if position > len(self.data):
            raise CutHeader(
                f"is incomplete: it ends after {len(self.data):,} bytes, inside its header. "
                "Download it again."
            )
