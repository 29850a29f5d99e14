"""The settings that constrain a reply, checked."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import GenericAlias
from typing import Any

from llmlab.checks import check_count, check_names, check_text, check_type
from llmlab.errors import InputError
from llmlab.parsing.format import Schemas

MAX_BYTES, MAX_NESTING, MAX_CHAIN, MAX_TOOLS = 2**20, 64, 512, 1024
CONSTRAINT_SETTINGS: dict[str, Any] = {
    "json_schema": None,
    "grammar": None,
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "tool_grammar": True,
    "reasoning_budget": None,
}
TOOL_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True)
class Constraint:
    """What a reply must be like. With the defaults, only a tool call is held to a grammar."""

    json_schema: str | None = None  # as JSON text
    grammar: str | None = None  # GBNF
    tool_choice: str = "auto"  # or "none" or "required"
    tool: str | None = None  # the one that is required, if the choice named one
    parallel_tool_calls: bool = True
    tool_grammar: bool = True  # whether a call that the model chooses to open must be valid
    reasoning_budget: int | None = None  # in tokens
    notes: tuple[str, ...] = field(default=(), compare=False)  # the parts that have no effect

    @property
    def shapes_the_answer(self) -> bool:
        return self.json_schema is not None or self.grammar is not None

    @property
    def allows_calls(self) -> bool:
        return self.tool_choice != "none" and not self.shapes_the_answer

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that would give this again."""
        settings = {name: getattr(self, name) for name in CONSTRAINT_SETTINGS}
        named = {"type": "function", "function": {"name": self.tool}}
        return settings | ({"tool_choice": named} if self.tool else {})


def read_constraint(settings: Mapping[str, Any], tools: Schemas) -> Constraint:
    """Check the settings in `CONSTRAINT_SETTINGS`. One that is missing or None has its default."""
    given = {n: v for n in CONSTRAINT_SETTINGS if (v := settings.get(n)) is not None}
    for name in given.keys() & {"parallel_tool_calls", "tool_grammar"}:
        check_type(name, given[name], bool, "True or False")
    if "reasoning_budget" in given:
        check_count("reasoning_budget", given["reasoning_budget"], low=-1)
        budget = int(given["reasoning_budget"])
        given["reasoning_budget"] = None if budget < 0 else budget  # -1 is llama.cpp's "no limit"
    if "json_schema" in given:
        given["json_schema"] = schema_text("json_schema", given["json_schema"])
    if "grammar" in given:
        check_text("grammar", given["grammar"])
        _check_size("grammar", given["grammar"])
    if len(tools) > MAX_TOOLS:
        raise InputError(f"There are {len(tools):,} tools, and the limit is {MAX_TOOLS:,}.")
    given["tool_choice"], tool = _tool_choice(given.get("tool_choice", "auto"), tools)
    rivals: list[str] = [name for name in ("json_schema", "grammar") if name in given]
    rivals += ["tool_choice"] * (given["tool_choice"] == "required")
    if len(rivals) > 1:
        raise InputError(f"{' and '.join(rivals)} each say what the reply must be. Give only one.")
    return Constraint(**given, tool=tool)


def _tool_choice(given: Any, tools: Schemas) -> tuple[str, str | None]:
    """The kind of choice, and any one tool that it names: by its name, or in OpenAI's format."""
    if isinstance(given, Mapping):
        function = given.get("function", given)
        given = function.get("name") if isinstance(function, Mapping) else None
        check_text("tool_choice.function.name", given)
    elif given in ("auto", "none") or (given == "required" and tools):
        return given, None
    if not tools:
        raise InputError(f"tool_choice is {given!r:.60}, but the prompt has no tools. Give some.")
    check_names("tool or tool_choice called", [given], [*tools, *TOOL_CHOICES])
    check_names("tool called", [given], tools)
    return "required", given


def schema_text(name: str, given: Any) -> str:
    """A schema as JSON text, from a dict, JSON text, or a pydantic class. It checks the limits."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    if isinstance(given, type | GenericAlias):
        raise InputError(f"{name} is a type. Give pydantic.TypeAdapter({given}).json_schema().")
    try:
        if isinstance(given, str):
            _check_size(name, given)
            given = json.loads(given)
        text = json.dumps(given, ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise InputError(f"{name} is nested too deep. The limit is {MAX_NESTING}.") from None
    except (TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"{name} is not valid JSON: {error}.") from None
    check_type(name, given, Mapping | bool, 'a JSON schema, such as {"type": "object"}')
    check_text(name, text)
    _check_size(name, text)
    if (depth := _depth(given)) > MAX_NESTING:
        raise InputError(f"{name} is nested {depth} deep, and the limit is {MAX_NESTING}.")
    return text


def _check_size(name: str, text: str) -> None:
    if (size := len(text.encode(errors="replace"))) > MAX_BYTES:
        raise InputError(f"{name} is {size:,} bytes, and the limit is {MAX_BYTES:,}.")


def check_chain(name: str, uses: Mapping[Any, Iterable[Any]]) -> None:
    """Refuse rules that refer to each other in too long a chain. llguidance follows those by recursion."""
    lengths: dict[Any, int] = {}  # of the longest chain from each rule; 0 while that is being found
    stack = [(rule, False) for rule in uses]
    while stack:
        rule, is_back = stack.pop()
        if is_back:
            lengths[rule] = 1 + max((lengths.get(used, 0) for used in uses[rule]), default=0)
        elif rule in uses and rule not in lengths:
            lengths[rule] = 0
            stack += [(rule, True), *((used, False) for used in uses[rule])]
    if (longest := max(lengths.values(), default=0)) > MAX_CHAIN:
        raise InputError(f"{name} has references {longest:,} deep, and the limit is {MAX_CHAIN}.")


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, Mapping | list | tuple)]:
        depth += 1
        level = [
            v for each in level for v in (each.values() if isinstance(each, Mapping) else each)
        ]
    return depth


def requested_schema(body: Mapping[str, Any]) -> Any:
    """The schema in a request's `response_format` or `json_schema`, or None if it has neither."""
    schema, given = body.get("json_schema"), body.get("response_format") or {}
    check_type("response_format", given, Mapping, 'an object, such as {"type": "json_object"}')
    kind = given.get("type") or "text"
    check_names("response_format.type", [kind], ("text", "json_object", "json_schema"))
    holder = given.get("json_schema") if kind == "json_schema" else given
    inner = holder.get("schema") if isinstance(holder, Mapping) else None
    if inner is None and kind == "json_schema":
        raise InputError("response_format needs its schema under json_schema.schema.")
    if inner is not None and kind == "text":
        raise InputError('response_format has a schema, so give it "type": "json_object".')
    if inner is not None and schema not in (None, inner):
        raise InputError("response_format and json_schema each have a schema. Give only one.")
    any_object = {"type": "object"} if kind == "json_object" else None
    return next((each for each in (inner, schema) if each is not None), any_object)
