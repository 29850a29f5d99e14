"""A grammar for tool calls: the template's own format, with each tool's schema for its arguments.

For a tool `f` with one required string `city`, in a format of tags, the rules are in effect:

    call:    "<function=f>" nothing
    nothing: "<parameter=" "city" ">" text written     (no argument has been written yet)
    written: ""                                         (`city` has, so the arguments may end)
    text:    anything, up to "</parameter>"
"""

import json
import re
from functools import cached_property
from typing import Any

from llmlab.constraints.schema import ANNOTATIONS, as_lark
from llmlab.parsing.format import (
    GAP,
    ID,
    INDEX,
    NAME,
    NONE,
    Calls,
    Marker,
    Pairs,
    Region,
    Schemas,
    escaped,
    gap,
)
from llmlab.parsing.values import referred, types_of

ANYTHING = "(?s:.*)"
MOST_IN_ANY_ORDER = 4  # n arguments in any order take 2**n rules
LONG = 16  # characters. To rule a marker out all along a longer counted string is too slow
MOST_COUNTED = 255  # characters. To count more of them beside a closing marker fails in llguidance
_TYPES = {"string", "number", "boolean", "null", "array", "object"}
_PYTHON = Pairs(NONE, NONE, Region(), Region(Marker.of(": ")), "'", escapes=True, bare_keys=True)
_PYTHONS = {"boolean": '"True" | "False"', "null": '"None"'}
# The keywords that we enforce ourselves, where a value is not written as JSON.
_ENFORCED = {"type", "enum", "const", "pattern", "minLength", "maxLength", "items", "minItems"}
_ENFORCED |= {"maxItems", "properties", "required", "additionalProperties"}


class Lark:
    """The lines of a grammar in Lark notation. Names in capitals are regular expressions."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.notes: list[str] = []  # what it does not enforce
        self._count = 0

    def text(self, start: str) -> str:
        # Without this option, llguidance allows only one way to cut a fixed text into tokens.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self.lines])

    def new_name(self, letter: str = "r") -> str:
        self._count += 1
        return f"{letter}{self._count}"

    def define(self, body: str, name: str = "") -> str:
        name = name or self.new_name()
        self.lines.append(f"{name}: {body}")
        return name

    def terminal(self, body: str) -> str:
        return self.define(body, self.new_name("T"))

    def shortest(self, body: str) -> str:
        """A regular expression that ends at its first match, where any other would run on."""
        name = self.new_name()
        self.define(self.terminal(body), f"{name}[lazy]")
        return name


def word(marker: Marker, name: str = "", then: str = "") -> str:
    """A marker in Lark, with any white space before it. `then` is a pattern to follow it."""
    pattern = marker.pattern.replace(NAME, escaped(name)).replace(INDEX, "[0-9]{1,4}")
    pattern = pattern.replace(ID, "[A-Za-z0-9]{9}")  # the only ids that Mistral's templates take
    return f"/{gap('.', marker.text)}{pattern}{then}/" if marker else f"/{then}/" * bool(then)


def calls_rule(lark: Lark, calls: Calls, tools: Schemas, is_parallel: bool) -> str:
    """The rule for a run of calls to these tools."""
    choices = []
    for name, schema in tools.items():
        if calls.pairs:
            arguments = _Arguments(lark, calls.pairs, name, schema).rule()
            choices.append(f"{word(calls.head, name)} {arguments}")
        else:
            arguments = lark.define(as_lark(_in_either_order(schema), schema))
            choices.append(f"{word(calls.head, name, GAP)} {arguments} {word(calls.tail)}")
    call = lark.define(" | ".join(choices))

    def before_call(marker: Marker) -> str:
        return word(marker, then=gap(marker.text, calls.head.text) if marker else "")

    more = f"({before_call(calls.between)} {call})*" if calls.between and is_parallel else ""
    return lark.define(f"{before_call(calls.opens)} {call} {more} {word(calls.closes, then=GAP)}")


def _in_either_order(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance wants the schema's order of properties, and llama.cpp the required first. Allow both."""
    listed, required = schema.get("properties", {}), schema.get("required", [])
    names = sorted(listed, key=lambda name: name not in required)
    if names == list(listed):
        return schema
    return {"anyOf": [schema, schema | {"properties": {name: listed[name] for name in names}}]}


class _Arguments:
    """The rules for one tool's arguments, in a format that writes them one by one."""

    def __init__(self, lark: Lark, pairs: Pairs, tool: str, root: Any) -> None:
        self._lark, self._pairs, self._tool, self._root = lark, pairs, tool, root
        self._values: dict[str, str] = {}  # the rule for each schema, since one may hold itself

    def rule(self) -> str:
        pairs = self._pairs
        first, later = (word(m, then=gap(m.text, "x") * bool(m)) for m in (pairs.first, pairs.next))
        return self._members(self._resolved(self._root), first, later)

    def _members(self, schema: dict[str, Any], first: str, later: str) -> str:
        """Keys and values. Each rule stands for the keys that have been written so far."""
        self._note_unenforced(schema)
        listed, required = dict(schema.get("properties", {})), schema.get("required", [])
        listed |= {key: {} for key in required if key not in listed}
        keys = {key: self._key(escaped(key)) for key, each in listed.items() if each is not False}
        members = {key: f"{name} {self._value(listed[key])}" for key, name in keys.items()}
        if (others := schema.get("additionalProperties", True)) is not False:
            name = " & ~".join([self._key(r"[\w.-]{1,64}"), *keys.values()])
            members[""] = f"{self._lark.terminal(name)} {self._value(others)}"
        if len(required) > MOST_IN_ANY_ORDER:  # then those come in their order, and others anywhere
            optional = " | ".join(each for key, each in members.items() if key not in required)
            optional = optional and self._lark.define(optional)
            before, after = (
                (f"({optional} {later})*", f"({later} {optional})*") if optional else ("", "")
            )
            in_order = f" {after} {later} ".join(members[key] for key in required if key in members)
            return self._lark.define(f"{first} {before} {in_order} {after}")
        counted = set(keys if len(keys) <= MOST_IN_ANY_ORDER else required)

        start = self._lark.new_name()
        names: dict[frozenset[str], str] = {}
        waiting = [(start, frozenset[str](), first)]
        while waiting:
            name, written, before = waiting.pop()
            choices = ['""'] if written >= {*required} else []
            for key, member in members.items():
                if key not in written:
                    then = written | ({key} & counted)
                    if then not in names:
                        names[then] = self._lark.new_name()
                        waiting.append((names[then], then, later))
                    choices.append(f"{before} {member} {names[then]}")
            self._lark.define(" | ".join(choices), name)
        return start

    def _key(self, pattern: str) -> str:
        return f"/'{pattern}'|\"{pattern}\"/" if self._pairs is _PYTHON else f"/{pattern}/"

    def _value(self, schema: Any) -> str:
        """An argument's value, with the markers around it."""
        pairs = self._pairs
        return f"{word(pairs.other.opens, then=GAP) * bool(pairs.quote)} {self._bare(schema)}"

    def _bare(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._values:
            name = self._values[key] = self._lark.new_name()
            self._lark.define(" | ".join(self._choices(self._resolved(schema))), name)
        return self._values[key]

    def _choices(self, schema: dict[str, Any]) -> list[str]:
        pairs, root = self._pairs, self._root
        if union := schema.get("anyOf") or schema.get("oneOf"):
            shared = {k: v for k, v in schema.items() if k not in ("anyOf", "oneOf")}
            return [self._bare(_merged(shared, self._resolved(each))) for each in union]
        types = types_of(schema, root) or set(_TYPES)
        if listed := types_of({k: schema[k] for k in schema.keys() & {"enum", "const"}}, root):
            types = listed
        choices = [self._string(schema)] if "string" in types else []
        if len(pairs.quote) == 1 and choices:  # Python's other quote, which can hold anything
            choices.append(self._lark.define(as_lark(schema | {"type": "string"}, root)))
        containers = (
            types & {"array", "object"} if pairs.bare_keys or pairs.prints_python else set()
        )
        if pairs.bare_keys and containers and listed:
            self._note("enum")
        if pairs.bare_keys and "array" in types:
            choices.append(self._list(schema))
        if pairs.bare_keys and "object" in types:
            choices.append(f'"{{" {self._members(schema, "", f"/{GAP},{GAP}/")} /{GAP}\\}}/')
        values = []  # those that stand between the tags of a value that is no string
        if containers and pairs.prints_python:
            values.append(self._in_python._bare(schema | {"type": sorted(containers)}))
        if others := sorted(types - containers - {"string"}):
            values.append(self._lark.define(as_lark(schema | {"type": others}, root)))
            values += [_PYTHONS[type] for type in others if type in _PYTHONS and not listed]
        opens = word(pairs.other.opens, then=GAP)
        closes = word(Marker(" ", pairs.other.closes.pattern))
        return choices + [
            value if pairs.quote else f"{opens} ({value}) {closes}" for value in values
        ]

    @cached_property
    def _in_python(self) -> "_Arguments":
        return _Arguments(self._lark, _PYTHON, self._tool, self._root)

    def _list(self, schema: dict[str, Any]) -> str:
        self._note_unenforced(schema)
        item, least = self._bare(schema.get("items", {})), schema.get("minItems", 0)
        if (most := schema.get("maxItems")) == 0 or schema.get("items") is False:
            return f'"[" /{GAP}\\]/'
        times = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = f"(/{GAP},{GAP}/ {item}){times}" if most != 1 else ""
        return f'"[" ({item} {more}){"?" * (not least)} /{GAP}\\]/'

    def _string(self, schema: dict[str, Any]) -> str:
        """Text as it is, with no escapes. So it can hold anything but its own closing marker."""
        self._note_unenforced(schema)
        pairs, text = self._pairs, self._pairs.text
        closer = escaped(pairs.quote) or text.closes.pattern
        for keyword in ("minLength", "maxLength"):
            if schema.get(keyword, 0) > MOST_COUNTED and len(pairs.quote) != 1:
                self._note(f"a {keyword} over {MOST_COUNTED}")
                schema = {key: value for key, value in schema.items() if key != keyword}
        limits = _string_limits(schema)
        if len(pairs.quote) == 1:
            plain = f"/[^{closer}\\\\]*/" if pairs.escapes else f"/[^{closer}]*/"
            return self._lark.terminal(f"/{closer}/ ({' & '.join([plain, *limits])}) /{closer}/")
        # The first closing marker ends it. So one may not come where the string cannot end.
        is_long = schema.get("maxLength", 0) > LONG or re.search(
            r"\{\d*,?\d\d", schema.get("pattern", "")
        )
        early = f"(?s:.{{0,{min(schema.get('minLength', 0), LONG)}}})" if is_long else ANYTHING
        body = self._lark.terminal(
            " & ".join([f"/{ANYTHING}/", *limits, f"~/{early}({closer}){ANYTHING}/"])
        )
        if pairs.quote:
            return self._lark.shortest(f"/{closer}/ {body} /{closer}/")
        # The white space that the template puts around a value is no part of it.
        opens, closes = text.opens.text, text.closes.text
        pads = (opens[len(opens.rstrip()) :], closes[: len(closes) - len(closes.lstrip())])
        before, after = (json.dumps(pad) if pad and limits else "" for pad in pads)
        return f"{word(text.opens)} {self._lark.shortest(f'{before} {body} {after} /{closer}/')}"

    def _resolved(self, schema: Any) -> dict[str, Any]:
        for _ in range(8):  # references may go round in a circle
            if isinstance(schema, dict) and "$ref" in schema:
                target = referred(schema, self._root)
                own = {key: value for key, value in schema.items() if key != "$ref"}
                schema = target | own if isinstance(target, dict) else own
        return schema if isinstance(schema, dict) else {}

    def _note_unenforced(self, schema: dict[str, Any]) -> None:
        others = schema.keys() - _ENFORCED - ANNOTATIONS
        for keyword in sorted(others & _RESTRICTING):
            self._note(keyword)

    def _note(self, keyword: str) -> None:
        self._lark.notes.append(
            f"In this template's calls, {keyword} is not enforced for {self._tool}."
        )


def _merged(outer: dict[str, Any], choice: dict[str, Any]) -> dict[str, Any]:
    """One choice of an anyOf, with what the schema around it asks of every choice."""
    both = outer | choice
    if "required" in both:
        both["required"] = list(
            dict.fromkeys(outer.get("required", []) + choice.get("required", []))
        )
    if "properties" in both:
        both["properties"] = outer.get("properties", {}) | choice.get("properties", {})
    return both


_RESTRICTING = {"format", "allOf", "anyOf", "oneOf", "prefixItems", "patternProperties"}
_RESTRICTING |= {"minProperties", "maxProperties"}


def _string_limits(schema: dict[str, Any]) -> list[str]:
    """A regular expression for each thing that the schema asks of a string."""
    from llguidance import regex_to_lark

    limits = []
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        limits.append("|".join(escaped(value) for value in values if isinstance(value, str)))
    if pattern := schema.get("pattern"):
        inner = regex_to_lark(re.sub(r"\A\^|(?<!\\)\$\Z", "", pattern), "dw")
        before, after = (
            ANYTHING * (not is_tied) for is_tied in (pattern[0] == "^", pattern[-1] == "$")
        )
        limits.append(f"{before}(?:{inner}){after}")
    if schema.keys() & {"minLength", "maxLength"}:
        limits.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    return [f"/{limit}/" for limit in limits]
