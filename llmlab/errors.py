"""The errors that input can cause. Each message names the cause and the next step."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_NOT_THE_USERS = ("llmlab", "contextlib", "functools")
_gathered: ContextVar[list[str] | None] = ContextVar("gathered", default=None)


class LLMLabError(Exception):
    """Base of every error that a file, a prompt or a setting can cause."""

    status: int | None = None  # the HTTP status, if a server refused a request


class FileError(LLMLabError):
    """A file cannot be found, read or written, or is not what it should be."""


class MissingFileError(FileError):
    """A file or a model does not exist."""


class DamagedFileError(FileError):
    """A model is cut short, lacks a shard or contradicts itself, so llama.cpp refuses it too."""


class MisfitError(FileError):
    """An adapter was not made for the model that it is given with."""


class UnsupportedError(LLMLabError):
    """The input may be valid, but llmlab does not support it."""


class InputError(LLMLabError, ValueError):
    """A prompt, a message or a setting is wrong, or is past a limit."""


class LongPromptError(InputError):
    """A prompt does not fit in the context."""

    def __init__(self, message: str, tokens: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens


class ServerError(LLMLabError):
    """A server cannot be started or reached, or has refused a request, with the HTTP `status`."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class MissingKeyError(InputError, KeyError):
    """A record has nothing under that name."""

    __str__ = Exception.__str__  # KeyError's own would put the sentence in quotes


class TemplateError(LLMLabError):
    """A chat template does not parse, or fails on the messages that it was given."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class NotJinjaError(TemplateError):
    """What was given as a template is something else."""


class LLMLabWarning(UserWarning):
    """The work goes on, but the result may not be what was meant."""


def warn(message: str) -> None:
    """Issue a warning, attributed to the user's own line. It shows every time, and not only once."""
    if (gathered := _gathered.get()) is not None:
        gathered += [message] * (message not in gathered)
        return
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    place = (frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__"))
    warnings.warn_explicit(message, LLMLabWarning, *place)


@contextmanager
def gathering_warnings() -> Iterator[list[str]]:
    """Collect this thread's warnings in a list. `warnings.catch_warnings` would take every thread's."""
    gathered: list[str] = []
    before = _gathered.set(gathered)
    try:
        yield gathered
    finally:
        _gathered.reset(before)


@contextmanager
def taking_notes() -> Iterator[list[str]]:
    """Collect the warnings about a result, to keep as its `notes`. Each is shown once, at the end."""
    with gathering_warnings() as notes:
        yield notes
    for note in notes:
        warn(note)


class Notes(list[str]):
    """The warnings about one file. Each names the file, is shown once, and is kept for its runs."""

    def __init__(self, location: str) -> None:
        super().__init__()
        self._location = location

    def add(self, *messages: str) -> None:
        for message in messages:
            named = message if self._location in message else f"{self._location}: {message}"
            if named not in self:
                self.append(named)
                warn(named)

    @contextmanager
    def taking_warnings(self) -> Iterator[None]:
        with gathering_warnings() as messages:
            yield
        self.add(*messages)


class MisplacedImageError(InputError):
    """An image has no projector, or no place in the prompt."""
