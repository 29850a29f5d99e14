"""Reading tool calls, in the format that was derived from a template."""

from collections.abc import Iterator
from typing import Any

from llmlab.parsing.format import (
    CDATA,
    GAP,
    ID,
    INDEX,
    NAME,
    Calls,
    JsonKeys,
    Marker,
    Pairs,
    Region,
    Schemas,
    atoms,
    escaped,
)
from llmlab.parsing.reply import ToolCall
from llmlab.parsing.values import (
    JSON,
    LOOSE,
    Cursor,
    Malformed,
    Notation,
    compiled,
    property_of,
    read_value,
    typed,
    whole_value,
)

A_NAME = r"[\w.:/-]{1,200}"
A_KEY = r"""[^\n<>"'=(){}]{1,200}?"""


def read_calls(format: Calls, cursor: Cursor, tools: Schemas) -> Iterator[ToolCall]:
    """Yield each call of the run that opens at the cursor. Raises `Malformed` at the first fault."""
    _pass(cursor, format.opens)
    call = _call(format, cursor, tools)
    while _goes_on(format, cursor):
        yield call
        call = _call(format, cursor, tools)
    if cursor.peek(_filled(format.closes)) or _is_cut_short(cursor, format.closes):
        yield call  # one that lacks only the end of its closing tag is whole
    _pass(cursor, format.closes)


def _goes_on(format: Calls, cursor: Cursor) -> bool:
    """Step over the text between two calls. If each has tags of its own, the next is a new run."""
    between = format.between
    if not between or _squeezed(between.text) == _squeezed(format.closes.text + format.opens.text):
        return False
    return bool(cursor.take(_filled(between)))


def _call(format: Calls, cursor: Cursor, tools: Schemas) -> ToolCall:
    start = cursor.skip_space()
    if format.keys:
        id, name, arguments = _from_object(format.keys, read_value(cursor, depth=-1), start)
        return ToolCall(id, name, arguments, start, cursor.at)
    head = cursor.expect(_filled(format.head), f"a tool's name, as in {format.head},").groupdict()
    id, name = head.get("id") or "", head["name"]
    if format.pairs:
        arguments = dict(_pairs(format, format.pairs, cursor, tools.get(name)))
        return ToolCall(id, name, arguments, start, cursor.at)
    if not cursor.peek(r"\{"):
        cursor.fail("a JSON object of arguments")
    first = cursor.skip_space()
    arguments = read_value(cursor, JSON)
    return ToolCall(id, name, arguments, start, cursor.at, cursor.text[first : cursor.at])


def _from_object(keys: JsonKeys, call: Any, at: int) -> tuple[str, str, dict[str, Any]]:
    """The id, the name and the arguments of a call that is one JSON object, in any order of keys."""

    def get(path: tuple[str, ...]) -> Any:
        value = call
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    name, arguments, id = get(keys.name), get(keys.arguments), get(keys.id)
    if not (name and isinstance(name, str)):
        raise Malformed(at, f'the call should be a JSON object with a "{keys.name[-1]}"')
    if arguments is None and len(get(keys.name[:-1])) == 1:  # a tool that takes none
        arguments = {}
    if not isinstance(arguments, dict):
        has = "it is in quotes" if isinstance(arguments, str) else f"its keys are {list(call)[:6]}"
        raise Malformed(
            at, f'the call should have an object under "{keys.arguments[-1]}", but {has}'
        )
    return id if isinstance(id, str) else "", name, arguments


def _pairs(format: Calls, pairs: Pairs, cursor: Cursor, schema: Any) -> Iterator[tuple[str, Any]]:
    """Each argument's key and value, for a format that writes them one by one."""
    ending = "|".join(_filled(marker) for marker in (format.between, format.closes) if marker)
    before_key, opening = pairs.first, f"{pairs.text.opens.pattern}|{pairs.other.opens.pattern}"
    while not cursor.peek(ending or r"\Z"):
        # A cut "<" may be the start of the closing tag, or of another argument.
        if _is_cut_short(cursor, format.closes) and not _is_cut_short(cursor, before_key):
            return
        _pass(cursor, before_key)
        key = cursor.expect(rf"{A_KEY}(?=\s*(?:{opening}))", "an argument's name")[0]
        if pairs.quote:
            yield key, _in_notation(pairs, cursor, ending)
        else:
            yield key, _in_tags(pairs, cursor, property_of(schema, key), schema)
        before_key = pairs.next


def _in_tags(pairs: Pairs, cursor: Cursor, schema: Any, root: Any) -> Any:
    """A value between tags. Some formats' tags say if it is a string; otherwise the schema does."""
    is_text = pairs.text == pairs.other or cursor.peek(pairs.text.opens.pattern)
    region = pairs.text if is_text else pairs.other
    _pass(cursor, region.opens)
    if pairs.has_cdata and cursor.take(CDATA.opens.pattern):
        text = cursor.until(CDATA.closes.pattern, CDATA.closes.text)
        _pass(cursor, region.closes)
        return text
    start = cursor.at
    text = _without_padding(cursor.until(region.closes.pattern, str(region.closes)), region)
    _check_closed(pairs, text, start, root, region)
    if pairs.text == pairs.other:
        return typed(text, schema, root)
    try:
        return text if is_text else whole_value(text, LOOSE)
    except Malformed as fault:
        raise Malformed(start + fault.at, str(fault)) from None


def _check_closed(pairs: Pairs, text: str, start: int, root: Any, region: Region) -> None:
    """A value that holds the start of one of the tool's arguments has lost its closing tag."""
    listed = root.get("properties") if isinstance(root, dict) else None
    opening = rf"{pairs.next.pattern}{GAP}({A_KEY}){GAP}{pairs.text.opens.pattern}"
    for found in (
        compiled(opening).finditer(text) if pairs.next and isinstance(listed, dict) else ()
    ):
        if listed and found[1] in listed:
            why = f"{region.closes} should come before the argument {found[1]}"
            raise Malformed(start + found.start(), why)


def _without_padding(text: str, region: Region) -> str:
    """Take off the white space that the template puts around a value, and keep the value's own."""
    opens, closes = region.opens.text, region.closes.text
    text = text.removeprefix(opens[len(opens.rstrip()) :])
    return text.removesuffix(closes[: len(closes) - len(closes.lstrip())])


def _in_notation(pairs: Pairs, cursor: Cursor, ending: str) -> Any:
    """A value as Python or Gemma 4 writes it."""
    _pass(cursor, pairs.other.opens)
    quote = escaped(pairs.quote)
    if len(pairs.quote) > 1:
        return read_value(cursor, Notation(True, ((pairs.quote, pairs.quote),)), 1)
    if pairs.escapes or not cursor.take(quote):
        return read_value(cursor, LOOSE, 1)
    # This template does not escape a quote in a string, so only what follows one shows the end.
    next_key = rf"{pairs.next.pattern}{GAP}{A_NAME}{GAP}{pairs.other.opens.pattern}"
    return cursor.until(rf"{quote}(?={GAP}(?:{next_key}|{ending}))", "a closing quote")


def _pass(cursor: Cursor, marker: Marker) -> None:
    """Step over a marker. If it is not there, the fault is at the first piece of it that is missing."""
    if not marker or cursor.take(_filled(marker)):
        return
    pieces = atoms(str(marker))
    while len(pieces) > 1 and cursor.take(escaped(pieces[0].strip())):
        del pieces[0]
    cursor.fail("".join(pieces))


def _is_cut_short(cursor: Cursor, marker: Marker) -> bool:
    """Whether all that is left is the start of this marker."""
    if not (rest := cursor.text[cursor.at : cursor.at + 200]).strip():
        return True
    found = compiled(rf"\s*{_filled(marker)}").match(rest, partial=True)
    return len(rest) < 200 and bool(found and found.partial)


def _filled(marker: Marker) -> str:
    """A marker's pattern, with a group for each part that varies."""
    pattern = marker.pattern.replace(NAME, f"(?P<name>{A_NAME})").replace(INDEX, "[0-9]+")
    return pattern.replace(ID, f"(?P<id>{A_NAME})")


def _squeezed(text: str) -> str:
    return "".join(text.split())
