"""Noticing when a wrong name in a template loses an input.

In Jinja, an undefined name prints as nothing and loops over nothing. Sound templates rely on that
for optional fields, so one is reported only if an input that it may have meant was left out.
"""

import difflib
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2.utils import missing

from llmlab.templates.traced import runs_of

# Optional names. Most requests lack them, so they are never taken for typos.
_OPTIONAL = re.compile(
    r"content|name|id|type|text|function|arguments|tools?|tool_(calls|call_id|responses)|items"
    r"|(enable_)?thinking|reasoning(_content)?|description|parameters|properties|required|\w+_token"
)
_ESSENTIAL = ("messages", "content", "role")


@dataclass
class Lookup:
    name: str
    line: int | None
    holder: Mapping[str, Any] | None  # the part of the input that lacks it; None for a variable
    is_printed: bool = False
    is_looped: bool = False


_lookups: dict[tuple[object, ...], Lookup] = {}


class Noted(jinja2.Undefined):
    """Behaves as Jinja's `Undefined`, and records which name was looked up, and on which line."""

    __slots__ = ("_lookup",)

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        name, holder = self._undefined_name, self._undefined_obj
        self._lookup = Lookup(str(name), None, holder if isinstance(holder, dict) else None)
        if isinstance(name, str) and (holder is missing or isinstance(holder, dict)):
            key = (name, *(self._lookup.holder or ()))  # once for each shape of message
            if key not in _lookups:
                self._lookup.line = _template_line()
            self._lookup = _lookups.setdefault(key, self._lookup)

    def __str__(self) -> str:
        self._lookup.is_printed = True
        return ""

    def __iter__(self) -> Iterator[Any]:
        self._lookup.is_looped = True
        return iter(())


@contextmanager
def noting_undefined() -> Iterator[list[Lookup]]:
    """Collect the undefined names that a render looks up. The list is filled when the block ends."""
    found: list[Lookup] = []
    try:
        yield found
        found += _lookups.values()
    finally:
        _lookups.clear()


def lost_inputs(
    lookups: list[Lookup], inputs: Mapping[str, Any], printed: set[str], source: str
) -> list[str]:
    """A warning for each input lost to a wrong name. `printed` has the paths that reached the text."""
    shown = {path[: end.start()] for path in printed for end in re.finditer(r"[.\[]|$", path)}
    named = set(re.findall(r"\w+", source))
    typos: dict[str, str] = {}  # a sentence for each key that was lost
    guesses: dict[str, str] = {}  # the same, where no name looks like it
    for lookup in reversed(lookups):  # so that the first one stands
        given = inputs if lookup.holder is None else lookup.holder
        paths = {key: key if lookup.holder is None else _path_of(key) for key in given}
        lost = [key for key, path in paths.items() if path and path not in shown and given[key]]
        if not _OPTIONAL.fullmatch(lookup.name):
            for key in difflib.get_close_matches(lookup.name, lost, 1, 0.8):
                typos[key] = _sentence(lookup, key, paths[key])
        stands_in = lookup.is_looped if lookup.holder is None else lookup.is_printed
        if stands_in and (lookup.name == "text" or not _OPTIONAL.fullmatch(lookup.name)):
            # Many templates only test the role, so it counts as lost only if none reads it.
            suspects = [
                key for key in _ESSENTIAL if key in lost and (key != "role" or key not in named)
            ]
            guesses |= {key: _sentence(lookup, key, paths[key]) for key in suspects[:1]}
        # A message's field, written without `message.` before it.
        if lookup.is_printed and lookup.holder is None:
            fields = (
                f"messages[{n}].{lookup.name}"
                for n, m in enumerate(inputs["messages"])
                if m.get(lookup.name)
            )
            if path := next((field for field in fields if field not in shown), None):
                typos[lookup.name] = _sentence(lookup, f"the message's {lookup.name}", path)
    return list((guesses | typos).values())


def _sentence(lookup: Lookup, meant: str, path: str | None) -> str:
    where = f"Line {lookup.line} of the template" if lookup.line else "The template"
    return (
        f"{where} reads {lookup.name:.80}, which is undefined, and the prompt lacks {path}. "
        f"Did you mean {meant}?"
    )


def _path_of(key: object) -> str | None:
    """The path of a dict key in the input. None for a key that the template made."""
    return runs_of(key)[0][1].path if isinstance(key, str) and key else None


def _template_line() -> int | None:
    frame = inspect.currentframe()
    while frame and "__jinja_template__" not in frame.f_globals:
        frame = frame.f_back
    if frame is None:
        return None
    return frame.f_globals["__jinja_template__"].get_corresponding_lineno(frame.f_lineno)
