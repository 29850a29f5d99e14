"""Spreading work over an executor. Each of its processes loads the model from its source, once."""

import os
import threading
import uuid
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

from llmlab.checks import check_type
from llmlab.client.connect import connect
from llmlab.client.remote import Remote
from llmlab.errors import InputError, LLMLabError
from llmlab.files import PathLike, without_secrets
from llmlab.model import Model, load
from llmlab.records.documents import fingerprint

Task = TypeVar("Task")
Result = TypeVar("Result")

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
    steps: tuple[tuple[str, Any], ...] = ()  # as `Model.derived_by`
    weights: str = ""  # their hash, if a user's function made them
    # Unique to each sweep, since the file may have changed after an earlier sweep loaded it.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def of(cls, source: Model | Remote | PathLike | None) -> "Recipe":
        if isinstance(source, Remote):
            return cls(
                _arguments(source.model) if source.model else None, dict(source.arguments), source
            )
        if isinstance(source, Model):
            is_own = any(m == "with_weights" and callable(arg) for m, arg in source.derived_by)
            weights = fingerprint(source.file) if is_own else ""
            return cls(_arguments(source), None, source, source.derived_by, weights)
        check_type("model", source, str | os.PathLike | None, "a model, a remote or a source")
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
            model = load(**self.loading or {})
            model = reduce(lambda made, step: getattr(made, step[0])(step[1]), self.steps, model)
            if self.weights and fingerprint(model.file) != self.weights:
                raise InputError(
                    "On a worker, the function in with_weights gave other weights. It must depend "
                    "on its arguments alone, with no unseeded noise or variable that has changed."
                )
            return model
        return connect(**self.connecting, model=load(**self.loading) if self.loading else None)


def _arguments(model: Model) -> dict[str, Any]:
    chosen = {"kernels": model.kernels_name, "memory_budget": model.memory_budget}
    return {**model.loaded_with, **chosen, "template": model.chosen_template}


def named_recipes(given: Any) -> dict[str, Recipe]:
    """From one model, or from a list or a dict of them. One is a `Model`, a `Remote` or a source."""
    if isinstance(given, Mapping):
        named = {str(name): model for name, model in given.items()}
    else:
        listed = list(given) if isinstance(given, list | tuple) else [given]
        names = list(map(_name_of, listed))
        pairs = enumerate(zip(names, listed, strict=True), 1)
        named = {name + f" ({n})" * (names.count(name) > 1): model for n, (name, model) in pairs}
    if not named:
        raise InputError("Give at least one model.")
    return {name: Recipe.of(model) for name, model in named.items()}


def _name_of(model: Any) -> str:
    if isinstance(model, Model):
        return ", with ".join([model.name, *model.changes])
    return (
        model.name
        if isinstance(model, Remote)
        else without_secrets(str(model or "the default model"))
    )


def as_executor(given: Any) -> Executor | None:
    """Dask's client gives one."""
    executor = given.get_executor() if hasattr(given, "get_executor") else given
    check_type("executor", executor, Executor | None, "a concurrent.futures.Executor")
    return executor


def each_result(
    work: Callable[[Task], Result], tasks: Sequence[Task], executor: Executor | None
) -> Generator[tuple[int, Result | str], None, None]:
    """Each task's index and result, as it ends. One that never reached a worker gives a sentence."""
    if executor is None:
        yield from enumerate(map(work, tasks))
        return
    futures = {}
    try:
        for index, task in enumerate(tasks):
            try:
                futures[executor.submit(work, task)] = index
            except Exception as error:  # the task cannot be pickled, or the workers have gone
                yield index, in_words(error)
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except Exception as error:
                yield futures[future], in_words(error)
    finally:
        for future in futures:
            future.cancel()


def in_words(error: Exception) -> str:
    return str(error) if isinstance(error, LLMLabError) else f"{type(error).__name__}: {error}"
