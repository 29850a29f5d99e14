"""Opening a file: the header is parsed, and the weights stay where they are."""

import mmap
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from llmlab.arrays import Bytes
from llmlab.errors import FileError
from llmlab.files import PathLike, as_path, reporting
from llmlab.gguf.cursor import BadHeader
from llmlab.gguf.file import GGUFFile
from llmlab.gguf.header import Header, parse_header
from llmlab.gguf.tensor import Tensor


def read(path: PathLike) -> GGUFFile:
    """Open a GGUF file. Only the header is read, so this is quick whatever the file's size."""
    path = as_path(path)
    mapped = map_file(path)
    try:
        header = parse_header(mapped)
    except BadHeader as problem:
        raise FileError(f"{path} {problem}") from None
    tensors = place_tensors(header, str(path), len(mapped), lambda: np.frombuffer(mapped, np.uint8))
    return GGUFFile(path, header.stored, tensors, header.version)


def map_file(path: Path) -> mmap.mmap:
    """The file as memory. The system reads a page from disk only when it is touched."""
    with reporting("read", path):
        if path.stat().st_size == 0:
            raise FileError(f"{path} is empty. Download it again.")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def place_tensors(
    header: Header, name: str, file_size: int, whole_file: Callable[[], Bytes]
) -> dict[str, Tensor]:
    """Tie each of the header's entries to its bytes in the file."""
    starts = [header.data_start + entry.offset for entry in header.entries]
    ends = [
        # A tensor of unknown type reaches to the next one, so that it can still be copied.
        max(start, following) if entry.nbytes is None else start + entry.nbytes
        for entry, start, following in zip(
            header.entries, starts, [*starts[1:], file_size], strict=False
        )
    ]

    def cut(start: int, end: int) -> Bytes:
        if ends[-1] > file_size:
            raise FileError(
                f"{name} is incomplete: {ends[-1] - file_size:,} bytes of its weights are missing "
                f"(it has {file_size:,} of {ends[-1]:,}). Download it again."
            )
        return whole_file()[start:end]

    return {
        entry.name: Tensor(
            entry.name, entry.type_id, entry.shape, end - start, partial(cut, start, end), start
        )
        for entry, start, end in zip(header.entries, starts, ends, strict=True)
    }
