"""A `response_template`: the reply format that a Hugging Face model's makers declare beside its template.

It names regions by their opening and closing text, and says how to read each. Where a model has
one, it overrules what was derived from the chat template.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import regex

from llmlab.checks import some_of
from llmlab.parsing.calls import A_NAME
from llmlab.parsing.format import NONE, Marker, Region, ReplyFormat, Schemas, escaped
from llmlab.parsing.reply import ToolCall
from llmlab.parsing.values import (
    LOOSE,
    Cursor,
    Malformed,
    Notation,
    compiled,
    items,
    property_of,
    read_value,
    search,
    typed,
    whole_value,
)

RESPONSE_TEMPLATE_KEY = "llmlab.response_template"  # in a converted file, as JSON text
_THOUGHTS = ("thinking", "reasoning_content", "reasoning")
_READERS = ("text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list")
_MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError, RecursionError, regex.error)

Spec = Mapping[str, Any]


@lru_cache(maxsize=16)
def with_declared(format: ReplyFormat, declared: str) -> ReplyFormat:
    """`format`, overruled by a response_template in JSON. One that cannot be used is named in `notes`."""
    try:
        return _overruled(format, json.loads(declared))
    except _MISSHAPEN as error:
        note = f"The model's response_template cannot be used ({error!s:.100}), so it is ignored."
        return replace(format, notes=(*format.notes, note))


def _overruled(format: ReplyFormat, template: Spec) -> ReplyFormat:
    if template.get("version", 1) != 1:
        raise ValueError("only version 1 is known")
    fields = dict(template["fields"])
    if spec := next((fields.pop(name) for name in _THOUGHTS if name in fields), None):
        old = format.thought or Region()
        opens, closes = _marker(spec, "open", old.opens), _marker(spec, "close", old.closes)
        if not (opens and closes):
            raise ValueError("its reasoning has no opening or no closing marker")
        format = replace(format, thought=Region(opens, closes, bool(spec.get("repeats"))))
    if spec := fields.pop("content", None):
        # Its closing marker is often the turn's, which `ends` has already.
        format = replace(format, content=Region(_marker(spec, "open"), _marker(spec, "close")))
    notes = format.notes
    if spec := fields.pop("tool_calls", None):
        if spec.get("content", "text") not in _READERS or not (trigger := _marker(spec, "open")):
            raise ValueError("its tool_calls have no opening marker, or an unknown kind of content")
        format = replace(format, declared_calls=Declared(trigger, _marker(spec, "close"), spec))
        notes = tuple(note for note in notes if "call" not in note)
    if fields:
        notes += (f"The response_template's {some_of(list(fields))} stay in the content.",)
    return replace(format, notes=notes)


def _marker(spec: Spec, side: str, derived: Marker = NONE) -> Marker:
    """A region's opening or closing marker, which is given as text, a list of texts, or a pattern."""
    if pattern := spec.get(f"{side}_pattern"):
        compiled(pattern)  # which raises if it is not valid
        return Marker(derived.text or regex.sub(r"\\(\W)", r"\1", pattern), f"(?:{pattern})")
    texts = [spec[side]] if isinstance(spec.get(side), str) else spec.get(side) or []
    pattern = "|".join(map(escaped, sorted(texts, key=len, reverse=True)))
    return Marker(texts[0], f"(?:{pattern})") if pattern else NONE


@dataclass(frozen=True, eq=False)
class Declared:
    """The region of a response_template that holds tool calls."""

    trigger: Marker
    closes: Marker
    spec: Spec

    def read(self, cursor: Cursor, tools: Schemas) -> Iterator[ToolCall]:
        opened = search(self.trigger.pattern, cursor.text, cursor.at)
        assert opened is not None
        # An engine may have stopped on the closing marker, and left it out.
        closed = search(rf"{self.closes.pattern or '(?!)'}|\Z", cursor.text, start := opened.end())
        assert closed is not None
        cursor.at, groups = closed.end(), opened.groupdict() | closed.groupdict()
        try:
            calls = self._calls(cursor.text[start : closed.start()], groups, tools)
        except Malformed as fault:
            raise Malformed(start + fault.at, str(fault)) from None
        except _MISSHAPEN as error:
            raise Malformed(
                start, f"it does not fit the response_template ({error!r:.80})"
            ) from None
        yield from (replace(call, start=start, end=closed.start()) for call in calls)

    def _calls(self, text: str, groups: Spec, tools: Schemas) -> list[ToolCall]:
        kind, transform = self.spec.get("content", "text"), self.spec.get("transform")
        value = _content(text, kind, self.spec.get("content_args", {}))
        if transform and self.spec.get("transform_each"):
            value = [_transformed(transform, {**groups, **item}) for item in value]
        elif transform:
            value = _transformed(transform, {**groups, "content": value})
        calls = []
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call)
            name, arguments = str(function["name"]), dict(function.get("arguments") or {})
            for key, item in arguments.items():
                if isinstance(item, str) and (schema := property_of(tools.get(name), key)):
                    arguments[key] = typed(item, schema, tools[name])
            calls.append(ToolCall(str(call.get("id") or ""), name, arguments))
        return calls


def _content(text: str, kind: str, options: Spec) -> Any:
    """A region's text, read as one of the kinds that a response_template can name."""
    match kind:
        case "json":
            quotes = tuple(map(tuple, options.get("string_delims", ())))
            try:
                return whole_value(text, Notation(bool(options.get("unquoted_keys")), quotes))
            except Malformed:
                if not options.get("allow_non_json"):
                    raise
        case "xml-inline":
            return _tagged_values(text, options)
        case "kv-lines":
            lines = text.split(options.get("line_sep", "\n"))
            pairs = (line.partition(options.get("kv_sep", ":")) for line in lines)
            reader = options.get("value_parser")
            return {key.strip(): _value(rest.strip(), reader) for key, mark, rest in pairs if mark}
        case "python-call-list":
            return _python_calls(Cursor(text))
        case "int" | "float":
            return whole_value(text)
        case "bool":
            return text.strip().lower() in ("true", "1")
    return text.strip() if options.get("strip", True) else text


def _value(text: str, reader: Spec | None) -> Any:
    return _content(text, reader.get("name", "text"), reader.get("args", {})) if reader else text


def _tagged_values(text: str, options: Spec) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    choice, at = options.get("value_parser_by") or {}, 0
    while at < len(text) and (found := search(options["tag_pattern"], text, at)):
        parts, at = found.groupdict(), max(found.end(), at + 1)
        reader = choice.get("parsers", {}).get(parts.get(choice.get("group", "")))
        value = _value(parts.get("value") or "", reader or options.get("value_parser"))
        values.setdefault(parts["key"], []).append(value)
    merges = options.get("merge_duplicates")
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _python_calls(cursor: Cursor) -> list[dict[str, Any]]:
    """Calls such as [f(a=1), g()]."""
    cursor.expect(r"\[", "[")
    calls = []
    for _ in items(cursor, "]", LOOSE):
        name, arguments = cursor.expect(rf"({A_NAME})\s*\(", "a call")[1], {}
        for _ in items(cursor, ")", LOOSE):
            key = cursor.expect(rf"({A_NAME})\s*=", "a keyword")[1]
            arguments[key] = read_value(cursor, LOOSE, 1)
        calls.append({"name": name, "arguments": arguments})
    cursor.expect(r"\Z", "the end of the calls")
    return calls


def _transformed(shape: Any, known: Spec) -> Any:
    """A copy of `shape`, with each placeholder such as "{content.name}" replaced by its value."""
    if isinstance(shape, dict):
        return {key: _transformed(item, known) for key, item in shape.items()}
    if isinstance(shape, list):
        return [_transformed(item, known) for item in shape]
    if not (isinstance(shape, str) and regex.fullmatch(r"\{[\w.]+\}", shape)):
        return shape
    value: Any = known
    for key in shape[1:-1].split("."):
        value = value[key]
    return value
