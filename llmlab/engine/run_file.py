"""A run as a JSON file."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llmlab.engine.documents import BadDocument, from_document, to_document
from llmlab.errors import FileError
from llmlab.files import first_bytes, read_json_object, replacing, reporting, starts_with
from llmlab.gguf.values import MAGIC

if TYPE_CHECKING:
    from llmlab.engine.run import Run

VERSION = 2
MAX_BYTES = 2**30


def is_run(path: Path) -> bool:
    return bool(re.match(rb'\s*{\s*"format"\s*:\s*"llmlab (remote )?run"', first_bytes(path, 200)))


def write_run(path: Path, run: "Run", overwrite: bool) -> None:
    data = json.dumps(to_document(run.FORMAT, VERSION, run), separators=(",", ":")).encode()
    _check_size(path, len(data))
    with replacing(path, overwrite, is_run, private=True) as file:
        file.write(data)


def read_run(path: Path, kinds: Sequence[type["Run"]]) -> "Run":
    if starts_with(path, MAGIC):
        raise FileError(f"{path} is a GGUF file, such as a model or a saved slot, and not a run.")
    with reporting("read", path):
        _check_size(path, path.stat().st_size)
    document = read_json_object(path)
    kind = next((kind for kind in kinds if document.get("format") == kind.FORMAT), kinds[0])
    try:
        return from_document(kind.FORMAT, VERSION, kind, document)
    except BadDocument as problem:
        raise FileError(f"{path} {problem}") from None


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise FileError(
            f"{path} comes to {size:,} bytes, and the limit for a run is {MAX_BYTES:,}."
        )
