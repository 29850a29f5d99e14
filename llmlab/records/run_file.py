"""A run as a JSON file, and the fingerprints that tell which model a saved file was made with."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

from llmlab.arrays import Bytes
from llmlab.errors import FileError
from llmlab.files import first_bytes, read_json_object, replacing, reporting, starts_with
from llmlab.gguf import GGUFFile
from llmlab.gguf.values import MAGIC
from llmlab.records.documents import BadDocumentError, from_document, to_document

RUN, REMOTE_RUN, RUN_VERSION = "llmlab run", "llmlab remote run", 2
MAX_BYTES = 2**30
T = TypeVar("T")


def is_run(path: Path) -> bool:
    return bool(re.match(rb'\s*{\s*"format"\s*:\s*"llmlab (remote )?run"', first_bytes(path, 200)))


def write_run(path: Path, format: str, run: object, overwrite: bool) -> None:
    data = json.dumps(to_document(format, RUN_VERSION, run), separators=(",", ":")).encode()
    _check_size(path, len(data))
    with replacing(path, overwrite, is_run, private=True) as file:
        file.write(data)


def read_run(path: Path, kind: type[T]) -> T:
    if starts_with(path, MAGIC):
        raise FileError(f"{path} is a GGUF file, such as a model or a saved slot, and not a run.")
    with reporting("read", path):
        _check_size(path, path.stat().st_size)
    document = read_json_object(path)
    format = REMOTE_RUN if document.get("format") == REMOTE_RUN else RUN
    try:
        return from_document(format, RUN_VERSION, kind, document)
    except BadDocumentError as problem:
        raise FileError(f"{path} {problem}") from None


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise FileError(
            f"{path} comes to {size:,} bytes, and the limit for a run is {MAX_BYTES:,}."
        )


_fingerprints: WeakKeyDictionary[GGUFFile, str] = WeakKeyDictionary()
_run_fingerprints: WeakKeyDictionary[GGUFFile, str] = WeakKeyDictionary()


def fingerprint(file: GGUFFile) -> str:
    """A hash of all that the logits depend on: every weight, and the architecture's settings.

    A fine-tune has its base's name and shape, so nothing less would do. Saved files depend on this.
    """
    if file not in _fingerprints:
        architecture = file.metadata["general.architecture"]
        settings = {k: v for k, v in file.metadata.items() if k.startswith(f"{architecture}.")}
        tensors = [file.tensors[name] for name in sorted(file.tensors)]
        described = json.dumps([settings, [(t.name, t.type_id) for t in tensors]], sort_keys=True)
        _fingerprints[file] = checksum(described, (tensor.read() for tensor in tensors))
    return _fingerprints[file]


def run_fingerprint(file: GGUFFile) -> str:
    """A hash of all that a run depends on: the logits, the tokenizer, and the file's defaults."""
    if file not in _run_fingerprints:
        prefixes = ("tokenizer.", "general.sampling.")
        settings = {k: v for k, v in file.metadata.items() if k.startswith(prefixes)}
        described = json.dumps([fingerprint(file), settings], sort_keys=True)
        _run_fingerprints[file] = checksum(described, ())
    return _run_fingerprints[file]


def checksum(text: str, arrays: Iterable[Bytes]) -> str:
    digest = hashlib.sha256(text.encode(errors="surrogateescape"))
    for array in arrays:
        digest.update(array.ravel().data)
    return digest.hexdigest()
