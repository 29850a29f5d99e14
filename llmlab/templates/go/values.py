"""Go's values as a template sees them, and Go's ways to print them.

Text is `str`, a slice is `list`, a map is `dict`, and nil is None. Printing joins the pieces with
`joined`, so that each keeps its origin.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from llmlab.templates.traced import joined, rewritten

_VERB = re.compile(r"%([-+# 0]*\d*(?:\.\d+)?)(.?)", re.DOTALL)


@dataclass
class Struct:
    """A record with fixed fields."""

    name: str  # of its type
    fields: dict[str, Any]
    keys: tuple[str, ...] = ()  # each field's name in JSON. One that ends in ? is left out if empty


class NilSlice(list[Any]):
    """An empty slice that was never made. JSON writes it as null."""


class JsonList(list[Any]):
    """A slice whose type prints itself as JSON. An empty one is nil."""


class JsonMap(dict[str, Any]):
    """A map whose type prints itself as JSON."""


class NilMap(JsonMap):
    """One that was never made. It prints as {}, but inside other JSON it is null."""


class Types(list[Any]):
    """A schema's types. One alone is written as itself, and not as a list."""


@dataclass
class Ordered:
    """A map that keeps its order in JSON. A template cannot look inside."""

    items: dict[str, Any]


def from_json(value: Any) -> Any:
    """As Go reads JSON that has no declared type: every number is a float."""
    if isinstance(value, dict):
        return {key: from_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(from_json, value))
    return float(value) if type(value) is int else value


def type_name(value: Any) -> str:
    names = {bool: "bool", int: "int", float: "float64", str: "string", list: "slice", dict: "map"}
    found = (name for kind, name in names.items() if isinstance(value, kind))
    return value.name if isinstance(value, Struct) else next(found, "nil")


def as_text(value: Any) -> str:
    """What Go's %v prints."""
    match value:
        case str():
            return value
        case NilMap():
            return "{}"
        case JsonList() | JsonMap():
            return as_json(value)
        case Types() if len(value) < 2:
            return joined(value)
        case list():
            return _listed("[", map(as_text, value), " ", "]")
        case dict():
            pairs = (joined([key, ":", as_text(value[key])]) for key in sorted(value))
            return _listed("map[", pairs, " ", "]")
        case Struct():
            return _listed("{", map(as_text, value.fields.values()), " ", "}")
        case float():
            return _float(value, plain=range(-4, 6))
    return "<nil>" if value is None else str(value).lower()


def as_json(value: Any) -> str:
    """Go's JSON has no spaces, sorts a map's keys, and escapes <, > and &."""
    match value:
        case str():
            return joined(['"', rewritten(value, _escaped), '"'])
        case NilSlice() | NilMap() | JsonList() | None if not value:
            return "null"
        case Types() if len(value) == 1:
            return as_json(value[0])
        case list():
            return _listed("[", map(as_json, value), ",", "]")
        case dict():
            return as_json(Ordered({key: value[key] for key in sorted(value)}))
        case Ordered():
            pairs = (joined([as_json(k), ":", as_json(item)]) for k, item in value.items.items())
            return _listed("{", pairs, ",", "}")
        case Struct():
            named = zip(value.keys or value.fields, value.fields.values(), strict=True)
            kept = {k.rstrip("?"): v for k, v in named if not (k[-1] == "?" and _is_unset(v))}
            return as_json(Ordered(kept))
        case float():
            return _float(value, plain=range(-6, 21)).replace("e-0", "e-")
    return as_text(value)


def printf(pattern: str, *values: Any) -> str:
    left, pieces, at = list(values), [], 0
    for found in _VERB.finditer(pattern):
        flags, verb = found.groups()
        if verb != "%" and not left:
            written = f"%!{verb}(MISSING)"
        else:
            written = "%" if verb == "%" else _formatted(flags, verb, left.pop(0))
        pieces += [pattern[at : found.start()], written]
        at = found.end()
    extra = _listed("%!(EXTRA ", map(_typed, left), ", ", ")") if left else ""
    return joined([*pieces, pattern[at:], extra])


def _formatted(flags: str, verb: str, value: Any) -> str:
    is_text = isinstance(value, str | list | dict | Struct)
    if verb == "v" or (verb == "s" and is_text) or (verb == "t" and isinstance(value, bool)):
        return f"%{flags}s" % as_text(value) if flags else as_text(value)
    if verb == "q" and isinstance(value, list):
        return _listed("[", (_formatted(flags, verb, item) for item in value), " ", "]")
    if verb == "q" and isinstance(value, str):
        return joined(
            ['"', rewritten(value, lambda s: json.dumps(s, ensure_ascii=False)[1:-1]), '"']
        )
    if verb and verb in {int: "dxXoc", float: "efg"}.get(type(value), ""):
        return str(f"%{flags}{verb}" % value)
    return joined([f"%!{verb}(", _typed(value), ")"])


def _typed(value: Any) -> str:
    return "<nil>" if value is None else joined([type_name(value), "=", as_text(value)])


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


def _escaped(text: str) -> str:
    plain = json.dumps(text, ensure_ascii=False)[1:-1]
    return re.sub("[<>&\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", plain)


def _float(number: float, plain: range) -> str:
    """The fewest digits that give the number back, with an exponent if it is very small or large."""
    digits = Decimal(repr(number)).normalize()
    if not number or digits.adjusted() in plain:
        return f"{digits:f}"
    return re.sub(r"(?<=e[+-])(?=\d$)", "0", f"{digits:e}")


def _listed(opens: str, items: Iterable[str], between: str, closes: str) -> str:
    return joined([opens, *[part for item in items for part in (between, item)][1:], closes])
