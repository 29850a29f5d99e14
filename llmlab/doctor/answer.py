"""A reply as the doctor examines it: the message that the client sees, and what was asked for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from llmlab.constraints.constraint import requested_schema
from llmlab.errors import InputError
from llmlab.parsing.format import ReplyFormat, Schemas, schemas_of
from llmlab.parsing.parser import Parser, State
from llmlab.parsing.reply import Kind, Problem, Reply
from llmlab.parsing.reported import Received, reported_reply
from llmlab.phrases import count
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Run
from llmlab.stopping import StopKind


@dataclass(frozen=True)
class Answer:
    reply: Reply
    prompt: Prompt
    tools: Schemas | None  # None if it is not known which were offered
    is_parsed_by_server: bool = False
    ending: StopKind = StopKind.UNKNOWN
    word: str | None = None  # the stop string that ended it
    tool_choice: Any = "auto"
    schema: Any = None  # that the content must fit
    fields: Mapping[str, Any] = field(default_factory=dict)  # of its request

    @property
    def format(self) -> ReplyFormat:
        return self.prompt.reply_format

    @property
    def starts_in_thought(self) -> bool:
        return self.prompt.parser().state == State.THOUGHT

    @property
    def story(self) -> str:
        """How it was read, so that a user can see that it was read as they meant."""
        reply, kind = self.reply, "a server's message" if self.is_parsed_by_server else "raw text"
        sizes = f"{count(len(reply.reasoning), 'character')} of thought, {len(reply.content):,} of content"
        return f"The reply was read as {kind}: {sizes}, and {count(len(reply.tool_calls), 'tool call')}."

    @property
    def is_cut_off(self) -> bool:
        return self.ending in (StopKind.LIMIT, StopKind.CONTEXT)

    def problem(self, code: str) -> Problem | None:
        return next((problem for problem in self.reply.problems if problem.code == code), None)

    def reread(self, text: str) -> Reply:
        """Parse a part of the message by itself, to see what the template's format makes of it."""
        format = replace(self.format, thought=None, ends=())
        return Parser(format, self.tools, "" if format.lead in text else format.lead).read(text)


def answer_in(
    got: Received, prompt: Prompt, fields: Mapping[str, Any], knows_tools: bool
) -> Answer:
    """A reply that the user brought. `fields` are those of its request."""
    choice, schema = fields.get("tool_choice") or "auto", None
    with suppress(InputError):  # which schema-unsupported reports
        schema = requested_schema(fields)
    if got.message is not None:
        reply = reported_reply(got.message)
    elif choice == "none":
        format = replace(prompt.reply_format, calls=None, declared_calls=None)
        reply = replace(prompt.parser(format).read(got.text), notes=())
    else:
        reply = prompt.parse(got.text)
    tools = schemas_of(prompt.variables.get("tools"))
    ending = StopKind.LIMIT if got.reason == "length" else StopKind.UNKNOWN
    if any(span.kind == Kind.END for span in reply.spans):
        ending = StopKind.EOS
    known = tools if tools or knows_tools else None
    facts = (got.message is not None, StopKind.WORD if got.word else ending, got.word)
    return Answer(reply, prompt, known, *facts, choice, schema, fields)


def answer_of(run: Run) -> Answer:
    prompt, constraint = run.prompt, run.request.constraint
    tools = schemas_of(prompt.variables.get("tools")) if prompt.chat else None
    answer = Answer(run.reply, prompt, tools, run.is_parsed_by_server, run.stop.kind, run.stop.word)
    if not run.url:  # then its schema was enforced
        return replace(answer, tool_choice=constraint.tool_choice)
    asked = answer_in(Received(), prompt, prompt.chat.fields if prompt.chat else {}, True)
    return replace(answer, tool_choice=asked.tool_choice, schema=asked.schema)


def answer_for(reply: Reply) -> Answer:
    """From what `prompt.parse` or `run.reply` gave."""
    if isinstance(reply.source, Run):
        return answer_of(reply.source)
    prompt = reply.source or Prompt("", ())
    return Answer(reply, prompt, schemas_of(prompt.variables.get("tools")) or None)
