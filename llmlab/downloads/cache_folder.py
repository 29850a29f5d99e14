"""Where llmlab keeps what it downloads and converts. All of it can be made again."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

from llmlab.files import as_path, reporting, sweep_partial_files

RESUMABLE_SECONDS = 7 * 24 * 3600
FINGERPRINT_DIGITS = 16


def cache_folder(name: str = "") -> Path:
    root = as_path(os.environ.get("LLMLAB_CACHE") or platformdirs.user_cache_dir("llmlab"))
    with reporting("create", root / name):
        (root / name).mkdir(parents=True, exist_ok=True)
    sweep_partial_files(root / name)
    if name == "downloads":
        _sweep_old_downloads(root / name)
    return root / name


def _sweep_old_downloads(folder: Path) -> None:
    """Delete partial downloads that are more than a week old. Newer ones can still be resumed."""
    for download in folder.glob("[0-9a-f]" * FINGERPRINT_DIGITS + ".partial"):
        with suppress(OSError):
            if time.time() - download.stat().st_mtime > RESUMABLE_SECONDS:
                download.unlink()


def fingerprint(*facts: object) -> str:
    """A short name that changes whenever one of the facts does."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:FINGERPRINT_DIGITS]
