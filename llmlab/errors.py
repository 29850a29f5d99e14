"""The errors that input can cause. Each message names the cause and the next step."""


class LLMLabError(Exception):
    """Base of every error that a file, a prompt or a setting can cause."""


class FileError(LLMLabError):
    """A file cannot be found, read or written, or is not what it should be."""


class MissingFileError(FileError):
    """There is nothing under that name."""


class UnsupportedError(LLMLabError):
    """The input may be sound, but llmlab has no code for it."""


class InputError(LLMLabError, ValueError):
    """A prompt, a message or a setting is wrong, or is past a limit."""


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
