"""Models that Ollama has pulled. Its store keeps each GGUF under a checksum, with no extension."""

import os
import re
from pathlib import Path

from llmlab.checks import required_list, some_of
from llmlab.errors import FileError, MissingFileError
from llmlab.files import as_path, read_json_object, reporting

# The second is where Ollama's Linux service keeps them.
STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")


def find(name: str) -> Path:
    """The GGUF of `name`, as `ollama list` writes it. The tag defaults to "latest"."""
    wanted = (name if ":" in name else f"{name}:latest").lower()
    stores = [as_path(s) for s in filter(None, [os.environ.get("OLLAMA_MODELS")])] or list(
        map(as_path, STORES)
    )
    known = []
    for store in stores:
        with reporting("read", store):
            manifests = sorted(store.glob("manifests/*/*/*/*"))
        for manifest in manifests:
            known.append(_names(manifest)[0])
            if wanted in map(str.lower, _names(manifest)):
                if not (blob := store / "blobs" / _blob(manifest)).exists():
                    raise FileError(
                        f"Ollama lists {name}, but its file is gone. Run: ollama pull {name}"
                    )
                return blob
    if known:
        raise MissingFileError(f"Ollama has no model {name}. It has: {some_of(known)}.")
    raise MissingFileError(
        f"There are no Ollama models in {' or '.join(map(str, stores))}. Pull one with "
        "`ollama pull`, or set OLLAMA_MODELS to where they are."
    )


def _names(manifest: Path) -> list[str]:
    """The names that it goes by, shortest first."""
    host, owner, model, tag = manifest.parts[-4:]
    short = [f"{model}:{tag}"] if owner == "library" else []
    return [*short, f"{owner}/{model}:{tag}", f"{host}/{owner}/{model}:{tag}"]


def _blob(manifest: Path) -> str:
    for layer in required_list(read_json_object(manifest), "layers", dict):
        digest = str(layer.get("digest"))
        is_model = layer.get("mediaType") == "application/vnd.ollama.image.model"
        if is_model and re.fullmatch(r"sha256:[0-9a-f]+", digest):
            return digest.replace(":", "-")
    raise FileError(f"Ollama's {_names(manifest)[0]} has no GGUF here. It may be a cloud model.")
