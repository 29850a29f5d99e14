"""Telling whether a saved run or slot was made with this model."""

import hashlib
import json
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from llmlab.arrays import Bytes
from llmlab.gguf import GGUFFile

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
