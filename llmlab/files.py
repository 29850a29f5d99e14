"""Reading and writing the user's files, with atomic writes and no accidental overwriting."""

import codecs
import json
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from llmlab.checks import check_type
from llmlab.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]
PARTIAL = ".llmlab-*.partial"


def as_path(path: PathLike) -> Path:
    """The path with `~` expanded, since a notebook has no shell to do that."""
    check_type("A file's name", path, str | os.PathLike, "text or a Path")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's version raises on "~name")


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `FileError` that names the action and the path."""
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot {action} {path}: {error.strerror or error}.") from error


def read_text(path: Path, lines: int | None = None, newline: str | None = "\n") -> str:
    """A UTF-8 file's text, without a byte-order mark and with plain newlines.

    With `newline=None`, those stay as they are. With `lines`, it ends after that many lines that are
    not blank, and the rest is never read.
    """
    data, filled = bytearray(), 0
    with reporting("read", path), path.open("rb") as file:
        for line in file:
            data += line
            filled += bool(line.replace(codecs.BOM_UTF8, b"").strip())
            if filled == lines:
                break
    try:
        text = data.decode()  # in one piece, so that an error's offset counts from the file's start
    except UnicodeDecodeError as error:
        raise FileError(
            f"{path} is not UTF-8 (see byte {error.start}). Save it as UTF-8."
        ) from None
    text = text.removeprefix("\ufeff")
    return re.sub(r"\r\n?", newline, text) if newline else text


def read_json_object(path: Path) -> dict[str, Any]:
    """A JSON file that holds one object."""
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise FileError(f"{path} should hold a JSON object, between braces.")
    return value


def check_not_input(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output path that is one of the inputs under any name."""
    with reporting("write", output):
        if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
            raise FileError(f"{output} is also the input. Choose another name for the output.")


def check_output(
    path: Path, overwrite: bool, is_own_kind: Callable[[Path], bool] | None = None
) -> None:
    """Check that `path` can be written. Replacing a file needs `overwrite`, or `is_own_kind` to agree."""
    check_type("overwrite", overwrite, bool, "True or False")
    with reporting("write", path):
        if path.exists() and not path.is_file():
            raise FileError(f"Cannot write {path}: it is not a plain file. Name a file to create.")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK | os.X_OK):
            raise FileError(
                f"Cannot write {path}: {path.parent} is not a folder that can be written."
            )
        if overwrite or not os.path.lexists(path):
            return
        if is_own_kind and path.is_file() and (not path.stat().st_size or is_own_kind(path)):
            return
    kind = ", and is another kind of file" if is_own_kind else ""
    raise FileError(
        f"{path} is there already{kind}. Choose another name, or allow it to be replaced: "
        "overwrite=True, or --force."
    )


@contextmanager
def replacing(
    path: Path,
    overwrite: bool = True,
    is_own_kind: Callable[[Path], bool] | None = None,
    *,
    private: bool = False,
) -> Iterator[BinaryIO]:
    """Write `path` atomically: into a temporary file beside it, which is renamed at the end.

    A file that is replaced keeps its mode. A new one that is `private` is for its owner alone.
    """
    check_output(path, overwrite, is_own_kind)
    partial = path.with_name(PARTIAL.replace("*", secrets.token_hex(6)))
    with reporting("write", path):
        kept = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
        mode = 0o600 if private or kept is not None else 0o666
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                _lock(file)
                yield file
                file.flush()
                os.fsync(file.fileno())
            check_output(path, overwrite, is_own_kind)  # a file may have come in the meantime
            if kept is not None:
                partial.chmod(kept)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def sweep_partial_files(folder: Path) -> None:
    """Remove the temporary files of `replacing` that killed processes left. One in use is locked."""
    for path in folder.glob(PARTIAL):
        with suppress(OSError):
            with path.open("rb") as file:
                _lock(file)
            path.unlink()


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":  # where an open file cannot be removed anyway
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have no locks
            if isinstance(error, BlockingIOError):
                raise


def without_secrets(source: str) -> str:
    """A URL without its password or signed query, fit for a message. Anything else is unchanged."""
    return (
        re.sub(r"(?<=://)[^/?]*:(?!\d+(/|$)).*@|(?<=://)[^/]*@|[?#].*", "", source)
        if "://" in source
        else source
    )


def first_bytes(path: Path, count: int) -> bytes:
    """The first `count` bytes of a file, or none if there is no such file."""
    with reporting("read", path):
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(count)


def starts_with(path: Path, magic: bytes) -> bool:
    return first_bytes(path, len(magic)) == magic
