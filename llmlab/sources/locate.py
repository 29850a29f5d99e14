"""From what a user calls a model to an open file."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from llmlab import gguf
from llmlab.errors import FileError
from llmlab.files import PathLike, as_path, reporting
from llmlab.sources.conversion import convert

DEFAULT_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_source(source: PathLike | None) -> gguf.GGUFFile:
    return default_model() if source is None else gguf.read(source)


def default_model() -> gguf.GGUFFile:
    """The first call downloads and converts it. Later ones just open the result."""
    path = cache_folder() / f"{DEFAULT_REPO.replace('/', '--')}-f16.gguf"
    with suppress(FileError):  # a copy that is missing or cut short is made again
        file = gguf.read(path)
        file.tensors["token_embd.weight"].read()
        return file
    with reporting("create", path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
    return gguf.read(convert(f"hf:{DEFAULT_REPO}", path, "f16", progress=True))


def cache_folder() -> Path:
    return as_path(os.environ.get("LLMLAB_CACHE") or platformdirs.user_cache_dir("llmlab"))
