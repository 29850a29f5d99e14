"""Tensors that are read on demand, and the memory-mapped file that holds their bytes."""

import hashlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import Bytes, Floats
from llmlab.errors import FileError, InputError, UnsupportedError
from llmlab.quant import dequantize, quantize
from llmlab.quant.format import Format
from llmlab.quant.table import FORMATS_BY_ID, find_format

PIECE_BYTES, SPREAD_PIECES = 4096, 256  # the size and number of the pieces that are hashed


@dataclass(frozen=True, eq=False)
class Tensor:
    """One named array of a model. `shape` is in numpy's order, the reverse of the file's."""

    name: str
    type_id: int
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Bytes] = field(repr=False)  # gives uint8 [nbytes]
    offset: int | None = None  # from the start of its file, if it is in one
    bits: float | None = None  # for each weight, if it stands for a format that GGUF does not have

    @classmethod
    def from_array(cls, name: str, array: ArrayLike, type: str = "F32") -> "Tensor":
        """A tensor to write, which stores `array` in the format named `type`."""
        return cls.deferred(name, np.shape(array), type, lambda: array)

    @classmethod
    def deferred(
        cls, name: str, shape: tuple[int, ...], type: str, make: Callable[[], ArrayLike]
    ) -> "Tensor":
        """Like `from_array`, but `make` is called when the bytes are wanted, and not before."""

        def read() -> Bytes:
            try:
                return quantize(make(), type).reshape(-1)
            except InputError as error:
                raise InputError(f"Tensor {name}: {error}") from None

        format = find_format(type)
        return cls(name, format.id, shape, format.row_bytes(math.prod(shape)), read)

    @property
    def format(self) -> Format | None:
        """Its storage format, or None if the file uses one that llmlab has never heard of."""
        return FORMATS_BY_ID.get(self.type_id)

    @property
    def type(self) -> str:
        """The name of its storage format, such as "Q4_0"."""
        return self.format.name if self.format else f"type {self.type_id}"

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def blocks(self) -> Bytes:
        """The stored bytes, as uint8 [..., bytes a row]."""
        if self.format is None:
            raise UnsupportedError(
                f"Tensor {self.name} is stored as {self.type}, which llmlab cannot decode. "
                "Use a file of the same model in another quantization."
            )
        columns = self.shape[-1] if self.shape else 1
        return self.read().reshape(*self.shape[:-1], self.format.row_bytes(columns))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.asarray(self.dequantize(), dtype)

    def dequantize(self) -> Floats:
        """The weights, as a new float32 array of `shape`."""
        return dequantize(self.blocks, self.type).reshape(self.shape)


class MappedFile:
    """A memory-mapped file: the system reads a page from disk only when it is touched.

    To notice changes, it hashes small pieces all over the file. Hashing it all would take seconds.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._seen = os.fstat(self._descriptor)
        self.data = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._digests: dict[int, bytes] = {}  # by where the piece starts
        size = len(self.data)
        step = max(PIECE_BYTES, size // SPREAD_PIECES)
        self.watch([*range(0, size, step), max(0, size - PIECE_BYTES)])

    def watch(self, offsets: Iterable[int]) -> None:
        """Hash the piece at each offset, for `check_unchanged` to compare with later."""
        inside = (offset for offset in offsets if offset < len(self.data))
        self._digests |= {offset: self._digest(offset) for offset in inside}

    def contents(self) -> Bytes:
        self.check_unchanged()
        return np.frombuffer(self.data, np.uint8)

    def check_unchanged(self) -> None:
        """Raise if the file has changed. The map would give other weights, or crash if truncated."""
        then, now = self._seen, os.fstat(self._descriptor)
        is_same = (then.st_size, then.st_mtime_ns) == (now.st_size, now.st_mtime_ns)
        # Copying over a file can keep mtime, but changes ctime. So does a rename, link or chmod.
        if is_same and now.st_ctime_ns != then.st_ctime_ns:
            is_same = all(self._digest(at) == digest for at, digest in self._digests.items())
        if not is_same:
            raise FileError(f"{self.path} was changed on disk after it was loaded. Load it again.")
        self._seen = now

    def _digest(self, offset: int) -> bytes:
        if sys.platform == "win32":  # which has no pread
            piece = self.data[offset : offset + PIECE_BYTES]
        else:  # through the map, the system would also read far ahead
            piece = os.pread(self._descriptor, PIECE_BYTES, offset)
        return hashlib.sha256(piece).digest()
