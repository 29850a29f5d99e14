"""Traced versions of the operations that build new text: formatting, padding, wrapping, escaping.

Each lets Jinja or Python work out the text, and then finds where each part of it came from.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from typing import Any

from jinja2 import Environment
from jinja2.sandbox import SandboxedFormatter

from llmlab.templates.traced import Traced, derived, embedding, joined

_PERCENT_FIELD = re.compile(r"(%(?:\([^)]*\))?[-#0 +]*\d*(?:\.\d+)?[a-zA-Z%])")


def percent(pattern: Traced, values: Any, as_text: Callable[[Any], str]) -> str:
    """`pattern % values`, which the filter `format` also uses."""
    whole = str.__mod__(pattern, values)
    left = list(values) if isinstance(values, tuple) else [values]
    parts, at = [], 0
    for number, text in enumerate(_PERCENT_FIELD.split(str.__str__(pattern))):
        part, at = pattern[at : at + len(text)], at + len(text)
        if number % 2 and text == "%%":
            part = part[0]
        elif number % 2 and text[1] == "(":
            part = derived(text % values, as_text(values[text[2 : text.index(")")]]))
        elif number % 2 and left:
            part = derived(text % (left[0],), as_text(left.pop(0)))
        parts.append(part)
    return traced if (traced := joined(parts)) == whole else derived(whole, pattern, values)


class Formatter(SandboxedFormatter):
    """`pattern.format(...)`, by the sandbox's rules."""

    def __init__(self, environment: Environment, as_text: Callable[[Any], str]) -> None:
        super().__init__(environment)
        self._as_text, self._fields = as_text, list[str]()

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        converted = super().convert_field(value, conversion)
        return derived(converted, self._as_text(value)) if conversion else converted

    def format_field(self, value: Any, format_spec: str) -> str:
        self._fields.append(derived(super().format_field(value, format_spec), self._as_text(value)))
        return self._fields[-1]

    def trace(self, pattern: Traced, arguments: tuple[Any, ...], names: Mapping[str, Any]) -> str:
        whole = self.vformat(str.__str__(pattern), arguments, names)
        traced = joined(self._parts(pattern))
        return traced if traced == whole else derived(whole, pattern, arguments, names)

    def _parts(self, pattern: Traced) -> Iterator[str]:
        at, fields = 0, iter(self._fields)
        for literal, name, _, _ in self.parse(str.__str__(pattern)):
            at = max(pattern.find(literal, at), 0)
            yield embedding(literal, [pattern[at : at + len(literal)]])
            at += len(literal)
            if name is not None:
                yield next(fields)


def traced_filter(function: Callable[..., Any], keep: Callable[[str, str], str]) -> Any:
    """One of Jinja's own filters, whose result is put down to its arguments."""
    skipped = int(hasattr(function, "jinja_pass_arg"))  # the environment, or the like

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> str:
        result = function(*arguments, **options)
        return keep(result, derived(result, *arguments[skipped:], options))

    return call
