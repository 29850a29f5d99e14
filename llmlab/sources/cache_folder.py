"""Where llmlab keeps what it downloads and converts. All of it can be made again."""

import hashlib
import os
from pathlib import Path

import platformdirs

from llmlab.files import as_path, reporting


def cache_folder(name: str = "") -> Path:
    root = as_path(os.environ.get("LLMLAB_CACHE") or platformdirs.user_cache_dir("llmlab"))
    with reporting("create", root / name):
        (root / name).mkdir(parents=True, exist_ok=True)
    return root / name


def fingerprint(*facts: object) -> str:
    """A short name that changes whenever one of the facts does."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
