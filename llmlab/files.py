"""Reading and writing the user's files without ever harming one."""

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from llmlab.checks import check_type
from llmlab.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """The path with `~` expanded, since a notebook has no shell to do that."""
    check_type("A file's name", path, str | os.PathLike, "text or a Path")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's version raises on "~name")


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Turn the system's refusal into an error of ours that says what was being done."""
    try:
        yield
    except OSError as error:
        raise FileError(f"Cannot {action} {path}: {error.strerror or error}.") from error


def read_text(path: Path, lines: int | None = None) -> str:
    """A UTF-8 file's text, or its first `lines`, without a byte-order mark and with plain newlines."""
    try:
        with reporting("read", path), path.open(encoding="utf-8-sig") as file:
            return "".join(islice(file, lines))
    except UnicodeDecodeError as error:
        raise FileError(
            f"{path} is not UTF-8 (see byte {error.start}). Save it as UTF-8."
        ) from None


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


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path` and rename at the end, so that a failure leaves it as it was."""
    with reporting("write", path):
        if path.exists() and not path.is_file():
            raise FileError(f"Cannot write {path}: it is not a plain file. Name a file to create.")
        partial = path.with_name(f".llmlab-{secrets.token_hex(6)}.partial")
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def without_secrets(source: str) -> str:
    """A URL without its password or signed query, fit for a message. Anything else is unchanged."""
    return (
        re.sub(r"(?<=://)[^/?]*:(?!\d+(/|$)).*@|(?<=://)[^/]*@|[?#].*", "", source)
        if "://" in source
        else source
    )


def starts_with(path: Path, magic: bytes) -> bool:
    """False if there is no such file."""
    with reporting("read", path):
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(magic)) == magic
