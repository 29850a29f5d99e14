"""What Ollama gives a Go template, and how it runs one. `tests/prompts/test_ollama.py` checks it.

There are two forms. A template that reads .Messages runs once, over the whole chat. An older one,
with .Prompt and .Response, runs once for each turn, and the last run stops after .Response.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from llmlab.templates.environment import REASONING
from llmlab.templates.go.running import BUILT_IN, LAZY, Machine
from llmlab.templates.go.syntax import (
    Function,
    GoError,
    Node,
    Path,
    Pipeline,
    Program,
    operands,
    parse,
    walk,
)
from llmlab.templates.go.values import (
    JsonList,
    JsonMap,
    NilMap,
    NilSlice,
    Ordered,
    Struct,
    Types,
    as_json,
    from_json,
)
from llmlab.templates.traced import Origin, joined, runs_of, tag_input, tagged

Json = Mapping[str, Any]
_FUNCTIONS = frozenset(
    {*BUILT_IN, *LAZY, "json", "currentDate", "yesterdayDate", "toTypeScriptType"}
)
# For the names that a Go template reads, the variable that a Jinja template would read.
_VARIABLES = {"tools": "tools", "thinklevel": "reasoning_effort"}
_VARIABLES |= dict.fromkeys(["think", "isthinkset"], "enable_thinking")
_VARIABLES |= dict.fromkeys(["currentdate", "yesterdaydate"], "strftime_now")
_TYPESCRIPT = {"integer": "number", "array": "any[]", "object": "Record<string, any>"}
_TYPESCRIPT |= {name: name for name in ("string", "number", "boolean", "null")}


def variables_of(source: str) -> list[str]:
    names = _names(_compiled(source))
    return sorted({"messages", *(ours for name, ours in _VARIABLES.items() if name in names)})


def can_think(source: str) -> bool:
    """Ollama lets a model think only if its template prints a message's .Thinking between two texts."""

    def reads(node: Node, name: str) -> bool:
        paths = (each for each in operands(node.pipeline) if isinstance(each, Path))
        return any(path.start == "." and path.fields[:1] == (name,) for path in paths)

    loops = (n for n in walk(_compiled(source).main) if n.kind == "range" and reads(n, "Messages"))
    blocks = (block for loop in loops for n in walk((loop,)) for block in (n.body, n.otherwise))
    return any(
        all(edge.kind == "text" and edge.text.strip() for edge in (block[0], block[-1]))
        for block in blocks
        if any(reads(node, "Thinking") for node in block)
    )


def render(source: str, inputs: Json, now: datetime) -> str:
    """`inputs` are those of a Jinja template: messages and tools in OpenAI's shape, and variables."""
    messages = list(inputs["messages"])
    text = _run(source, messages, inputs, now)
    if inputs.get("add_generation_prompt") or not messages:
        return text
    # Ollama always opens a reply, or leaves the last one open. To close it, see what two chats end with.
    chat = [
        {"role": role, "content": f"zq7{n}"} for n, role in enumerate(["user", "assistant"] * 2)
    ]
    opening, after_reply, between = (
        _run(source, chat[:count], inputs, now).rpartition(mark)[2]
        for count, mark in ((1, "zq70"), (2, "zq71"), (3, "zq71"))
    )
    first = re.match(r"\s*(<[^<>]+>|\[/?\w+\])?\s*", between)
    closer = between[: first.end() if first else 0]
    if messages[-1]["role"].lower() == "assistant":
        return joined([text.removesuffix(after_reply), closer])
    return text.removesuffix(opening.removeprefix(closer))


def _run(source: str, messages: Sequence[Json], inputs: Json, now: datetime) -> str:
    program = _compiled(source)
    functions = {
        "json": as_json,
        "currentDate": lambda *_: f"{now:%Y-%m-%d}",
        "yesterdayDate": lambda *_: f"{now - timedelta(days=1):%Y-%m-%d}",
        **dict.fromkeys(["toTypeScriptType", "ToolProperty.ToTypeScriptType"], _typescript),
    }
    machine, turns = Machine(program, functions), _merged(messages)
    level, switch = inputs.get("reasoning_effort"), inputs.get("enable_thinking")
    thinks = bool(level if switch is None else switch)
    data = {"Think": thinks, "ThinkLevel": (level or "medium") * thinks, "Response": ""}
    data["IsThinkSet"] = thinks or switch is not None
    if "messages" in _names(program):
        system = [each.fields["Content"] for each in turns if each.fields["Role"] == "system"]
        data["System"] = tagged("\n\n", Origin()).join(system)
        data["Tools"] = JsonList(map(_tool, inputs.get("tools") or ()))
        machine.run(program.main, data | {"Messages": turns})
        return machine.text

    fresh = {"System": "", "Prompt": "", "Response": ""}
    turn, fields = dict(fresh), {"system": "System", "user": "Prompt", "assistant": "Response"}
    for role, content in ((each.fields["Role"], each.fields["Content"]) for each in turns):
        if (role == "system" and turn["Prompt"]) or (
            role in ("system", "user") and turn["Response"]
        ):
            machine.run(program.main, data | turn)
            turn = dict(fresh)
        turn |= {fields[role]: content} if role in fields else {}  # any other role is lost
    machine.run(_up_to_response(program.main)[0], data | turn)
    return machine.text


@lru_cache(maxsize=64)
def _compiled(source: str) -> Program:
    program = parse(source, _FUNCTIONS)
    if _names(program) & {"messages", "response"}:
        return program
    response = Pipeline(((Path(".", ("Response",)),),))
    last = Node("print", source.count("\n") + 1, pipeline=response)
    return replace(program, main=(*program.main, last))


def _names(program: Program) -> set[str]:
    """Every field and function that it names, in lower case."""
    nodes = walk(sum(program.defined.values(), program.main))
    names: set[str] = set()
    for each in (operand for node in nodes for operand in operands(node.pipeline)):
        names |= {each.name} if isinstance(each, Function) else {*getattr(each, "fields", ())}
    return {name.lower() for name in names}


def _up_to_response(nodes: tuple[Node, ...]) -> tuple[tuple[Node, ...], bool]:
    """The nodes as far as the first that prints .Response, and whether there is one."""
    for index, node in enumerate(nodes):
        paths = (each for each in operands(node.pipeline) if isinstance(each, Path))
        found = node.kind == "print" and any(
            p.start == "." and "Response" in p.fields for p in paths
        )
        body, in_body = _up_to_response(node.body)
        otherwise, in_otherwise = ((), False) if in_body else _up_to_response(node.otherwise)
        if found or in_body or in_otherwise:
            return (*nodes[:index], replace(node, body=body, otherwise=otherwise)), True
    return nodes, False


def _merged(messages: Sequence[Json]) -> list[Struct]:
    """Neighbours with one role become one message, which keeps only the later ones' content."""
    turns: list[Struct] = []
    for turn in (turn for message in messages for turn in _turns(message)):
        last, role = turns[-1].fields if turns else {}, turn.fields["Role"]
        if role == last.get("Role") and role != "tool":
            last["Content"] = tagged("\n\n", Origin()).join(
                [last["Content"], turn.fields["Content"]]
            )
        else:
            turns.append(turn)
    return turns


def _turns(message: Json) -> list[Struct]:
    """Each part of a message's content becomes a message, and the last of those gets the other fields."""
    content = message.get("content") or ""
    parts = [content] if isinstance(content, str) else [_text(part) for part in content]
    bare = {"Role": message["role"].lower(), "Content": "", "Thinking": "", "Images": NilSlice()}
    bare |= {"ToolCalls": NilSlice(), "ToolName": "", "ToolCallID": ""}
    turns = [Struct("message", bare | {"Content": text}) for text in parts]
    if isinstance(content, str) or message.get("tool_calls"):
        turns[-1].fields |= {
            "Thinking": next(filter(None, map(message.get, REASONING)), ""),
            "ToolCalls": list(map(_call, message.get("tool_calls") or ())) or NilSlice(),
            "ToolName": message.get("name", "") if bare["Role"] == "tool" else "",
            "ToolCallID": message.get("tool_call_id", ""),
        }
    return turns


def _text(part: Any) -> str:
    if not isinstance(part, dict) or not isinstance(text := part.get("text"), str):
        raise GoError("a part of a message is not text, and llmlab takes text alone")
    return text


def _call(call: Json) -> Struct:
    function = call.get("function") or {}
    if isinstance(arguments := function.get("arguments") or {}, str):
        arguments = tag_input(json.loads(arguments), runs_of(arguments)[0][1].path)
    fields = {"Index": function.get("index", 0), "Name": function.get("name", "")}
    fields["Arguments"] = JsonMap(from_json(arguments))
    return Struct("tool call", {"ID": call.get("id", ""), "Function": Struct("function", fields)})


def _struct(name: str, given: Json, usual: Json) -> Struct:
    """The fields in `usual`, by their keys in JSON. Ollama drops whatever else a tool's schema has."""
    fields = {}
    for key, empty in usual.items():
        word = key.strip("$?")
        fields[word[0].upper() + word[1:]] = from_json(given.get(key.rstrip("?"))) or empty
    return Struct(name, fields, tuple(usual))


def _tool(tool: Json) -> Struct:
    given = tool.get("function") or {}
    schema = given.get("parameters") or {}
    usual = {
        "type": "",
        "$defs?": None,
        "items?": None,
        "required?": NilSlice(),
        "properties": None,
    }
    parameters = _struct("parameters", schema, usual)
    parameters.fields["Properties"] = (
        JsonMap(_properties(schema)) if "properties" in schema else NilMap()
    )
    function = _struct("function", given, {"name": "", "description": "", "parameters": None})
    function.fields["Parameters"] = parameters
    whole = _struct("tool", tool, {"type": "", "items?": None, "function": None})
    whole.fields["Function"] = function
    return whole


def _properties(schema: Json) -> dict[str, Struct]:
    return {name: _property(each) for name, each in (schema.get("properties") or {}).items()}


def _property(schema: Json) -> Struct:
    usual: dict[str, Any] = {"anyOf?": [], "type?": [], "items?": None, "description?": ""}
    found = _struct(
        "ToolProperty", schema, usual | {"enum?": [], "properties?": None, "required?": []}
    )
    types = found.fields["Type"]
    found.fields |= {
        "AnyOf": list(map(_property, schema.get("anyOf") or ())),
        "Type": Types([types] if isinstance(types, str) else types),
        "Properties": Ordered(_properties(schema)) if "properties" in schema else None,
    }
    return found


def _typescript(value: Any) -> str:
    if not (isinstance(value, Struct) and value.name == "ToolProperty"):
        return "any"
    names = [_TYPESCRIPT.get(name, "any") for name in value.fields["Type"]]
    return " | ".join(list(map(_typescript, value.fields["AnyOf"])) or names) or "any"
