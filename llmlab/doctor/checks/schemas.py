"""Will llama.cpp enforce the request's schemas and grammar? It turns each schema into GBNF."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from llmlab.checks import some_of
from llmlab.constraints.constraint import requested_schema, schema_text
from llmlab.constraints.gbnf import Gbnf, circle_in
from llmlab.constraints.schema import ANNOTATIONS, RESTRICTING, children, unknown_keywords
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, WARNING, Evidence, Finding
from llmlab.errors import InputError
from llmlab.parsing.values import referred
from llmlab.templates.environment import LLAMA_CPP

_TYPES = {"object", "array", "string", "integer", "number", "boolean", "null"}
_FORMATS = re.compile(r"date|time|date-time|uuid[1-5]?")
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


class Flaw(NamedTuple):
    path: str
    harm: str  # a key of `_HARMS`
    why: str = ""
    fix: str = ""


_HARMS = {
    "refused": "llama-server refuses the request",
    "unbound": "llama-server drops the whole grammar and still answers 200",
    "misread": "llama.cpp enforces another rule than the one that is meant",
}


def schema_unsupported(exam: Exam) -> Iterator[Finding]:
    fields, tools = exam.fields, exam.given.variables.get("tools") or ()
    if exam.given.engine != LLAMA_CPP:
        sent = [
            name
            for name in ("response_format", "tool_choice")
            if fields.get(name) not in (None, "auto")
        ]
        exam.gaps += (f"what {exam.given.engine} does with {name}" for name in sent)
        return
    flaws = [*_of_the_answer(fields), *_of_the_grammar(exam, bool(tools))]
    calls = exam.probed.reply_format.calls if exam.probed and tools else None
    if calls and fields.get("tool_choice") != "none":
        for number, tool in enumerate(tools):
            function = tool.get("function") if isinstance(tool, Mapping) else None
            if isinstance(function, Mapping) and (schema := function.get("parameters")):
                path = f"tools[{number}].function.parameters"
                flaws += _of_a_schema(schema, path, has_bare_strings=bool(calls.pairs))
    for flaw in [flaw for flaw in flaws if flaw.harm in _HARMS][:8]:
        message = f"{flaw.path}: {flaw.why}, so {_HARMS[flaw.harm]}."
        yield Finding("schema-unsupported", ERROR, message, Evidence("It was sent"), flaw.fix)
    if dropped := [flaw.path for flaw in flaws if flaw.harm == "dropped"]:
        message = f"llama.cpp does not enforce {some_of(dropped, 6)}, and does not say so."
        fix = "Check those in your own code, once the reply has come."
        yield Finding("schema-unsupported", WARNING, message, Evidence("It was sent"), fix)


def _of_the_answer(fields: Mapping[str, Any]) -> Iterator[Flaw]:
    try:
        schema = requested_schema(fields)
    except InputError as error:
        yield Flaw("response_format", "misread", "it has the wrong shape", str(error))
        return
    if schema is not None:
        inner = (fields.get("response_format") or {}).get("type") == "json_schema"
        path = "response_format" + ".json_schema" * inner + ".schema"
        path = path if fields.get("json_schema") is None else "json_schema"
        yield from _of_a_schema(schema, path)
        for place in unknown_keywords(schema, path):
            fix = "Check its spelling. A property goes under properties."
            yield Flaw(place, "misread", "that is no keyword of JSON Schema", fix)


def _of_the_grammar(exam: Exam, has_tools: bool) -> Iterator[Flaw]:
    if not (text := exam.fields.get("grammar")):
        return
    if (has_tools and exam.fields.get("tool_choice") != "none") or exam.fields.get("json_schema"):
        yield Flaw("grammar", "refused", "it comes beside tools or a schema", "Send only one.")
    try:
        rules = Gbnf(
            str(text), lambda token: exam.vocabulary.ids.get(token, None if exam.has_model else 0)
        ).rules
    except InputError as error:
        yield Flaw(
            "grammar", "refused", f"it does not parse ({str(error).rstrip('.')})", "Mend it."
        )
        return
    for name in (name for name in rules if "_" in name):
        where = f"grammar, line {rules[name].line}"
        yield Flaw(where, "refused", f"the name {name:.60} has an underscore", "Write a hyphen.")
    if circle := circle_in({name: rule.starts_with for name, rule in rules.items()}):
        name = min(circle, key=lambda name: name.startswith("("))  # brackets are rules too
        where, fix = f"grammar, line {rules[name].line}", "Write the repetition with * or +."
        yield Flaw(where, "refused", f"{name:.60} can start with itself", fix)


def _of_a_schema(root: Any, path: str, has_bare_strings: bool = False) -> Iterator[Flaw]:
    """`has_bare_strings` is for a format that writes a call's strings as they are, and not as JSON."""
    schema_text(path, root)  # which refuses one that is past the limits

    def flaws(schema: Any, path: str, depth: int) -> Iterator[Flaw]:
        if not isinstance(schema, dict):
            return
        is_bare = has_bare_strings and depth == 1 and "string" in _types(schema)
        read = {"enum", "const"} if is_bare else _read_keywords(schema)
        for keyword in sorted(schema.keys() & RESTRICTING - read):
            if schema[keyword] not in (False, [], {}) or keyword in _BOUNDS:
                yield Flaw(f"{path}.{keyword}", "dropped")
        if "pattern" in read and "pattern" in schema:
            yield from _of_a_pattern(str(schema["pattern"]), f"{path}.pattern")
        if "$ref" in schema and not (
            str(schema["$ref"]).startswith("#/") and referred(schema, root) is not None
        ):
            fix = "Copy its target into $defs."
            yield Flaw(f"{path}.$ref", "refused", "it points to no place under #/", fix)
        if unknown := _types(schema) - _TYPES:
            fix = f"The types are {', '.join(sorted(_TYPES))}."
            yield Flaw(f"{path}.type", "refused", f"{min(unknown):.40} is no JSON type", fix)
        for inner_path, inner in children(schema, path):
            keyword = re.split(r"[.\[]", inner_path[len(path) + 1 :])[0]
            if keyword in read or keyword in ANNOTATIONS:
                yield from flaws(inner, inner_path, depth + 1 + (keyword != "properties"))

    return flaws(root, path, 0)


def _types(schema: dict[str, Any]) -> set[str]:
    named = schema.get("type") or []
    return set(map(str, named if isinstance(named, list) else [named]))


def _read_keywords(schema: dict[str, Any]) -> set[str]:
    """The keywords that llama.cpp enforces here. It goes by the first kind that it finds, and no other."""
    for keyword in ("$ref", "oneOf", "anyOf", "const", "enum"):
        if keyword in schema:
            return {keyword}
    types, read = _types(schema), {"allOf"} if "properties" not in schema else set()
    if types & {"object"} or not types:
        read |= {"properties", "additionalProperties"}
        read |= {"required"} if "properties" in schema else set()
    if (types & {"array"} or not types) and schema.keys() & {"items", "prefixItems"}:
        read |= {"items", "minItems", "maxItems"} if "items" in schema else {"prefixItems"}
        if "items" not in schema:  # then it writes just those items, which may meet the bounds
            n_items = sum(1 for _ in children({"prefixItems": schema["prefixItems"]}, ""))
            read |= {bound for bound in ("minItems", "maxItems") if schema.get(bound) == n_items}
    if types & {"string"} or not types:
        if "pattern" in schema:
            read |= {"pattern"}
        elif _FORMATS.fullmatch(str(schema.get("format"))):
            read |= {"format"}
        elif types:
            read |= {"minLength", "maxLength"}
    return read | (_BOUNDS if "integer" in types else set())


def _of_a_pattern(pattern: str, path: str) -> Iterator[Flaw]:
    escapes = re.findall(r"\\(.)", pattern)
    if not (pattern.startswith("^") and pattern.endswith("$")):
        fix = f"Write it as {'^' + pattern.removeprefix('^').removesuffix('$') + '$'!r:.100}."
        yield Flaw(path, "refused", "a pattern must start with ^ and end with $", fix)
    elif unknown := [letter for letter in escapes if letter in "dDwWsSbBpP"]:
        fix = "Spell the characters out, as in [0-9] for \\d and [A-Za-z0-9_] for \\w."
        yield Flaw(path, "unbound", f"GBNF has no \\{unknown[0]}", fix)
    elif found := re.search(r"(?<!\\)\(\?[=!<]", pattern):
        fix = "Write it without looking ahead or behind."
        yield Flaw(path, "misread", f"GBNF has no {found[0]}", fix)
