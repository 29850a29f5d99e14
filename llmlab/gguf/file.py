"""A GGUF file: metadata, and tensors that stay on disk until they are used."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llmlab.gguf.tensor import Tensor
from llmlab.gguf.values import Stored, to_plain, to_stored


@dataclass(frozen=True, eq=False)
class GGUFFile:
    """What `llmlab.gguf.read` gives."""

    path: Path
    stored: Mapping[str, Stored] = field(repr=False)  # the metadata, with the file's own types
    tensors: Mapping[str, Tensor] = field(repr=False)
    version: int = 3

    @cached_property
    def metadata(self) -> Mapping[str, Any]:
        """Every key's value, as ordinary Python."""
        return MappingProxyType({key: to_plain(value) for key, value in self.stored.items()})

    def with_metadata(self, changes: Mapping[str, Any]) -> "GGUFFile":
        """The same tensors under changed metadata. Nothing on disk is touched."""
        changed = {key: to_stored(key, value) for key, value in changes.items()}
        return replace(self, stored={**self.stored, **changed})
