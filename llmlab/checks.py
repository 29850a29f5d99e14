"""Checks on values that come from outside, with errors that name the field."""

import difflib
import inspect
import math
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar, cast

import psutil

from llmlab.errors import FileError, InputError, MissingKeyError

T = TypeVar("T")

_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


def required(values: Mapping[str, Any], key: str, kind: type[T]) -> T:
    """The value that a model's metadata or configuration must hold under `key`."""
    value = values.get(key)
    if value is None:
        raise FileError(f"The model's files lack the key {key}. Download or convert it again.")
    if kind is float and type(value) is int:
        value = float(value)
    if type(value) is not kind:
        raise FileError(f"The model's {key} should be {_KINDS[kind]}, not {reprlib.repr(value)}.")
    return value


def optional(values: Mapping[str, Any], key: str, default: T) -> T:
    """Like `required`, for a key that may be absent. The default also gives the type."""
    return default if values.get(key) is None else required(values, key, type(default))


def positive(values: Mapping[str, Any], key: str, default: int) -> int:
    """Like `optional`, for a whole number above 0."""
    if (value := optional(values, key, default)) <= 0:
        raise FileError(f"The model's {key} should be above 0, not {value}.")
    return value


def required_list(values: Mapping[str, Any], key: str, kind: type[T]) -> list[T]:
    """Like `required`, for a list whose items are all of one type."""
    items = required(values, key, list)
    if set(map(type, items)) - {kind}:
        raise FileError(f"Every item of the model's {key} should be {_KINDS[kind]}.")
    return items


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> None:
    """Refuse anything but a finite number from `low` to `high`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not low <= cast(float, value) <= high or abs(cast(float, value)) > 1e308:
        raise InputError(f"{name} must be a number {_span(low, high)}, not {reprlib.repr(value)}.")


def check_count(name: str, value: object, low: int = 0, high: float = math.inf) -> None:
    """Refuse anything but a whole number from `low` to `high`."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or not low <= cast(int, value) <= high:
        raise InputError(
            f"{name} must be a whole number {_span(low, high)}, not {reprlib.repr(value)}."
        )


def as_bytes(name: str, size: object) -> float:
    """A size in bytes, from a number or from text such as "4 GiB" or "500M". Units are powers of 1,024."""
    if not isinstance(size, str):
        check_number(name, size)
        return cast(float, size)
    parts = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([KMGT])i?)?B?\s*", size, re.IGNORECASE)
    if not parts:
        raise InputError(f'{name} must be a size such as "4 GiB" or "500M", not {size!r:.40}.')
    return float(parts[1]) * 1024 ** " KMGT".index((parts[2] or " ").upper())


def check_memory(what: str, nbytes: float, advice: str) -> None:
    """Refuse an allocation that is larger than this machine's memory, before it is tried."""
    if nbytes > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"{what} would take {nbytes / 2**30:,.1f} GiB, and this machine has "
            f"{memory / 2**30:,.1f} GiB. {advice}"
        )


def check_text(name: str, value: object) -> None:
    """Refuse anything but text that UTF-8 can hold."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be text, not {reprlib.repr(value)}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} holds a lone surrogate, U+{ord(value[error.start]):04X}, at character "
            f"{error.start}. That is half a character or a byte that was not UTF-8: remove it."
        ) from None


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} must be {wanted}, not {type(value).__name__}.")


def check_names(what: str, names: Iterable[object], known: Collection[str]) -> None:
    """Refuse a name that is not known, and say which one may have been meant."""
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise InputError(f"There is no {what} {name!r:.80}. {suggest(name, known)}")


def suggest(name: object, choices: Iterable[str]) -> str:
    """The sentence that follows "no such name": the nearest choice, or else all of them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    nearest = [c for c in by_lower_case if name and c.startswith(str(name).lower())] or nearest
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"Choose from: {some_of(list(by_lower_case.values()), 20)}."


class Named(Mapping[str, T]):
    """A read-only mapping whose error for an unknown key suggests the nearest known one."""

    def __init__(self, what: str, items: Mapping[str, T]) -> None:
        self._what, self._items = what, items

    def __getitem__(self, name: str) -> T:
        if name not in self._items:
            raise MissingKeyError(
                f"There is no {self._what} {name!r}. {suggest(name, self._items)}"
            )
        return self._items[name]

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<{len(self):,} of {self._what}: {some_of(list(self), 5)}>"


def one_or_many(given: object) -> list[Any]:
    """An argument that may be one item or several, as a list. Text is one item."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def some_of(names: Sequence[str], most: int = 12) -> str:
    """A list for a message, cut short if it is long."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _span(low: float, high: float) -> str:
    if low == -math.inf:
        return "that is finite" if high == math.inf else f"of at most {high}"
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"


def check_takes(
    who: str, function: Any, names: list[str], more: Mapping[str, Any] | None = None
) -> None:
    """Refuse a user's function that cannot be called with these arguments."""
    try:
        signature = inspect.signature(function)
    except (ValueError, TypeError):  # some of numpy's functions have none
        return
    try:
        signature.bind(*names, **more or {})
    except TypeError:
        raise InputError(f"{who} must take ({', '.join(names)}), and not {signature}.") from None
