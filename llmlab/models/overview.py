"""The facts about a file that a person asks first. They come from the header alone."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmlab.checks import check_count
from llmlab.errors import FileError, UnsupportedError
from llmlab.gguf import GGUFFile
from llmlab.models.sizes import KVSize, kv_size


@dataclass(frozen=True)
class Overview:
    """Whatever the file does not say is None."""

    name: str
    location: str
    architecture: Any
    layers: Any
    width: Any
    trained_length: Any
    vocabulary_size: int | None
    tokenizer: Any
    pretokenizer: Any
    has_template: bool
    shards: int  # 0 for a Hugging Face checkpoint, whose tensors are not looked at
    file_bytes: int
    missing_bytes: int
    parameters: int | None
    bits_per_weight: float | None
    tensor_types: dict[str, int]
    n_ctx: int | None
    cache_type: str
    kv_size: KVSize | None
    adapters: tuple[str, ...]


def overview(file: GGUFFile, n_ctx: int | None = None, cache_type: str = "F16") -> Overview:
    """The KV cache is sized for `n_ctx` positions: by default, the trained length."""
    get, architecture = file.metadata.get, file.metadata.get("general.architecture")
    trained, tokens = get(f"{architecture}.context_length"), get("tokenizer.ggml.tokens")
    if n_ctx is not None:
        check_count("n_ctx", n_ctx, low=1)
    elif isinstance(trained, int) and trained > 0:
        n_ctx = trained
    size = None
    with suppress(FileError, UnsupportedError):  # adapters and the like have no cache
        size = kv_size(file.metadata, n_ctx, cache_type) if n_ctx else None
    types = Counter(tensor.type for part in file.parts for tensor in part.tensors.values())
    return Overview(
        name=model_name(file),
        location=file.location,
        architecture=architecture,
        layers=get(f"{architecture}.block_count"),
        width=get(f"{architecture}.embedding_length"),
        trained_length=trained,
        vocabulary_size=len(tokens) if isinstance(tokens, list) else None,
        tokenizer=get("tokenizer.ggml.model"),
        pretokenizer=get("tokenizer.ggml.pre"),
        has_template=any(key.startswith("tokenizer.chat_template") for key in file.metadata),
        shards=len(file.parts),
        file_bytes=sum(part.size for part in file.parts),
        missing_bytes=sum(part.missing_bytes for part in file.parts),
        parameters=file.parameters if file.parts else None,
        bits_per_weight=file.bits_per_weight if types else None,
        tensor_types=dict(types.most_common()),
        n_ctx=n_ctx,
        cache_type=cache_type.upper(),
        kv_size=size,
        adapters=tuple(map(str, file.adapters)),
    )


def model_name(file: GGUFFile) -> str:
    return str(file.metadata.get("general.name") or Path(file.location).stem)
