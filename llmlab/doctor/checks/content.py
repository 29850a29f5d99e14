"""Does the template print each input once and unchanged, and the same way on the next turn?"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from datetime import datetime
from typing import Any, NamedTuple

from llmlab.cache.memory import states
from llmlab.cache.reuse import common_prefix
from llmlab.checks import some_of
from llmlab.doctor.exam import SYSTEM, TOOLS, Exam
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, is_python
from llmlab.doctor.remedies import same_template_mended
from llmlab.errors import LLMLabError
from llmlab.prompts.forecast import memory_of
from llmlab.templates.messages import Message
from llmlab.templates.probe import ANSWERS, PROBE
from llmlab.templates.rendered import Rendered, overlapping

CHAT = [{"role": "system", "content": SYSTEM}, *PROBE]
THOUGHT = "<think>\nzq7thought\n</think>\n\n"
ANOTHER_DAY = datetime(2001, 2, 3, 4, 5, 6)
MARK = "zq7mark<&"
DATA = json.dumps({"word": MARK})
_HARMS = {
    "HTML-escaped": r"zq7mark(&lt;|\\u003c)",
    "as a Python literal": r"'\w+': 'zq7mark",
    "JSON-encoded twice": r'\\"word\\": \\"zq7mark',
}


def content_dropped(exam: Exam) -> Iterator[Finding]:
    if not exam.template:
        return
    # Each shape with a system message and without. Some templates refuse one on purpose.
    for shape, chat, opens in (("when serving", CHAT, True), ("in training", CHAT[:3], False)):
        for messages in (chat, chat[1:]):
            if (text := exam.plain(messages, opens)) is None:
                continue
            if wrong := {m["role"]: n for m in messages if (n := text.count(m["content"])) != 1}:
                yield _dropped_from_any_chat(exam, shape, wrong, text)
                return
    if exam.given.messages:
        yield from _dropped_from_the_users(exam, exam.given.messages)


def _dropped_from_any_chat(exam: Exam, shape: str, wrong: dict[str, int], text: str) -> Finding:
    verb = "repeats" if all(wrong.values()) else "leaves out"
    roles = [role for role, count in wrong.items() if count == 0] or list(wrong)
    what = f"{verb} the {' and '.join(roles)} message{'s' * (len(roles) > 1)}"
    message = f"The template {what} {shape}, with no error."
    evidence = exam.evidence("A whole chat renders as", text[-400:])
    by_hand = "Have the template print each message's content once."
    if shape == "in training":
        message += " A fine-tune will not be trained on what it is later served."
        return Finding("content-dropped", WARNING, message, evidence, by_hand)
    if wrong == {"system": 0} and SYSTEM in exam.served(CHAT).text:
        fix = "Put the system text at the start of the first message, or use a newer template."
        ours = "moves it into the first message"
        return Finding("content-dropped", WARNING, message, evidence, fix, ours, "loses it")
    changes, fix = same_template_mended(exam, by_hand)
    return Finding("content-dropped", ERROR, message, evidence, fix, changes=changes)


def _dropped_from_the_users(exam: Exam, messages: Sequence[Message]) -> Iterator[Finding]:
    """Find the fields of the user's messages that the template leaves out, by tagging each in a copy.

    Reasoning is not tagged, since templates drop old thoughts on purpose.
    """
    copy: Any = deepcopy({"messages": list(messages), "tools": exam.given.variables.get("tools")})
    fields = list(_fields(copy))
    for number, (_, holder, key) in enumerate(fields):
        holder[key] += f"zq7n{number}x"
    tools = {"tools": copy["tools"]} if copy["tools"] else {}
    texts = {"transformers": exam.probe(copy["messages"], True, **tools)}
    try:
        texts["llama.cpp"] = exam.served(copy["messages"], **tools).text
    except LLMLabError:
        texts["llama.cpp"] = None
    found = {name: set(re.findall(r"zq7n(\d+)x", t)) for name, t in texts.items() if t is not None}
    lost = {
        name: [path for n, (path, *_) in enumerate(fields) if str(n) not in kept]
        for name, kept in found.items()
    }
    if paths := max(lost.values(), key=len, default=[]):
        verdict = {name: "loses it" if gone else "keeps it" for name, gone in lost.items()}
        yield Finding(
            "content-dropped",
            WARNING,
            f"The template leaves out {some_of(paths, 5)}, with no error"
            + (", so the model will never see that." if all(lost.values()) else ", in one engine."),
            exam.evidence(
                "The prompt ends",
                re.sub(r"zq7n\d+x", "", texts["transformers"] or texts["llama.cpp"] or "")[-300:],
            ),
            "Use the model's original template if that reads tools, or else another model."
            if paths[0].startswith("tools")
            else "Move that text into a message that the template prints, or use one that has this "
            "role or field.",
            verdict.get("llama.cpp", "fails"),
            verdict.get("transformers", "fails"),
        )


def _fields(request: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The path of each text that should reach the model, with the dict and the key that hold it."""
    places = []
    for index, message in enumerate(request["messages"]):
        places += [(f"messages[{index}].content", message, "content")]
        places += [
            (f"messages[{index}].content", part, "text") for part in _dicts(message.get("content"))
        ]
        places += [
            (f"messages[{index}].tool_calls", c.get("function", c), "name")
            for c in _dicts(message.get("tool_calls"))
        ]
    places += [
        (f"tools[{i}]", tool.get("function", tool), "name")
        for i, tool in enumerate(_dicts(request["tools"]))
    ]
    for path, holder, key in places:
        if isinstance(holder, dict) and isinstance(holder.get(key), str) and holder[key].strip():
            yield path, holder, key


def _dicts(value: Any) -> list[dict[str, Any]]:
    items = value if isinstance(value, list | tuple) else ()
    return [item for item in items if isinstance(item, dict)]


class Shape(NamedTuple):
    """One form in which a client may send text, a chat in that form, and a test for a message in it."""

    name: str
    chat: list[dict[str, Any]]
    is_in: Callable[[Message], Any]


def _calling(arguments: Any, result: str = "ok") -> list[dict[str, Any]]:
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": "lookup", "arguments": arguments},
    }
    answer = {"role": "tool", "name": "lookup", "tool_call_id": "call00001", "content": result}
    return [PROBE[0], {"role": "assistant", "content": "", "tool_calls": [call]}, answer]


def _arguments(message: Message) -> list[Any]:
    functions = [call.get("function", call) for call in _dicts(message.get("tool_calls"))]
    return [function.get("arguments") for function in _dicts(functions)]


PLAIN = Shape("plain text", [{"role": "user", "content": MARK}], lambda message: True)
SHAPES = (
    Shape(
        "content as a list of parts",
        [{"role": "user", "content": [{"type": "text", "text": MARK}]}],
        lambda message: _dicts(message.get("content")),
    ),
    Shape(
        "tool arguments as a JSON string",
        _calling(DATA),
        lambda m: any(isinstance(a, str) for a in _arguments(m)),
    ),
    Shape("tool arguments as an object", _calling({"word": MARK}), lambda m: _dicts(_arguments(m))),
    Shape(
        "a tool's result in JSON",
        _calling({}, DATA),
        lambda m: m["role"] == "tool" and '"' in str(m.get("content")),
    ),
)


def content_mangled(exam: Exam) -> Iterator[Finding]:
    if not exam.template:
        return
    text = exam.plain(PLAIN.chat, True)
    if harm := _harm(text):
        changes, fix = same_template_mended(exam, "Have the template print content as it is.")
        message = f"Every message comes out {harm}, so the model does not read what was written."
        yield Finding("content-mangled", ERROR, message, _around(exam, text), fix, changes=changes)
        return
    unsent = []
    for shape in SHAPES:
        tools: dict[str, Any] = {"tools": TOOLS} if len(shape.chat) > 1 else {}
        text = exam.probe(shape.chat, True, **tools)
        if not (harm := _harm(text)):
            continue
        if not any(map(shape.is_in, exam.given.messages or ())):
            unsent.append((f"{shape.name} would come out {harm}", text))
            continue
        message = f"These messages have {shape.name}, which comes out {harm}."
        ours = (
            "does the same" if _harm(exam.served(shape.chat, **tools).text) else "converts it first"
        )
        fix = "Send it in the other form (text or object), or have the template test `is string` first."
        yield Finding(
            "content-mangled", WARNING, message, _around(exam, text), fix, ours, "mangles it"
        )
    if unsent:
        message = f"If you send it, {'; '.join(story for story, _ in unsent)}."
        yield Finding(
            "content-mangled", INFO, message, _around(exam, unsent[0][1]), "Nothing, unless you do."
        )


def _harm(text: str | None) -> str | None:
    return next((harm for harm, pattern in _HARMS.items() if re.search(pattern, text or "")), None)


def _around(exam: Exam, text: str | None) -> Evidence:
    before, _, after = (text or "").rpartition("zq7mark")
    return Evidence('The text "word<&" comes out as', text=f"{before[-50:]}word{after[:30]}")


def history_rewritten(exam: Exam) -> Iterator[Finding]:
    if not exam.turns:
        return
    chat = CHAT if exam.plain(CHAT, True) is not None else PROBE
    first, second = (exam.plain(chat[:end], True) or "" for end in (-2, None))
    thinking = [PROBE[0], {"role": "assistant", "content": THOUGHT + ANSWERS}, PROBE[2]]
    if not second.startswith(first):
        at = common_prefix(first, second)
        what = "The prompt for one turn is not the start of the prompt for the next"
        evidence = exam.evidence("This is in the first, and not in the second", first[at:][:80])
        evidence = exam.at_line(evidence, _line(exam.traced(chat[:-2], True), at))
    elif "zq7thought" not in (exam.plain(thinking, True) or "zq7thought"):
        what = "The template drops the reasoning from earlier replies"
        evidence = exam.evidence("This goes", THOUGHT.replace("zq7thought", "Hm"), writes=ANSWERS)
    else:
        return
    message = f"{what}. So at every turn, the cache loses everything from there on."
    if exam.has_model and exam.model and states(memory_of(exam.model)[0]):
        message += (
            " Recurrent layers cannot rewind, so this model goes further back, to a checkpoint."
        )
    fix = "Nothing, if the model was trained this way."
    fix += " model.forecast(first, second) gives the cost." if is_python() else ""
    yield Finding("history-rewritten", INFO, message, evidence, fix)


def clock_in_template(exam: Exam) -> Iterator[Finding]:
    if not exam.template or "strftime_now" not in exam.template.variables:
        return
    one, other = exam.traced(PROBE, True), exam.traced(PROBE, True, now=ANOTHER_DAY)
    if one.text != other.text:
        at = common_prefix(one.text, other.text)
        evidence = exam.evidence("On one day it writes", one.text[max(at - 24, 0) : at + 12])
        yield Finding(
            "clock-in-template",
            INFO,
            "The template prints the date or the time. When that changes, so does the prompt: the "
            "cache misses, and a seed no longer gives the same reply.",
            exam.at_line(evidence, _line(one, at)),
            "To repeat a run, write a fixed date into the template"
            + (", or pass now= to model.prompt." if is_python() else "."),
        )


def _line(rendered: Rendered, at: int) -> int | None:
    return next((span.line for span in overlapping(rendered.spans, at, at + 1)), None)
