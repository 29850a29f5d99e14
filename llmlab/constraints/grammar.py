"""The grammar of a whole reply: any thought, and then the answer or the calls that were asked for."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from llmlab.constraints.calls import ANYTHING, Lark, calls_rule, word
from llmlab.constraints.constraint import Constraint, schema_text
from llmlab.constraints.gbnf import Gbnf
from llmlab.constraints.schema import as_lark, prepared
from llmlab.errors import InputError
from llmlab.parsing.format import Marker, ReplyFormat, Schemas
from llmlab.tokenizer.tokenizer import Tokenizer

# llguidance would otherwise allow only one way to cut a fixed text into tokens. llama.cpp allows all.
_OPTIONS = '%llguidance {"no_forcing": true}'
_A_LITTLE_SPACE = r"/[ \n]{1,2}/?"


@dataclass(frozen=True)
class Grammar:
    lark: str
    name: str  # what it came from, for the sampler's trace
    is_lazy: bool = False  # whether it sleeps until a tool call opens
    has_the_start: bool = False  # whether it covers a start of the reply that is in the prompt
    notes: tuple[str, ...] = ()  # what it does not enforce


@lru_cache(maxsize=32)
def grammar_for(
    constraint: Constraint, format: ReplyFormat, tools: str, is_thinking: bool, tokenizer: Tokenizer
) -> Grammar | None:
    """The grammar that a constraint calls for, if any. `tools` is their schemas by name, as JSON.

    `is_thinking` says that the prompt has opened a thought.
    """
    lark, notes, schemas = Lark(), list[str](), json.loads(tools)
    if constraint.grammar is not None:
        root, lark.lines = Gbnf(
            constraint.grammar, lambda text: _one_token(text, tokenizer)
        ).as_lark()
        # As in llama.cpp it starts at the first token, unless that lies in a thought that it ignores.
        waits = (
            is_thinking and format.thought and str(format.thought.closes) not in constraint.grammar
        )
        start, kind = (
            f"{_rest_of_thought(lark, format) if waits else ''} {root}",
            Grammar("", "GBNF"),
        )
    elif constraint.json_schema is not None:
        schema = prepared(constraint.json_schema, "json_schema", notes.append)
        answer = lark.define(as_lark({"type": "object"} if schema == {} else schema))
        opens, closes = (_optional(m) for m in (format.content.opens, format.content.closes))
        start = (
            f"{_thought(lark, format)} {opens} {_A_LITTLE_SPACE * bool(opens)} {answer} {closes}"
        )
        kind = Grammar("", "json_schema", has_the_start=True)
    elif constraint.tool_choice == "required":
        if not format.calls:
            why = " ".join(format.notes) or "This template never writes a tool call."
            raise InputError(f"tool_choice needs the template's format for calls. {why}")
        chosen = {constraint.tool: schemas[constraint.tool]} if constraint.tool else schemas
        # A call to one named tool is one call, as in OpenAI's API.
        is_parallel = constraint.parallel_tool_calls and not constraint.tool
        usable = _usable(chosen, list(schemas), notes.append, must=True)
        calls = calls_rule(lark, format.calls, usable, is_parallel, notes.append)
        start, kind = f"{_thought(lark, format)} {calls}", Grammar("", "tool_choice", False, True)
    elif schemas and constraint.tool_choice == "auto" and constraint.tool_grammar:
        if not (format.calls and format.calls.is_marked):  # an answer may start as such a call does
            return None
        usable = _usable(schemas, list(schemas), notes.append, must=False)
        start = calls_rule(lark, format.calls, usable, constraint.parallel_tool_calls, notes.append)
        kind = Grammar("", "a tool call has opened", is_lazy=True)
    else:
        return None
    text = "\n".join([_OPTIONS, f"start: {start}", *lark.lines])
    return replace(kind, lark=text, notes=tuple(dict.fromkeys(notes)))


def _thought(lark: Lark, format: ReplyFormat) -> str:
    """A thought, which the model may write before the constrained part, and which is free text."""
    if not format.thought:
        return _A_LITTLE_SPACE
    opens = f"/{format.thought.opens.pattern}/"
    return f"{_A_LITTLE_SPACE} ({opens} {_rest_of_thought(lark, format)})?"


def _rest_of_thought(lark: Lark, format: ReplyFormat) -> str:
    assert format.thought is not None
    # A lazy rule ends at its first match, where any other would run on.
    lark.define(f"/{ANYTHING}{format.thought.closes.pattern}/", "thought[lazy]")
    return f"thought {word(format.restart)} {_A_LITTLE_SPACE}"


def _optional(marker: Marker) -> str:
    return f"{word(marker)}?" if marker else ""


def _usable(tools: Schemas, order: list[str], note: Callable[[str], None], must: bool) -> Schemas:
    """The tools' schemas, prepared. One that cannot be is refused if it `must` hold, or else left open."""
    usable = {}
    for name, schema in tools.items():
        path = f"tools[{order.index(name)}].function.parameters"
        try:
            text = schema_text(path, schema)
            usable[name] = {**_an_object(prepared(text, path, note), path), "type": "object"}
        except InputError as error:
            if must:
                raise
            note(f"{error} Until then, a call to {name:.60} may have any arguments.")
            usable[name] = {"type": "object"}
    return usable


def _an_object(schema: object, path: str) -> dict[str, object]:
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise InputError(f'{path} must be a schema with "type": "object".')
    return schema


def _one_token(text: str, tokenizer: Tokenizer) -> int | None:
    return tokenizer.vocabulary.ids.get(text)
