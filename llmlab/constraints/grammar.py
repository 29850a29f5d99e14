"""The grammar of a whole reply: any thought, and then the answer or the calls that were asked for."""

import json
import re
from dataclasses import dataclass, replace
from functools import lru_cache

from llmlab.constraints.calls import ANYTHING, Lark, calls_rule, word
from llmlab.constraints.constraint import Constraint, schema_text
from llmlab.constraints.gbnf import Gbnf
from llmlab.constraints.schema import as_lark, prepared, refusal, unknown_keywords
from llmlab.errors import InputError
from llmlab.parsing.calls import A_KEY, A_NAME
from llmlab.parsing.format import Calls, ReplyFormat, Schemas
from llmlab.tokenizer.tokenizer import Tokenizer

_A_LITTLE_SPACE = r"/[ \n]{1,2}/?"


@dataclass(frozen=True)
class Grammar:
    start: str  # the body of its first rule
    name: str  # the setting that it came from, for the sampler's trace
    is_lazy: bool = False  # whether it sleeps until a tool call opens
    has_the_start: bool = False  # whether it covers a start of the reply that is in the prompt
    lark: str = ""  # all of it
    notes: tuple[str, ...] = ()  # what it does not enforce


@lru_cache(maxsize=32)
def grammar_for(
    constraint: Constraint, format: ReplyFormat, tools: str, is_thinking: bool, tokenizer: Tokenizer
) -> Grammar | None:
    """The grammar that a constraint calls for, if any. `tools` is their schemas by name, as JSON.

    `is_thinking` says that the prompt has opened a thought.
    """
    lark, schemas = Lark(), json.loads(tools)
    # A call that starts as an answer might, with no tag, cannot wake a grammar.
    can_wake = schemas and format.calls and format.calls.is_marked
    if constraint.grammar is not None:
        grammar = _of_gbnf(lark, constraint, format, is_thinking, tokenizer)
    elif constraint.json_schema is not None:
        grammar = _of_schema(lark, constraint.json_schema, format)
    elif constraint.tool_choice == "required":
        start = f"{_thought(lark, format)} {_calls(lark, constraint, format, schemas)}"
        grammar = Grammar(start, "tool_choice", has_the_start=True)
    elif constraint.tool_choice == "auto" and constraint.tool_grammar and can_wake:
        grammar = Grammar(_calls(lark, constraint, format, schemas), "tools", is_lazy=True)
    else:
        return None
    return replace(grammar, lark=lark.text(grammar.start), notes=tuple(dict.fromkeys(lark.notes)))


def _of_gbnf(
    lark: Lark, constraint: Constraint, format: ReplyFormat, is_thinking: bool, tokenizer: Tokenizer
) -> Grammar:
    """It starts at the reply's first token or, if the prompt has opened a thought, after that."""
    source = constraint.grammar or ""
    root, lark.lines = Gbnf(source, tokenizer.vocabulary.ids.get).as_lark()
    has_the_thought = format.thought and str(format.thought.closes) in source
    if has_the_thought and constraint.reasoning_budget is not None:
        raise InputError("This grammar says where the thought ends, so leave out reasoning_budget.")
    if is_thinking and not has_the_thought:
        root = f"{_thought_from(lark, '', format)} {root}"
    return Grammar(root, "GBNF")


def _of_schema(lark: Lark, text: str, format: ReplyFormat) -> Grammar:
    schema = prepared(text, "json_schema", lark.notes.append)
    lark.notes += (
        f"{path} is no keyword of JSON Schema, and has no effect."
        for path in unknown_keywords(schema, "json_schema")
    )
    answer = lark.define(as_lark({"type": "object"} if schema == {} else schema))
    if opens := format.content.opens:
        answer = f"{word(opens)}? {_A_LITTLE_SPACE} {answer}"
    if closes := format.content.closes:
        answer = f"{answer} {word(closes)}?"
    return Grammar(f"{_thought(lark, format)} {answer}", "json_schema", has_the_start=True)


def _thought(lark: Lark, format: ReplyFormat) -> str:
    """A thought, which the model may write before the constrained part, and which is free text."""
    if not format.thought:
        return _A_LITTLE_SPACE
    opens = rf"[ \n]{{0,2}}{format.thought.opens.pattern}"
    return f"({_thought_from(lark, opens, format)})?"


def _thought_from(lark: Lark, opens: str, format: ReplyFormat) -> str:
    assert format.thought is not None
    thought = lark.shortest(f"/{opens}{ANYTHING}{format.thought.closes.pattern}/")
    return f"{thought} {word(format.restart)} {_A_LITTLE_SPACE}"


def _calls(lark: Lark, constraint: Constraint, format: ReplyFormat, tools: Schemas) -> str:
    """The rule for a run of calls. A schema that cannot be enforced is refused only if a call is forced."""
    if not (calls := format.calls):
        why = " ".join(format.notes) or "This template never writes a tool call."
        raise InputError(f"tool_choice needs the template's format for calls. {why}")
    usable = {}
    for number, (name, schema) in enumerate(tools.items()):
        if constraint.tool not in (None, name):
            continue
        try:
            usable[name] = _usable(
                lark, calls, name, schema, f"tools[{number}].function.parameters"
            )
        except InputError as error:
            if constraint.tool_choice == "required":
                raise
            lark.notes.append(f"{error} Until then, a call to {name:.60} may have any arguments.")
            usable[name] = {"type": "object"}
    # A call to one named tool is one call, as in OpenAI's API.
    return calls_rule(lark, calls, usable, constraint.parallel_tool_calls and not constraint.tool)


def _usable(lark: Lark, calls: Calls, name: str, given: object, path: str) -> dict[str, object]:
    """A tool's schema, prepared, and tried by itself so that a refusal can name it."""
    schema = prepared(schema_text(path, given), path, lark.notes.append)
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise InputError(f'{path} must be a schema with "type": "object".')
    if not (calls.keys or re.fullmatch(A_NAME, name)):
        raise InputError(
            f"This template's calls cannot have the name {name!r:.60}. Rename that tool."
        )
    for key in schema.get("properties", ()) if calls.pairs else ():
        if not re.fullmatch(A_KEY, key):
            raise InputError(
                f"This template's calls cannot have {path}.properties.{key:.60}. Rename it."
            )
    schema, trial = {**schema, "type": "object"}, Lark()
    if why := refusal(trial.text(calls_rule(trial, calls, {name: schema}, False))):
        raise InputError(f"{path} cannot be enforced in this template's calls: {why}. Change it.")
    return schema
