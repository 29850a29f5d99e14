"""Models that Ollama has pulled or made, and Modelfiles.

Its store has a manifest for each name. That lists the model's layers: its GGUF, its template and
so on. Each layer is a blob, which is a file named after its checksum.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from llmlab import gguf
from llmlab.checks import some_of
from llmlab.errors import FileError, InputError, MissingFileError, UnsupportedError
from llmlab.files import (
    as_path,
    first_bytes,
    read_json_object,
    read_text,
    reporting,
    without_secrets,
)
from llmlab.gguf.file import Adapter
from llmlab.modelfile import Modelfile, parse
from llmlab.models.adapters import with_adapters
from llmlab.templates.messages import as_messages, json_values

# The second is where Ollama's Linux service keeps them.
STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
HOST, NAMESPACE, TAG = "registry.ollama.ai", "library", "latest"  # for a name that leaves them out
_NAME = re.compile(
    r"(?:(?:(?:\w+://)?(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII
)
_APPLIED = ("model", "license", "template", "prompt", "system", "params", "messages", "adapter")
_OTHER_LAYERS = {"projector": "image encoder", "draft": "draft model"}
MAX_MODELFILE_BYTES = 16 * 2**20


class Name(NamedTuple):
    """An Ollama name, [[host/]namespace/]model[:tag]. Its parts are also its manifest's path."""

    host: str
    namespace: str
    model: str
    tag: str

    @classmethod
    def parse(cls, text: str) -> "Name":
        if not (parts := _NAME.fullmatch(text.strip())):
            raise InputError(
                f"{without_secrets(text)!r:.120} is not an Ollama name. Write it as `ollama list` "
                "does, such as ollama:gemma3:4b."
            )
        return cls(parts[1] or HOST, parts[2] or NAMESPACE, parts[3], parts[4] or TAG)

    def __str__(self) -> str:
        """The name as `ollama list` writes it."""
        if self.host.lower() != HOST:
            return f"{self.host}/{self.namespace}/{self.model}:{self.tag}"
        owner = "" if self.namespace.lower() == NAMESPACE else f"{self.namespace}/"
        return f"{owner}{self.model}:{self.tag}"


def open_model(text: str) -> gguf.GGUFFile:
    """The model's GGUF, with its `modelfile`. Whatever we cannot apply is named in its `unread`."""
    name = Name.parse(text)
    store, path = _find(name)
    manifest = read_json_object(path)
    layers = manifest.get("layers") or []  # a cloud model has none
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise FileError(f"{path} is not a manifest of Ollama's. Run: ollama pull {name}")
    kinds = [str(layer.get("mediaType")).rpartition(".")[2] for layer in layers]
    config = _blob(store, manifest.get("config"))
    settings = read_json_object(config) if config else {}
    if "model" not in kinds:
        raise _no_gguf(name, kinds, settings)
    weights = dict(zip(kinds, layers, strict=True))["model"]  # of several, Ollama runs the last
    if not (blob := _blob(store, weights)):
        raise FileError(f"Ollama lists {name}, but its file is gone. Run: ollama pull {name}")
    found = [(kind, _blob(store, layer)) for kind, layer in zip(kinds, layers, strict=True)]
    if any(kind in _APPLIED[2:] and not path for kind, path in found):
        raise FileError(f"Ollama lists {name}, but a file of it is gone. Run: ollama pull {name}")
    unread = (f"Ollama's {what} for this model" for what in _besides_weights(kinds))
    modelfile = _stored_modelfile(name, dict(found), settings)
    file = replace(gguf.read(blob), modelfile=modelfile, unread=tuple(dict.fromkeys(unread)))
    adapters = [gguf.read(path) for kind, path in found if kind == "adapter" and path]
    return with_adapters(file, list(map(Adapter, adapters)))


def _stored_modelfile(
    name: Name, blobs: Mapping[str, Path | None], settings: Mapping[str, Any]
) -> Modelfile:
    def text(kind: str) -> str:
        return read_text(path, newline=None) if (path := blobs.get(kind)) else ""

    messages = (
        as_messages(json_values(text("messages"), at)[0]) if (at := blobs.get("messages")) else []
    )
    return Modelfile(
        str(name),
        text("template") or text("prompt") or "{{ .Prompt }}",
        text("system"),
        read_json_object(at) if (at := blobs.get("params")) else {},
        tuple({"role": each.role, "content": each.text} for each in messages),
        renderer=str(settings.get("renderer") or ""),
        parser=str(settings.get("parser") or ""),
        is_created=True,
    )


def is_modelfile(path: Path) -> bool:
    """Judged by its name, or else by its first instruction."""
    start = first_bytes(path, 4096)
    is_named = start and "modelfile" in path.name.lower() and not start.startswith(b"GGUF")
    opening = rb"(?i)(\xef\xbb\xbf)?(\s|#[^\n]*)*+(from|template|system|parameter)[ \t]"
    return bool(is_named or re.match(opening, start))


def open_modelfile(path: Path, open_base: Callable[[Path], gguf.GGUFFile]) -> gguf.GGUFFile:
    """What `ollama create` would make of it. Its FROM is a path beside it, or else one of Ollama's models."""
    if (size := path.stat().st_size) > MAX_MODELFILE_BYTES:
        raise FileError(
            f"{path} is {size:,} bytes, and a Modelfile's limit is {MAX_MODELFILE_BYTES:,}."
        )
    given = parse(read_text(path, newline=None), str(path))
    adapters = tuple(str((path.parent / as_path(each)).absolute()) for each in given.adapters)
    base = (path.parent / as_path(given.base)).absolute()
    if os.path.exists(base) or re.match(r"[./~]|.*\.gguf$", given.base):  # noqa: PTH110 (never raises)
        if is_modelfile(base):
            raise FileError(f"{path} is FROM another Modelfile, which Ollama refuses.")
        file, given = open_base(base), replace(given, base=str(base))
    else:
        file = open_model(given.base)
    given = replace(given, adapters=adapters)
    return replace(
        file,
        modelfile=given.over(file.modelfile) if file.modelfile else given,
        made_from=(*file.made_from, path),
    )


def _find(name: Name) -> tuple[Path, Path]:
    """The store that has `name`, and its manifest. Names are case-insensitive, as in Ollama."""
    chosen = os.environ.get("OLLAMA_MODELS")
    stores, known = [as_path(store) for store in ([chosen] if chosen else STORES)], []
    for store in stores:
        with reporting("read", store):
            manifests = sorted(store.glob("manifests/*/*/*/[!.]*"))
        for manifest in manifests:
            known.append(str(Name(*manifest.parts[-4:])))
            if known[-1].lower() == str(name).lower():
                return store, manifest
    if known:
        raise MissingFileError(f"Ollama has no model {name}. It has: {some_of(known)}.")
    raise MissingFileError(
        f"There are no Ollama models in {' or '.join(map(str, stores))}. Pull one with "
        "`ollama pull`, or set OLLAMA_MODELS to where they are."
    )


def _blob(store: Path, layer: object) -> Path | None:
    """The layer's file, if it is there."""
    digest = str(layer.get("digest")) if isinstance(layer, dict) else ""
    path = store / "blobs" / digest.replace(":", "-")
    with reporting("read", path):
        return path if re.fullmatch(r"sha256[:-][0-9a-fA-F]+", digest) and path.is_file() else None


def _besides_weights(kinds: list[str]) -> Iterator[str]:
    for kind in kinds:
        if kind not in _APPLIED:
            yield _OTHER_LAYERS.get(kind, f"{kind!r:.40} layer")
    if kinds.count("model") > 1:
        yield "other GGUF files"


def _no_gguf(name: Name, kinds: list[str], settings: Mapping[str, Any]) -> Exception:
    if "tensor" in kinds:
        return UnsupportedError(
            f"Ollama keeps {name} as separate tensors, and not as a GGUF, so llmlab cannot open it. "
            "Pull a GGUF tag of the model, or open its checkpoint with hf:org/repo."
        )
    if settings.get("remote_host") or name.tag.lower().endswith("cloud"):
        return FileError(f"Ollama's {name} is a cloud model: its weights are not on this machine.")
    return FileError(f"Ollama's manifest for {name} lists no weights. Run: ollama pull {name}")
