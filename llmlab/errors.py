"""The errors that input can cause. Each message names the cause and the next step."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class LLMLabError(Exception):
    """Base of every error that a file, a prompt or a setting can cause."""

    status: int | None = None  # the HTTP status, if a server refused a request


class FileError(LLMLabError):
    """A file cannot be found, read or written, or is not what it should be."""


class MissingFileError(FileError):
    """There is nothing under that name."""


class UnsupportedError(LLMLabError):
    """The input may be sound, but llmlab has no code for it."""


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


_gathered: ContextVar[list[str] | None] = ContextVar("gathered", default=None)


def warn(message: str, stacklevel: int = 1) -> None:
    if (gathered := _gathered.get()) is None:
        warnings.warn(message, LLMLabWarning, stacklevel=stacklevel + 1)
    elif message not in gathered:
        gathered.append(message)


@contextmanager
def gathering_warnings() -> Iterator[list[str]]:
    """Keep this thread's warnings in a list. `warnings.catch_warnings` would take every thread's."""
    gathered: list[str] = []
    before = _gathered.set(gathered)
    try:
        yield gathered
    finally:
        _gathered.reset(before)
