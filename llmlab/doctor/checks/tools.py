"""Does a template print tools, calls and their results whole, and end a turn of calls?"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import INFO, WARNING, Finding
from llmlab.doctor.trying import (
    ANSWER,
    RESULT,
    ROLE_TEST,
    Tried,
    fails,
    lost_inputs,
    try_request,
    unpaired,
    warning,
    words_in,
    working_engines,
)
from llmlab.errors import TemplateError
from llmlab.prompts.markers import markers_in
from llmlab.templates.examples import ASKS, CHAT, SYSTEM
from llmlab.templates.probe import turn_markers
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.vocabulary import END_OF_GENERATION

_WANTS_NULL = re.compile(r"content'?\]? is none")


def stop_after_call(exam: Exam) -> Token | None:
    """The stop token after a tool call, which need not be the one after an answer."""
    with suppress(TemplateError):
        if exam.turns and "tool_calls" in words_in(exam):
            after = try_request(exam, "a tool loop").between("Thursday", "Sunny spells.")
            markers = markers_in(after, exam.tokenizer)
            return next((t for t in markers if t.id in exam.vocabulary.stop_ids), None)
    return None


def tools_offered(exam: Exam) -> Iterator[Finding]:
    if not (exam.template and "tools" in exam.template.variables):
        return
    try:
        offer = try_request(exam, "tools")
    except TemplateError as error:
        yield fails(exam, "tools", error)
        return
    wanted = {
        "a tool's name": "timetable",
        "its description": "Lists the trains.",
        "its parameters": "station",
    }
    yield from lost_inputs(
        offer, wanted | {"the first tool": "forecast", "the question": ASKS["content"]}
    )
    yield from unpaired(exam, offer, ASKS["content"])


def tool_loop(exam: Exam) -> Iterator[Finding]:
    if "tool_calls" not in words_in(exam):
        yield from _results_alone(exam)
        return
    try:
        loop, later = try_request(exam, "a tool loop"), try_request(exam, "a turn after the loop")
    except TemplateError as error:
        yield fails(exam, "a tool loop", error)
        return
    if "forecast" not in loop.between(ASKS["content"], RESULT) and _WANTS_NULL.search(
        exam.source or ""
    ):
        message = (
            "The template prints a call only if its content is null, which llama.cpp never sends."
        )
        yield replace(
            warning("content-dropped", message, loop.evidence(), "test for both"), severity=INFO
        )
        return
    wanted = {"the question": ASKS["content"], "the tool's result": RESULT}
    if SYSTEM["content"] in (exam.plain([SYSTEM, *CHAT[:2]], False) or ""):
        wanted["the system message"] = SYSTEM["content"]
    for tried, last in ((loop, RESULT), (later, CHAT[2]["content"])):
        yield from lost_inputs(tried, wanted | ({"the answer": ANSWER} if tried is later else {}))
        call = Tried(tried.name, tried.between(ASKS["content"], RESULT))
        yield from lost_inputs(
            call,
            {
                "the call's name": "forecast",
                "an argument's name": "weekday",
                "an argument": "Lisbon",
                "the last argument": "Thursday",
            },
        )
        yield from unpaired(exam, tried, last)
    yield from _around_a_call(exam, loop, later)
    yield from _two_calls(exam)


def _results_alone(exam: Exam) -> Iterator[Finding]:
    """Check tool results in a template that ignores tool_calls, and takes a call as a reply's text."""
    if "tool" in ROLE_TEST.findall(exam.source or ""):
        with suppress(TemplateError):
            loop = try_request(exam, "a tool loop")
            yield from lost_inputs(loop, {"the tool's result": RESULT})
            yield from unpaired(exam, loop, RESULT)


def _around_a_call(exam: Exam, loop: Tried, later: Tried) -> Iterator[Finding]:
    after_call = loop.between("Thursday", RESULT)
    found = {token.id for token in markers_in(after_call, exam.tokenizer)}
    ends = {token.id for token in exam.enders} | exam.vocabulary.stop_ids
    # Without the model's stop tokens, only a new turn shows that the call's had to end.
    should_end = exam.has_model or found & {*exam.reply_openers}
    is_ended = found & (ends - {*exam.reply_openers}) or any(
        spelling in after_call and spelling not in exam.vocabulary.ids
        for spelling in END_OF_GENERATION
    )
    if after_call and exam.enders and should_end and not is_ended:
        message = "No stop token follows a tool call, so the model will go on to make up the tool's result."
        fix = f"Have the template write {exam.enders[0].text} after a turn of calls."
        evidence = loop.evidence("Thursday" + after_call)
        yield Finding("closer-not-stop", WARNING, message, evidence, fix)
    whole = loop.between(ASKS["content"], None)
    if any(whole.count(a) != whole.count(b) for a, b in ("{}", "()")) or whole.count('"') % 2:
        message = "A call or its result has a bracket or a quote that is not closed."
        yield warning("content-mangled", message, loop.evidence(whole), "write well-formed calls")
    opened, continued = (
        turn_markers(loop.between(RESULT, None)),
        turn_markers(later.between(RESULT, ANSWER)),
    )
    if ANSWER in later.text and set(continued[:-1]) - set(opened):
        message = "After a tool's result, the prompt does not end as a past reply begins."
        yield warning("generation-prompt", message, loop.evidence(), "open the turn there too")


def _two_calls(exam: Exam) -> Iterator[Finding]:
    try:
        both = try_request(exam, "two calls at once")
    except TemplateError:
        return  # some formats have one call a turn, and say so
    has_loop = re.search(r"for \w+ in [^%]*tool_calls", exam.source or "")
    wanted = {"the first call": "Lisbon", "the second call": "Rossio"}
    for finding in lost_inputs(
        both, wanted | {"the first result": RESULT, "the second result": "Every half"}
    ):
        yield finding if has_loop else replace(finding, severity=INFO)
    yield from unpaired(exam, both, "Every half hour.")


def in_the_other_engine(exam: Exam) -> Iterator[Finding]:
    for engine in working_engines(exam)[1:] if "tool_calls" in words_in(exam) else ():
        try:
            try_request(exam, "a tool loop", engine)
        except TemplateError as error:
            yield replace(fails(exam, "a tool loop", error, engine), severity=INFO)
