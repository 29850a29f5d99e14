"""A file as memory. The system reads a page from disk only when it is touched."""

import hashlib
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from llmlab.arrays import Bytes
from llmlab.errors import FileError

PIECE_BYTES, SPREAD_PIECES = 4096, 256


class MappedFile:
    """A digest of the whole file would take seconds, so it keeps digests of pieces all over it."""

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
        """Remember the piece at each offset, to compare with later."""
        inside = (offset for offset in offsets if offset < len(self.data))
        self._digests |= {offset: self._digest(offset) for offset in inside}

    def contents(self) -> Bytes:
        self.check_unchanged()
        return np.frombuffer(self.data, np.uint8)

    def check_unchanged(self) -> None:
        """A map follows its file. Written over, that gives other weights; cut short, a crash."""
        then, now = self._seen, os.fstat(self._descriptor)
        is_same = (then.st_size, then.st_mtime_ns) == (now.st_size, now.st_mtime_ns)
        # A copy can bring its own mtime, but it moves ctime. So does a new name, link or mode.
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
