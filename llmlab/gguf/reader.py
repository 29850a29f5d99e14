"""Opening a file on disk: the header is parsed, and the weights stay where they are."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from llmlab.arrays import Bytes
from llmlab.checks import some_of
from llmlab.errors import DamagedFileError, FileError, MissingFileError
from llmlab.files import PathLike, as_path, reporting
from llmlab.gguf.cursor import BadHeader, CutHeader
from llmlab.gguf.file import GGUFFile, Part
from llmlab.gguf.header import ParsedHeader, parse_header
from llmlab.gguf.kinds import may_be_model_by_name, what_else
from llmlab.gguf.mapping import MappedFile
from llmlab.gguf.shards import first_shards, whole_model
from llmlab.gguf.tensor import Tensor


def read(path: PathLike) -> GGUFFile:
    """Open a GGUF file. Only the header is read, so this is quick whatever the file's size.

    Any shard of a split model opens the whole model, and so does a folder that holds just one.
    """
    path = as_path(path)
    with reporting("read", path):
        path = _only_model(path) if path.is_dir() else path
    return whole_model(path.name, lambda name: read_part(path.parent / name))


def read_part(path: Path) -> Part:
    mapped = map_file(path)
    try:
        header = parse_header(mapped.data)
    except BadHeader as problem:
        kind = DamagedFileError if isinstance(problem, CutHeader) else FileError
        raise kind(f"{path} {problem}") from None
    mapped.watch(header.data_start + entry.offset for entry in header.entries)
    return replace(make_part(path, len(mapped.data), header, mapped.contents), mapped=mapped)


def map_file(path: Path) -> MappedFile:
    with reporting("read", path):
        if path.is_symlink() and not path.exists():
            raise MissingFileError(f"{path} is a broken link, to {path.readlink()}.{_nearby(path)}")
        if not path.exists():
            raise MissingFileError(f"There is no file {path}.{_nearby(path)}")
        if not path.is_file():
            raise FileError(f"{path} is not a plain file. Save the model to disk, and open that.")
        if path.stat().st_size == 0:
            raise FileError(f"{path} is empty. Download it again.{_nearby(path)}")
        return MappedFile(path)


def make_part(
    location: Path | str, size: int, header: ParsedHeader, contents: Callable[[], Bytes]
) -> Part:
    """Tie each of the header's entries to its bytes. `contents` gives the whole file."""
    starts = [header.data_start + entry.offset for entry in header.entries]
    ends = [
        # A tensor of unknown type reaches to the next one, so that it can still be copied.
        max(start, following) if entry.nbytes is None else start + entry.nbytes
        for entry, start, following in zip(
            header.entries, starts, [*starts[1:], size], strict=False
        )
    ]

    def cut(start: int, end: int) -> Bytes:
        if ends[-1] > size:
            raise FileError(
                f"{location} is incomplete: {ends[-1] - size:,} bytes of its weights are missing "
                f"(it has {size:,} of {ends[-1]:,}). Download it again."
            )
        return contents()[start:end]

    tensors = [
        Tensor(entry.name, entry.type_id, entry.shape, end - start, partial(cut, start, end), start)
        for entry, start, end in zip(header.entries, starts, ends, strict=True)
    ]
    return Part(location, size, header, {tensor.name: tensor for tensor in tensors})


def _only_model(folder: Path) -> Path:
    names = first_shards(path.name for path in folder.iterdir())
    names = [name for name in names if _may_be_model(folder / name)] or names
    if len(names) > 1:
        raise FileError(f"The folder {folder} holds several models: {some_of(names)}. Name one.")
    if not names:
        below = [str(path.relative_to(folder)) for path in sorted(folder.glob("*/*.gguf"))]
        found = f" Further down are: {some_of(below)}." if below else ""
        raise FileError(f"The folder {folder} holds no .gguf file and no config.json.{found}")
    return folder / names[0]


def _may_be_model(path: Path) -> bool:
    try:
        return path.is_file() and not what_else(read(path))
    except FileError:
        return may_be_model_by_name(path.name)


def _nearby(path: Path) -> str:
    folder = next((parent for parent in path.parents if os.access(parent, os.R_OK)), path.parent)
    names = sorted(other.name for other in folder.glob("*.gguf") if other != path)
    return f" The .gguf files in {folder.absolute()} are: {some_of(names)}." if names else ""
