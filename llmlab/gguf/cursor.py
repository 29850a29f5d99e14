"""Reading a header's values one after another, never past the file's end or our limits."""

import mmap
import struct

import numpy as np

from llmlab.gguf.values import ARRAY, NUMBERS, STRING, Stored

MAX_HEADER_BYTES = 128 * 2**20
MAX_ARRAY_ITEMS = 4_194_304
MAX_NESTING = 4


class BadHeader(Exception):
    """The message says what is wrong, as the end of a sentence that begins with the file's name."""


class CutHeader(BadHeader):
    """The header goes on past the bytes at hand."""


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise BadHeader(
            f"declares {found:,} {what}, and the limit is {limit:,}. "
            "It is probably damaged: download it again."
        )


class Cursor:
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
        """One value of the type that `code` announces."""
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
        """Nearly all of a header is its vocabulary, so this loop sets the time to open a file."""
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
