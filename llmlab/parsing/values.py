"""Reading one value out of a reply: JSON, or the looser notations that some formats use."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import regex

from llmlab.errors import InputError

MAX_NESTING = 64
PATTERN_SECONDS = 5  # a response_template's patterns come in a downloaded file, and may be slow
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_JSON_STRING = r'"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+'  # less its last quote
_CONSTANTS = {"true": True, "false": False, "null": None}
_PYTHONS = {"True": True, "False": False, "None": None}
_ESCAPE = regex.compile(r"\\(?:(?|x([0-9a-f]{2})|u([0-9a-fA-F]{4})|U(000[0-9a-f]{5}))|(.))")
_ESCAPES = dict(zip("bfnrt\\/'\"", "\b\f\n\r\t\\/'\"", strict=True))
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number"}
_TYPES |= {str: "string", type(None): "null"}

compiled = lru_cache(maxsize=512)(lambda pattern: regex.compile(pattern, regex.DOTALL))
_SPACE = compiled(r"\s*+")


class Malformed(Exception):
    """The text is not what the format needs. The parser turns this into a `Problem`."""

    def __init__(self, at: int, message: str) -> None:
        super().__init__(message)
        self.at = at


def search(pattern: str, text: str, at: int, partial: bool = False) -> "regex.Match[str] | None":
    try:
        return compiled(pattern).search(text, at, partial=partial, timeout=PATTERN_SECONDS)
    except TimeoutError:
        raise InputError(
            f"A pattern in the model's response_template took over {PATTERN_SECONDS} s. Remove it."
        ) from None


@dataclass
class Cursor:
    """A place in a text, which moves on as the text is read. It skips white space before each item."""

    text: str
    at: int = 0

    def skip_space(self) -> int:
        self.at = self._after_space()
        return self.at

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.at)
        return space.end() if space else self.at

    def peek(self, pattern: str) -> "regex.Match[str] | None":
        return compiled(pattern).match(self.text, self._after_space())

    def take(self, pattern: str) -> "regex.Match[str] | None":
        if found := self.peek(pattern):
            self.at = found.end()
        return found

    def expect(self, pattern: str, wanted: str) -> "regex.Match[str]":
        return self.take(pattern) or self.fail(wanted)

    def until(self, pattern: str, wanted: str) -> str:
        """The text up to the pattern. The cursor moves past both."""
        found = compiled(pattern).search(self.text, start := self.at)
        self.at = found.end() if found else len(self.text)
        return self.text[start : found.start()] if found else self.fail(wanted)

    def fail(self, wanted: str) -> NoReturn:
        there = self.text[self.skip_space() : self.at + 20]
        instead = f"the reply has {there!r}" if there else "the reply ends"
        raise Malformed(self.at, f"{wanted} should come here, but {instead}")


@dataclass(frozen=True)
class Notation:
    """JSON or, if `is_loose`, also Python's strings and constants, bare keys and a last comma."""

    is_loose: bool = False
    # More ways to open and close a string, with no escapes.
    quotes: tuple[tuple[str, str], ...] = ()


JSON, LOOSE = Notation(), Notation(is_loose=True)


def read_value(cursor: Cursor, notation: Notation = JSON, depth: int = 0) -> Any:
    """Read one value, by recursive descent."""
    if (text := _string(cursor, notation)) is not None:
        return text
    if cursor.peek(r"[\[{]") and depth > MAX_NESTING:
        raise Malformed(cursor.at, f"the arguments are nested more than {MAX_NESTING} deep")
    if cursor.take(r"\["):
        return [read_value(cursor, notation, depth + 1) for _ in items(cursor, "]", notation)]
    if cursor.take(r"\{"):
        return {
            _key(cursor, notation): read_value(cursor, notation, depth + 1)
            for _ in items(cursor, "}", notation)
        }
    if number := cursor.take(_NUMBER):
        if len(number[0]) > 300 or not math.isfinite(float(number[0])):
            raise Malformed(number.start(), "this number is too long or too large")
        return json.loads(number[0])
    constants = _CONSTANTS | _PYTHONS if notation.is_loose else _CONSTANTS
    return constants[cursor.expect(rf"(?:{'|'.join(constants)})\b", "a value")[0]]


def items(cursor: Cursor, bracket: str, notation: Notation) -> Iterator[None]:
    """Yields before each item of a list or an object, and reads the commas and the closing bracket."""
    closing = "\\" + bracket
    if cursor.take(closing):
        return
    while True:
        yield
        if cursor.take(rf",?\s*{closing}" if notation.is_loose else closing):
            return
        cursor.expect(",", f"a comma or {bracket}")


def _key(cursor: Cursor, notation: Notation) -> str:
    key = _string(cursor, notation)
    if key is None and not notation.is_loose:
        cursor.fail("a key in double quotes")
    if key is None:
        key = cursor.expect(r"[^:{}\[\],]+", "a key")[0].rstrip()
    cursor.expect(":", "a colon")
    return key


def _string(cursor: Cursor, notation: Notation) -> str | None:
    """The string that comes next, or None if something else does."""
    for opens, closes in notation.quotes:
        if cursor.take(regex.escape(opens)):
            return cursor.until(regex.escape(closes), closes)
    start = cursor.skip_space()
    if notation.is_loose and (quote := cursor.take("['\"]")):
        body = cursor.until(rf"\G(?:[^\\{quote[0]}]++|\\.)*+\K{quote[0]}", "a closing quote")
        text = _ESCAPE.sub(lambda e: chr(int(e[1], 16)) if e[1] else _ESCAPES.get(e[2], e[0]), body)
    elif cursor.take(_JSON_STRING):
        if not cursor.text.startswith('"', cursor.at):
            cause = "has an unescaped line break or a bad escape" * (cursor.at < len(cursor.text))
            raise Malformed(cursor.at, f"a string {cause or 'is not closed'}")
        cursor.at += 1
        text = json.loads(cursor.text[start : cursor.at])
    else:
        return None
    try:  # two escapes may make one character
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise Malformed(start, "this string escapes half of a character") from None


def whole_value(text: str, notation: Notation = JSON) -> Any:
    """The one value that `text` holds."""
    value = read_value(cursor := Cursor(text), notation)
    cursor.expect(r"\Z", "the value's end")
    return value


def typed(text: str, schema: Any, root: Any) -> Any:
    """A value that was written with no quotes. Only its schema tells the number 7 from the text "7"."""
    allowed = types_of(schema, root)
    is_listed = isinstance(schema, Mapping) and text in _listed(schema, "enum")
    if allowed != {"string"} and not is_listed:
        with suppress(Malformed):
            value = whole_value(text, LOOSE if allowed else JSON)
            kind = _TYPES[type(value)]
            fits = kind in allowed or (kind == "integer" and "number" in allowed)
            if kind != "string" and (fits or "string" not in allowed):
                return value
    return text


def types_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a schema names. It is empty if the schema names none."""
    found, waiting, seen = set[str](), [schema], set[int]()
    while waiting:
        part = waiting.pop()
        if not isinstance(part, Mapping) or id(part) in seen:  # references may go round in a circle
            continue
        seen.add(id(part))
        if named := part.get("type"):
            found |= set(map(str, named if isinstance(named, list | tuple) else [named]))
            found |= {"null"} if part.get("nullable") else set()
            continue
        values = [part["const"]] if "const" in part else _listed(part, "enum")
        found |= {_TYPES.get(type(value), "array") for value in values}
        waiting += [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(part, key)]
        waiting.append(referred(part, root))
    return found


def referred(schema: Mapping[str, Any], root: Any) -> Any:
    """The part of `root` that the schema's $ref points to, or None."""
    pointer, *keys = str(schema.get("$ref")).split("/")
    for key in keys:
        key = key.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, Mapping) else None
    return root if pointer == "#" else None


def property_of(schema: Any, key: str) -> Any:
    """The schema of one of a tool's parameters, or None."""
    if not isinstance(schema, Mapping):
        return None
    properties = schema.get("properties")
    is_listed = isinstance(properties, Mapping) and key in properties
    return schema["properties"][key] if is_listed else schema.get("additionalProperties")


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    return list(schema[key]) if isinstance(schema.get(key), list | tuple) else []
