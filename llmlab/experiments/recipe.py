"""How a sweep's worker processes get the model: each loads it from its source, once."""

import threading
import uuid
from dataclasses import dataclass, field
from typing import Any

from llmlab.client.connect import connect
from llmlab.client.remote import Remote
from llmlab.files import PathLike
from llmlab.model import Model, load

_lock = threading.Lock()
_opened: dict[str, Model | Remote] = {}  # the latest alone, since a model may be gigabytes


@dataclass
class Recipe:
    """The arguments that load a model or connect to a server.

    It is pickled without the opened model, so threads share that and processes open their own.
    """

    loading: dict[str, Any] | None
    connecting: dict[str, Any] | None = None
    opened: Model | Remote | None = None
    # Unique to each sweep, since the file may have changed after an earlier sweep loaded it.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, source: Model | Remote | PathLike | None) -> "Recipe":
        if isinstance(source, Remote):
            return cls(
                _arguments(source.model) if source.model else None, dict(source.arguments), source
            )
        if isinstance(source, Model):
            return cls(_arguments(source), None, source)
        return cls({"source": source})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"opened": None}

    def open(self) -> Model | Remote:
        if self.opened:
            return self.opened
        with _lock:
            if self.key not in _opened:
                _opened.clear()
                _opened[self.key] = self.follow()
            return _opened[self.key]

    def follow(self) -> Model | Remote:
        if self.connecting is None:
            return load(**self.loading or {})
        return connect(**self.connecting, model=load(**self.loading) if self.loading else None)


def _arguments(model: Model) -> dict[str, Any]:
    chosen = {"kernels": model.kernels_name, "memory_budget": model.memory_budget}
    return {**model.loaded_with, **chosen, "template": model.chosen_template}
