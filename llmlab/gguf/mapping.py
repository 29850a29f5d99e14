"""A file as memory. The system reads a page from disk only when it is touched."""

import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from llmlab.arrays import Bytes
from llmlab.errors import FileError


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._seen = os.fstat(self._descriptor)
        self.data = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def contents(self) -> Bytes:
        self.check_unchanged()
        return np.frombuffer(self.data, np.uint8)

    def check_unchanged(self) -> None:
        """A map follows its file. Written over, that gives other weights; cut short, a crash."""
        then, now = self._seen, os.fstat(self._descriptor)
        is_same = (then.st_size, then.st_mtime_ns) == (now.st_size, now.st_mtime_ns)
        # A copy can bring its own mtime, but nothing can set ctime back.
        if not is_same or (now.st_ctime_ns != then.st_ctime_ns and not self._is_relabelled(now)):
            raise FileError(f"{self.path} was changed on disk after it was loaded. Load it again.")
        self._seen = now

    def _is_relabelled(self, now: os.stat_result) -> bool:
        """A new name, link, owner or mode moves ctime too, and leaves the bytes alone."""
        labels = ("st_nlink", "st_mode", "st_uid", "st_gid")
        is_in_place = self.path.exists() and os.path.samestat(self.path.stat(), now)
        return not is_in_place or any(getattr(now, n) != getattr(self._seen, n) for n in labels)
