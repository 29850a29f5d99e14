"""Rendering messages through a template."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
from jinja2 import meta

from llmlab.checks import check_text
from llmlab.errors import TemplateError
from llmlab.templates.environment import make_environment
from llmlab.templates.messages import Message, checked_messages

MAX_SOURCE_BYTES = 2**20


@dataclass(frozen=True)
class Rendered:
    """What `Template.render` gives."""

    text: str


class Template:
    """A chat template, from its Jinja source."""

    def __init__(self, source: str) -> None:
        check_text("The template", source)
        if (size := len(source.encode())) > MAX_SOURCE_BYTES:
            raise TemplateError(
                f"The template is {size:,} bytes, and the limit is {MAX_SOURCE_BYTES:,}."
            )
        self.source = source
        try:
            self._compiled = make_environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            message = f"The template has a syntax error on line {error.lineno}: {error.message}"
            raise TemplateError(message, error.lineno) from None
        except (RecursionError, SyntaxError):  # Python's own limits on nesting
            raise TemplateError("The template is nested too deeply to compile.") from None

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that the template reads."""
        return frozenset(meta.find_undeclared_variables(make_environment().parse(self.source)))

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> Rendered:
        """The text for `messages`. `add_generation_prompt` opens the assistant's turn after them.

        Other arguments, such as `bos_token`, become variables in the template.
        """
        inputs = {
            "messages": checked_messages(messages),
            "add_generation_prompt": add_generation_prompt,
            "tools": tools,
            "documents": None,
        }
        try:
            return Rendered(self._compiled.render(inputs | variables))
        except Exception as error:  # a template is a program, and can fail in any way
            line = _line_of(error)
            raise TemplateError(f"The template failed on line {line}: {error}", line) from None


def _line_of(error: Exception) -> int | None:
    frames = traceback.extract_tb(error.__traceback__)
    return next((frame.lineno for frame in frames[::-1] if frame.filename == "<template>"), None)
