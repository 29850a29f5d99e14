"""Did a reply's tool calls reach the client as calls, and is the reply what its schema asks for?"""

import json
import re
from collections.abc import Iterator
from typing import Any

import regex

from llmlab.checks import some_of, suggest
from llmlab.doctor.answer import Answer
from llmlab.doctor.finding import ERROR, THINKING_OFF, Evidence, Finding, setting
from llmlab.parsing.calls import A_NAME
from llmlab.stopping import StopKind

_INLINE_CODE = re.compile(r"(?<!`)`[^`\n]+`(?!`)")
_FENCE = re.compile(r"\A\s*```\w*\s*|```\s*\Z")
# The ways in which model families write a call. Each finds the tool's name.
_OTHER_FORMATS = {
    "JSON": rf"""["'](?:name|tool|tool_name|function|action)["']\s*:\s*["']({A_NAME})["']"""
    r"""(?!\s*,\s*["']description)(?=[^{}]{0,80}["'](?:arg|param|input|action_input|tool_input))""",
    "JSON with the arguments first": r"""["']arguments["']\s*:\s*\{.{0,400}?\}\s*,\s*"""
    rf"""["']name["']\s*:\s*["']({A_NAME})""",
    "another family's tags": r"(?i:[<\[][^<>\s]{0,30}(?:call|function|invoke|sep)[^<>\s=]{0,30}?"
    rf"""(?:[>\]]\s*\[?|=| name=["'])|\bto=)(?:functions\.|call:)?({A_NAME}?)(?::\d+)?(?![\w.:/-])""",
}
_HAS_ARGUMENTS = re.compile(r"""["'](?:arguments|args|parameters|action_input|tool_input)["']""")
# These two count only where they are the whole reply.
_IN_PYTHON = re.compile(rf"\[?(?:print\()?({A_NAME})\(\s*(?:\w+\s*=|\))")
_WITHOUT_MARKERS = re.compile(rf"(?:call:)?({A_NAME}?)\s*\{{")
_STRIPPED = "a call without its special tokens"
_PATTERN_SECONDS = 1  # for a schema's pattern on one string, since some take for ever


def tool_call_malformed(answer: Answer) -> Iterator[Finding]:
    reply, where = answer.reply, "the reply"
    problem, text = answer.problem("tool-call-malformed"), reply.text
    # A server that gives up on a call leaves it in the content.
    if answer.is_parsed_by_server and not problem:
        problems = answer.reread(reply.content).problems
        problem = next((each for each in problems if each.code == "tool-call-malformed"), None)
        text, where = reply.content, "the content"
    if not problem or answer.ending == StopKind.CANCELLED:
        return
    fix = (
        "Have calls held to a grammar: llama-server does that with --jinja and the request's tools."
    )
    if answer.is_cut_off:
        fix = f"The limit cut it off. Raise {setting('max_tokens')}."
    elif answer.word:
        fix = f"The stop string {answer.word!r} cut it off. Take that out of {setting('stop')}."
    message, evidence = problem.message, Evidence("The server passed them on")
    if text:
        message = f"{message.rstrip('.')}, at character {problem.at:,} of {where}."
        evidence = Evidence.near("It has", text, problem.at)
    yield Finding("tool-call-malformed", ERROR, message, evidence, fix)


def tool_call_as_text(answer: Answer) -> Iterator[Finding]:
    for name, why, evidence, fix in calls_in_text(answer):
        message = f"The reply holds a call to {name}, which the client gets as text: {why}."
        yield Finding("tool-call-as-text", ERROR, message, evidence, fix)
        return


def calls_in_text(answer: Answer) -> Iterator[tuple[str, str, Evidence, str]]:
    """Each call that was not read as one: its tool, why not, the evidence, and the fix."""
    reply, calls = answer.reply, answer.format.calls
    force = f"To force the right format, use {setting('tool_choice', 'required')}."
    for call in answer.reread(reply.content).tool_calls:
        why = "it is in the template's format, but the server did not parse it"
        fix = "Have the server parse calls with this template: in llama.cpp, --jinja."
        if answer.tool_choice == "none":
            why, fix = 'tool_choice is "none"', "Leave that out, or leave the tools out too."
        elif answer.tools == {}:
            why, fix = "the request has no tools, so no call is looked for", "Send the tools."
        yield call.name, why, Evidence.near("The content has", reply.content, call.start), fix
    if not reply.tool_calls:
        drafted = [call.name for call in answer.reread(reply.reasoning).tool_calls]
        # A thought may plan a call and then drop it, so anything but a marked call needs no answer.
        is_unanswered = not reply.content.strip() and not answer.is_cut_off
        drafted = drafted if is_unanswered or (calls and calls.is_marked) else []
        drafted += [name for name, _, _ in _foreign_calls(answer, reply.reasoning) if is_unanswered]
        for name in drafted:
            at = reply.reasoning.rfind(name)
            evidence = Evidence.near("The thought has", reply.reasoning, at)
            fix = f"The model must close its thought before it calls. For turns with tools, {THINKING_OFF}."
            yield name, "it is inside the thought", evidence, fix
    if answer.schema is not None or any(tool_call_malformed(answer)):
        return
    for name, kind, at in _foreign_calls(answer, reply.content):
        if name in (call.name for call in reply.tool_calls):
            continue
        fix = f"Check that this is the template that the model was trained with. {force}"
        why = f"it is written as {kind}, where this template has {calls.example!r}" if calls else ""
        if kind == _STRIPPED:
            fix = "Have the server keep special tokens in the text, as with skip_special_tokens=False."
        elif calls and kind == "JSON" and '"name"' in calls.example:
            why = f"its JSON lacks the markers that this template has in {calls.example!r}"
        if not calls:
            why = f"it is written as {kind}, and no format for calls is known from the template"
            fix = (
                "This template cannot write a call, and nor can the named formats. Load the model's "
                "original template, with --chat-template-file in llama-server. If that has no tools "
                "either, the model was not trained to call them: use one that was."
            )
        yield name, why, Evidence.near("The content has", reply.content, at), fix


def _foreign_calls(answer: Answer, text: str) -> Iterator[tuple[str, str, int]]:
    """What looks like a call in any family's format: the tool, the kind of format, and the place."""
    tools, bare = answer.tools or {}, _FENCE.sub("", text).strip()
    unquoted = _INLINE_CODE.sub(lambda code: " " * len(code[0]), text)
    # With a name that no tool has, only a reply that is nothing but a call counts.
    is_all = bare[:1] + bare[-1:] in ("{}", "[]", "<>") and _HAS_ARGUMENTS.search(bare)
    for kind, pattern in _OTHER_FORMATS.items():
        for found in re.finditer(pattern, unquoted, re.DOTALL):
            if found[1] in tools or (is_all and "JSON" in kind):
                is_fenced = text.count("```", 0, found.start()) % 2
                yield found[1], kind + " in a code fence" * is_fenced, found.start()
    if (call := _IN_PYTHON.match(bare)) and call[1] in tools and bare.endswith((")", ")]")):
        yield call[1], "Python", 0
    if (call := _WITHOUT_MARKERS.match(bare)) and call[1] in tools and bare.endswith("}"):
        yield call[1], _STRIPPED, 0


def tool_call_invalid(answer: Answer, gaps: list[str]) -> Iterator[Finding]:
    tools = answer.tools
    if tools is None:
        if answer.reply.tool_calls:
            gaps.append("the calls' names and arguments, since no tools were given")
        return
    for number, call in enumerate(answer.reply.tool_calls):
        arguments = call.as_openai()["function"]["arguments"]
        evidence = Evidence("The call", text=f"{call.name} {arguments}"[:300])
        if call.name not in tools:
            offered = f"offers {some_of(list(tools), 8)}" if tools else "has no tools"
            message = f"tool_calls[{number}] names {call.name!r:.80}, but the request {offered}."
            fix = suggest(call.name, list(tools)) if tools else "Send the tools with the request."
            yield Finding("tool-call-invalid", ERROR, message, evidence, fix)
        elif fault := broken(tools[call.name], call.arguments, "arguments", gaps):
            message = f"tool_calls[{number}] breaks the schema of {call.name}. {fault}"
            fix = "Send the error back as the tool's result, so that the model can try again."
            yield Finding("tool-call-invalid", ERROR, message, evidence, fix)


def constraint_broken(answer: Answer, gaps: list[str]) -> Iterator[Finding]:
    """Report a reply that is not what `tool_choice` or the schema asked for. An engine may drop those."""
    reply, choice = answer.reply, answer.tool_choice
    if answer.is_cut_off or answer.word or answer.ending == StopKind.CANCELLED:
        return
    evidence = Evidence("The content", text=reply.content[:200])
    if choice not in ("auto", "none") and not reply.tool_calls:
        message = "tool_choice asks for a tool call, and the reply has none."
        fix = "Use a server that reads it: llama-server does with --jinja, and Ollama does not."
        yield Finding("setting-ignored", ERROR, message, evidence, fix)
    if answer.fields.get("parallel_tool_calls") is False and len(reply.tool_calls) > 1:
        message = f"parallel_tool_calls is false, and the reply has {len(reply.tool_calls)} calls."
        evidence = Evidence(
            "It calls", text=", ".join(call.name for call in reply.tool_calls)[:200]
        )
        fix = "Run only the first, or use a server that reads the field, as llama-server does."
        yield Finding("setting-ignored", ERROR, message, evidence, fix)
    if answer.fields.get("grammar"):
        gaps.append("whether the reply fits the request's grammar")
    if answer.schema is None or reply.tool_calls:
        return
    try:
        fault = broken(answer.schema, json.loads(reply.content), "content", gaps)
    except (ValueError, RecursionError) as error:
        fault = f"The content is not JSON: {error}."
    if fault:
        message = f"The engine did not enforce the request's schema. {fault}"
        fix = "Check each reply yourself, or simplify the schema."
        yield Finding("schema-unsupported", ERROR, message, evidence, fix)


def broken(schema: Any, value: Any, name: str, gaps: list[str]) -> str | None:
    """Where and how a value breaks a JSON schema, in a sentence. None if it fits."""
    import jsonschema  # only when needed, since it is slow to import
    import referencing

    def pattern(validator: Any, wanted: str, text: Any, schema: Any) -> Iterator[Exception]:
        if isinstance(text, str) and not regex.search(wanted, text, timeout=_PATTERN_SECONDS):
            yield jsonschema.ValidationError(f"{text!r:.80} does not match {wanted!r}")

    try:
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        kind.check_schema(schema)
        kind = jsonschema.validators.extend(kind, {"pattern": pattern})  # type: ignore[no-untyped-call]
        # With a registry of its own, it fetches no $ref from the web.
        errors = kind(schema, registry=referencing.Registry()).iter_errors(value)
        error = jsonschema.exceptions.best_match(errors)
    except Exception as why:  # a faulty schema makes jsonschema raise errors of many kinds
        reason = (str(why).splitlines() or [type(why).__name__])[0]
        gaps.append(f"the reply's {name}, since its schema could not be applied ({reason:.100})")
        return None
    return error and f"At {name}{error.json_path[1:]}: {error.message:.200}."
