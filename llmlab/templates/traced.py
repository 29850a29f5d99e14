"""Text that remembers where each of its characters came from.

`Traced` is a `str`, so a template cannot tell the difference. Each method lets `str` work out the
text, and only adds the bookkeeping. A method that is not here gives plain text, which counts as
computed: nothing is known of it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import wraps
from typing import Any, NamedTuple, SupportsIndex

from jinja2 import Environment
from jinja2.sandbox import SandboxedFormatter
from markupsafe import Markup

_PERCENT_FIELD = re.compile(r"(%(?:\([^)]*\))?[-#0 +]*\d*(?:\.\d+)?[a-zA-Z%])")


class Origin(NamedTuple):
    line: int | None = None
    path: str | None = None
    computed: bool = False
    generated: bool = False  # inside {% generation %}


Stretch = tuple[int, Origin]  # a length, and the origin of that many characters
COMPUTED = Origin(computed=True)


class Traced(str):
    _runs: tuple[Stretch, ...] = ()  # the underscore hides it from templates

    def __str__(self) -> str:
        return self

    def __add__(self, other: Any) -> Any:
        return joined([self, other]) if _is_plain_text(other) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return joined([other, self]) if _is_plain_text(other) else NotImplemented

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        text, places = str.__getitem__(self, key), range(len(self))[key]
        if isinstance(places, int):
            return _part(self, places, places + 1)
        if places.step == 1:
            return _part(self, places.start, places.start + len(text))
        return joined(list(self)[key])

    def __iter__(self) -> Iterator[str]:
        origins = (origin for length, origin in runs_of(self) for _ in range(length))
        return map(tagged, str.__iter__(self), origins)

    def __mul__(self, times: SupportsIndex) -> str:
        return traced(str.__mul__(self, times), self._runs * times if self else ())

    __rmul__ = __mul__

    def lstrip(self, chars: str | None = None, /) -> str:
        return self[len(self) - len(str.lstrip(self, chars)) :]

    def rstrip(self, chars: str | None = None, /) -> str:
        return self[: len(str.rstrip(self, chars))]

    def strip(self, chars: str | None = None, /) -> str:
        return self.lstrip(chars).rstrip(chars)

    def removeprefix(self, prefix: str, /) -> str:
        return self[len(prefix) :] if self.startswith(prefix) else self

    def removesuffix(self, suffix: str, /) -> str:
        return self[: len(str.removesuffix(self, suffix))]

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return _found_in(self, str.split(self, sep, maxsplit), gap=len(sep or ""))

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return _found_in(self, str.rsplit(self, sep, maxsplit), gap=len(sep or ""))

    def splitlines(self, keepends: bool = False) -> list[str]:
        return _found_in(self, str.splitlines(self, keepends))

    def partition(self, sep: str, /) -> Any:
        return tuple(_found_in(self, str.partition(self, sep)))

    def rpartition(self, sep: str, /) -> Any:
        return tuple(_found_in(self, str.rpartition(self, sep)))

    def join(self, parts: Iterable[str], /) -> str:
        return joined([text for part in parts for text in (self, part)][1:])

    def replace(self, old: str, new: str, count: SupportsIndex = -1, /) -> str:
        if old:
            parts = self.split(old, count)
        else:  # the empty string is found before every character, and at the end
            cuts = len(self) + 1 if int(count) < 0 else min(int(count), len(self) + 1)
            parts = ["", *self[: cuts - 1], self[cuts - 1 :]] if cuts else [self]
        return joined([text for part in parts for text in (new, part)][1:])

    def upper(self) -> str:
        return rewritten(self, str.upper)

    def lower(self) -> str:
        return rewritten(self, str.lower)

    def title(self) -> str:
        return rewritten(self, str.title)

    def capitalize(self) -> str:
        return rewritten(self, str.capitalize)


def _deriving(name: str) -> Callable[..., str]:
    method = getattr(str, name)
    return lambda text, *arguments, **options: derived(method(text, *arguments, **options), text)


for _name in ("center", "ljust", "rjust", "zfill", "expandtabs", "swapcase", "casefold"):
    setattr(Traced, _name, _deriving(_name))


def traced(text: str, runs: Iterable[Stretch]) -> Traced:
    result = Traced(str.__str__(text))
    result._runs = tuple(run for run in runs if run[0])
    return result


def tagged(text: str, origin: Origin) -> Traced:
    return traced(text, [(len(text), origin)])


def tag_input(value: Any, path: str | None) -> Any:
    """A copy of a template's input with each string tagged by its path. One already tagged is kept."""
    if isinstance(value, str):
        return value if isinstance(value, Traced) else tagged(value, Origin(path=path))
    if isinstance(value, list | tuple):
        return type(value)(tag_input(item, path and f"{path}[{i}]") for i, item in enumerate(value))
    if isinstance(value, dict):
        inner = {key: path and f"{path}.{key}" for key in value}
        return {tag_input(k, inner[k]): tag_input(item, inner[k]) for k, item in value.items()}
    return value


def runs_of(text: str) -> tuple[Stretch, ...]:
    known = text._runs if isinstance(text, Traced) else ()
    return known or (((len(text), COMPUTED),) if text else ())


def joined(parts: Iterable[str]) -> Traced:
    parts = list(parts)
    result = Traced("".join(parts))
    result._runs = (
        runs_of(parts[0]) + runs_of(parts[1])
        if len(parts) == 2
        else tuple(run for part in parts for run in runs_of(part))
    )
    return result


def rewritten(text: str, change: Callable[[str], str]) -> str:
    """Apply a character-by-character change, such as upper-casing or escaping, and keep the origins."""
    result, at, runs = change(str.__str__(text)), 0, []
    if len(result) == len(text):
        return traced(result, runs_of(text))
    for length, origin in runs_of(text):
        runs.append((len(change(str.__getitem__(text, slice(at, at + length)))), origin))
        at += length
    return traced(result, runs) if sum(length for length, _ in runs) == len(result) else result


def with_origins_of(whole: str, parts: Iterable[str]) -> str:
    """`whole`, with the origins of `parts`, which all appear in it and in this order."""
    pieces, at = [], 0
    for part in parts:
        if (start := whole.find(part, at)) < 0:
            return whole
        pieces += [whole[at:start], part]
        at = start + len(part)
    return joined([*pieces, whole[at:]])


def derived(result: str, *sources: Any) -> str:
    """Give origins to `result`, which an arbitrary operation made from `sources`, mainly the first.

    It keeps the first one's origins if it was only padded, or changed in case or white space.
    Otherwise, text made from the input alone still counts as the input's, marked as computed.
    """
    result, texts = str.__str__(result), [text for text in _strings_in(sources, False) if text]
    if sources and isinstance(first := sources[0], str) and first:
        if first in result:
            return with_origins_of(result, [first])
        if len(result) == len(first) and result.lower() == str.lower(first):
            return traced(result, runs_of(first))
        if "".join(result.split()) == "".join(str.split(first)):
            letters = (letter for letter in first if not letter.isspace())
            return joined(letter if letter.isspace() else next(letters) for letter in result)
    origins = [origin for text in texts for _, origin in runs_of(text)]
    if origins and all(origin.path for origin in origins):
        said = next((o for o in origins if ".content" in (o.path or "")), origins[-1])
        return tagged(result, said._replace(computed=True))
    return result


def printed(value: Any, quote: Callable[[str], str], whole: str, sort_keys: bool = False) -> str:
    """Trace the strings inside a list or a dict that was printed as `whole`, in JSON or as Python."""

    def quoted(text: str) -> str:
        mark = quote(str.__str__(text))[0]
        return joined([mark, rewritten(text, lambda part: quote(part)[1:-1]), mark])

    return with_origins_of(whole, map(quoted, _strings_in(value, sort_keys)))


def _strings_in(value: Any, sort_keys: bool) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in(
            sorted(value.items()) if sort_keys else list(value.items()), sort_keys
        )
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings_in(item, sort_keys)


def _is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not isinstance(value, Markup)  # Markup has its own +


def _part(text: Traced, start: int, end: int) -> Traced:
    runs, at = [], 0
    for length, origin in text._runs:
        if at >= end:
            break
        runs.append((max(0, min(at + length, end) - max(at, start)), origin))
        at += length
    return traced(str.__getitem__(text, slice(start, end)), runs)


def _found_in(text: Traced, parts: Iterable[str], gap: int = 0) -> list[str]:
    """Give origins to `parts`, which were cut from `text` at least `gap` characters apart."""
    found, at = [], 0
    for part in parts:
        start = text.find(part, at)
        found.append(text[start : start + len(part)])
        at = start + len(part) + gap
    return found


def percent(pattern: Traced, values: Any, as_text: Callable[[Any], str]) -> str:
    """`pattern % values` with origins. The filter `format` uses it too."""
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
    return result if (result := joined(parts)) == whole else derived(whole, pattern, values)


class Formatter(SandboxedFormatter):
    """`pattern.format(...)` with origins, by the sandbox's rules."""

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
        result = joined(self._parts(pattern))
        return result if result == whole else derived(whole, pattern, arguments, names)

    def _parts(self, pattern: Traced) -> Iterator[str]:
        at, fields = 0, iter(self._fields)
        for literal, name, _, _ in self.parse(str.__str__(pattern)):
            at = max(pattern.find(literal, at), 0)
            yield with_origins_of(literal, [pattern[at : at + len(literal)]])
            at += len(literal)
            if name is not None:
                yield next(fields)


def traced_filter(function: Callable[..., Any], keep: Callable[[str, str], str]) -> Any:
    """Wrap one of Jinja's own filters, so that its result takes its origins from its arguments."""
    skipped = int(hasattr(function, "jinja_pass_arg"))  # the environment, or the like

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> str:
        result = function(*arguments, **options)
        return keep(result, derived(result, *arguments[skipped:], options))

    return call
