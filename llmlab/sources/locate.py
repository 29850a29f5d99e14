"""From what a user calls a model to an open file."""

import os
from pathlib import Path

import platformdirs

from llmlab import gguf
from llmlab.files import PathLike, as_path, reporting
from llmlab.sources.conversion import convert

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_source(source: PathLike | None) -> gguf.GGUFFile:
    return gguf.read(default_model() if source is None else source)


def default_model() -> Path:
    """The default model's file. The first call downloads and converts it; later ones just look."""
    path = cache_folder() / f"{DEFAULT_REPO.replace('/', '--')}-f16.gguf"
    if not path.exists():
        with reporting("create", path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        convert(f"hf:{DEFAULT_REPO}", path, "f16", progress=True)
    return path


def cache_folder() -> Path:
    return as_path(os.environ.get("LLMLAB_CACHE") or platformdirs.user_cache_dir("llmlab"))
