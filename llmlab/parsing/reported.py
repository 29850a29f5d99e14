"""A reply that a server has already parsed, from the message in its response."""

from collections.abc import Mapping
from typing import Any

from llmlab.parsing.reply import Problem, Reply, ToolCall
from llmlab.parsing.values import Malformed, whole_value

_NOTE = "A server parsed this reply, so the text that the model wrote is not known."


def reported_reply(message: Mapping[str, Any]) -> Reply:
    """From an assistant's message in OpenAI's format, or in Ollama's."""
    thoughts = (message.get(name) for name in ("reasoning_content", "reasoning", "thinking"))
    reasoning = str(next(filter(None, thoughts), ""))
    calls, problems = [], []
    for number, call in enumerate(message.get("tool_calls") or ()):
        function = call.get("function") or {}
        given = function.get("arguments") or {}
        try:
            arguments = whole_value(given) if isinstance(given, str) else given
            if not isinstance(arguments, Mapping):
                raise Malformed(0, "they are not an object")
        except Malformed as fault:
            why = f"The arguments of tool_calls[{number}] do not parse: {fault}."
            problems.append(Problem("tool-call-malformed", fault.at, why))
            continue
        id, name = (str(each or "") for each in (call.get("id"), function.get("name")))
        written = given if isinstance(given, str) else ""
        calls.append(ToolCall(id, name, dict(arguments), written=written))
    return Reply(str(message.get("content") or ""), reasoning, calls, problems, notes=(_NOTE,))
