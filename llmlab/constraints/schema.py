"""Preparing a JSON schema for llguidance, and finding the place in one that it cannot use."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from llmlab.constraints.constraint import check_chain
from llmlab.errors import InputError
from llmlab.parsing.values import referred

# A space, or a line break and its indentation. With no bound, a model could write spaces for ever.
WHITE_SPACE = r" |\n{1,2}[ \t]{0,32}"
FORMATS = {
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}
# Keywords that describe a value, and do not restrict it.
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
ANNOTATIONS |= {"$schema", "$id", "$comment", "$defs", "definitions", "nullable"}
RESTRICTING = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "enum", "const"),
    *("pattern", "format", "minLength", "maxLength", "not", "if", "allOf", "anyOf", "oneOf"),
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    *("properties", "required", "patternProperties", "propertyNames", "minProperties"),
    *("maxProperties", "dependentRequired", "dependentSchemas"),
}
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_IN_PLACE = {"items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"}
_IN_PLACE |= {"anyOf", "oneOf", "allOf", "not", "if", "then", "else", "contains"}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_ROOT = "#/$defs/root"


def children(schema: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The schemas directly inside this one, each with its path."""
    for key, inner in schema.items() if isinstance(schema, dict) else ():
        if key in _BY_NAME and isinstance(inner, dict):
            yield from ((f"{path}.{key}.{name}", each) for name, each in inner.items())
        elif key in _IN_PLACE and isinstance(inner, list):
            yield from ((f"{path}.{key}[{index}]", each) for index, each in enumerate(inner))
        elif key in _IN_PLACE:
            yield f"{path}.{key}", inner


def walk(schema: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """This schema and every one inside it, each with its path."""
    if isinstance(schema, dict):
        yield path, schema
        for inner_path, inner in children(schema, path):
            yield from walk(inner, inner_path)


def prepared(text: str, path: str, note: Callable[[str], None]) -> Any:
    """The schema in `text`, ready to use. Raises, with the path, if a part of it cannot be enforced."""
    root = json.loads(text)
    parts = list(walk(root, path))
    if isinstance(root, dict) and "schema" in root and "type" not in root:
        raise InputError(
            f'{path} is the wrapper of a response_format. Give what is under "schema".'
        )
    by_id = {
        id(part): [id(each) for _, each in children(part, "")] + [id(referred(part, root))]
        for _, part in parts
    }
    check_chain(path, by_id)
    # Where schemas are combined, one may list the properties that another leaves open.
    is_combined = any(
        len(_listed(part, "allOf")) > 1 or ("properties" in part and part.keys() & _COMBINING)
        for _, part in parts
    )
    for place, part in parts:
        part.pop("x-guidance", None)
        if isinstance(part.get("format"), str) and part["format"] not in FORMATS:
            note(f"{place}.format is not enforced: {part.pop('format')!r:.40} is not a known one.")
        # As in llama.cpp, an object gets no properties but those listed, unless it asks for more.
        listed = part.get("properties")
        if isinstance(listed, dict) and not is_combined and "patternProperties" not in part:
            needed = [name for name in _listed(part, "required") if isinstance(name, str)]
            if listed.keys() >= {*needed} and not part.get("minProperties"):
                part.setdefault("additionalProperties", False)
    if error := _error(json.dumps(root)):
        place, why = _culprit(root, root, path, error)
        raise InputError(f"{place} cannot be enforced: {why}. Change it or take it out.")
    return root


def unknown_keywords(schema: Any, path: str) -> list[str]:
    """The paths of the first few keys that mean nothing in a schema, as a typo or an example would have."""
    known = ANNOTATIONS | RESTRICTING | _IN_PLACE | {"type", "$ref", "$anchor", "discriminator"}
    found = (
        f"{place}.{key}" for place, part in walk(schema, path) for key in part if key not in known
    )
    return [each for each in found if ".x-" not in each][:4]


def as_lark(schema: Any, root: Any = None) -> str:
    """Lark's notation for a JSON value of this schema, which may be a part of `root`."""
    whole = _standing_alone(schema, root) if isinstance(schema, dict) else {"allOf": [schema]}
    options = {"whitespace_pattern": WHITE_SPACE, "json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps(whole | {"x-guidance": options})


def _standing_alone(schema: dict[str, Any], root: Any) -> dict[str, Any]:
    """A part of a schema, with a copy of the whole for its references to point into."""
    if root is None or root is schema or not any("$ref" in part for _, part in walk(schema)):
        return schema
    whole = json.loads(json.dumps({**schema, "$defs": {"root": root}}))
    for _, part in walk(whole):
        part.pop("$id", None)
        if isinstance(part.get("$ref"), str) and part["$ref"].startswith("#"):
            part["$ref"] = _ROOT + part["$ref"][1:]
    return whole


def _error(text: str) -> str:
    return refusal(f"start: %json {text}")


@lru_cache(maxsize=4096)
def refusal(lark: str) -> str:
    """Why llguidance refuses this grammar, or "" if it does not."""
    from llguidance import LLMatcher  # only when needed, since every command imports this file

    error = LLMatcher.validate_grammar(lark)
    if "oneOf constraints" in error:
        return "the choices of its oneOf may overlap, where anyOf would do"
    why = re.sub(r"\s*\n +\d+ \|.*", "", error.rpartition("JSON schema: ")[2], flags=re.DOTALL)
    return re.sub(r"\Aat \d+\(\d+\): ", "", why.rpartition("error: ")[2]).strip().rstrip(".")[:200]


def _culprit(schema: Any, root: Any, path: str, error: str) -> tuple[str, str]:
    """The innermost part of a schema that is refused by itself, and why."""
    for inner_path, inner in children(schema, path):
        # A reference fails along with its target, which has its own path.
        if isinstance(inner, dict) and (why := _error(json.dumps(_without_references(inner)))):
            return _culprit(inner, root, inner_path, why)
    for place, part in walk(schema, path):
        if str(part.get("$ref", "\0")).lstrip("#") in error:
            return f"{place}.$ref", error
    return path, error


def _without_references(schema: dict[str, Any]) -> dict[str, Any]:
    copy = json.loads(json.dumps(schema))
    for _, part in walk(copy):
        part.pop("$ref", None)
    return copy


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    return schema[key] if isinstance(schema.get(key), list) else []
