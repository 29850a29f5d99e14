"""Is a template sound beyond a plain chat? It is tried on a long one, a tool loop and a thought.

There is no second template to hold it against, so it is held against itself: each input must come
out, each marker that opens must close, and turns of one kind must be written alike.
"""

import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from llmlab.checks import some_of
from llmlab.doctor.balance import imbalances
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, ranked
from llmlab.doctor.markers import markers_in
from llmlab.errors import InputError, TemplateError
from llmlab.templates.environment import LLAMA_CPP, READS_REASONING, REASONING
from llmlab.templates.examples import ASKS, CHAT, REQUESTS, RESULTS, SYSTEM, THOUGHT
from llmlab.templates.markers import turn_markers
from llmlab.tokenizer.spellings import END_OF_GENERATION
from llmlab.tokenizer.token import Token

_SPEAKER = re.compile(r"assistant|model|bot|\bai\b", re.IGNORECASE)
_WANTS_NULL = re.compile(r"content'?\]? is none")
ROLES = ("system", "user", "assistant", "tool")
_ROLE_TEST = re.compile(r"""role\W{0,2}(?: *\| *lower)? *[=!]= *['"](\w+)['"]""")
_ALWAYS_TRUE = re.compile(r"\b(if|and)\s+\(?true\b", re.IGNORECASE)
ANSWER, RESULT = CHAT[1]["content"], RESULTS[0]["content"]


@dataclass(frozen=True)
class Tried:
    """One of the built-in requests, rendered."""

    name: str
    text: str

    def between(self, first: str, second: str | None) -> str:
        """What stands after the last place that has `first`, up to `second` or the end."""
        after = self.text.rpartition(first)[2] if first in self.text else ""
        return after.partition(second)[0] if second else after

    def evidence(self, text: str | None = None) -> Evidence:
        return Evidence(f"With {self.name}, it writes", text=(text or self.text)[-400:])


def structure(exam: Exam) -> Iterator[Finding]:
    """One finding for each code at most, and none if a plain chat already fails."""
    if not (exam.template and exam.turns):
        exam.gaps += ["long chats, tools and thoughts, since a short chat fails"] * bool(
            exam.source
        )
        return
    checks = (
        _mistyped_role,
        _long_chat,
        _always_opens,
        _tools,
        _tool_loop,
        _thought,
        _in_the_other_engine,
    )
    found: list[Finding] = []
    for check in checks:
        try:
            found += check(exam)
        except InputError as error:  # an engine refuses the user's own variables
            exam.gaps.append(f"some kinds of conversation ({str(error).split('. ')[0]})")
    yield from {finding.code: finding for finding in reversed(ranked(found))}.values()


def call_closer(exam: Exam) -> Token | None:
    """The stop token after a tool call, which need not be the one after an answer."""
    with suppress(TemplateError):
        if exam.turns and "tool_calls" in _words(exam):
            after = _tried(exam, "a tool loop").between("Thursday", "Sunny spells.")
            markers = markers_in(after, exam.tokenizer)
            return next((t for t in markers if t.id in exam.vocabulary.stop_ids), None)
    return None


def _engines(exam: Exam) -> list[str]:
    """Those that render a plain chat, with the chosen one first."""
    working = [engine for engine, trial in exam.trials.items() if trial.template]
    return sorted(working, key=lambda engine: engine != exam.given.engine)


def _tried(exam: Exam, name: str, engine: str | None = None) -> Tried:
    body = {"tools": exam.trial.supplied.get("tools"), **REQUESTS[name]}
    if (engine or _engines(exam)[0]) == LLAMA_CPP:
        return Tried(name, exam.requested(body, LLAMA_CPP).text)
    # transformers leaves it to its caller to give arguments in the form that the template wants.
    opens = body.get("add_generation_prompt", True)
    return Tried(name, exam.served(body["messages"], opens, tools=body["tools"]).text)


def _in_the_other_engine(exam: Exam) -> Iterator[Finding]:
    for engine in _engines(exam)[1:] if "tool_calls" in _words(exam) else ():
        try:
            _tried(exam, "a tool loop", engine)
        except TemplateError as error:
            yield replace(_fails(exam, "a tool loop", error, engine), severity=INFO)


def _words(exam: Exam) -> set[str]:
    return set(re.findall(r"\w+", exam.source or ""))


def _mistyped_role(exam: Exam) -> Iterator[Finding]:
    for test in _ROLE_TEST.finditer(exam.source or ""):
        near = difflib.get_close_matches(test[1], ROLES, 1, 0.8)
        if near and test[1].lower() not in ROLES:
            line = test.string.count("\n", 0, test.end()) + 1
            message = f"The template tests for the role {test[1]!r}, which no client sends."
            evidence = exam.at_line(Evidence("That test is never true"), line)
            yield _warning("template-error", message, evidence, f"test for {near[0]!r}")


def _long_chat(exam: Exam) -> Iterator[Finding]:
    try:
        chat = _tried(exam, "several turns")
    except TemplateError as error:
        yield _fails(exam, "a chat of several turns", error)
        return
    texts = [message["content"] for message in CHAT]
    places = [chat.text.find(text) for text in texts]
    if places != sorted(places) or any(chat.text.count(text) != 1 for text in texts):
        message = "In a chat of several turns, a message is left out, repeated or out of order."
        yield _warning("content-dropped", message, chat.evidence(), "print each message once")
        return
    gaps = [chat.between(*pair) for pair in pairwise(texts)]
    if list(map(turn_markers, gaps[:2])) != list(map(turn_markers, gaps[2:])):
        message = "Turns of one kind are marked differently from each other."
        yield _warning("template-error", message, chat.evidence(), "write each turn alike")
    elif gaps[0].strip() == gaps[1].strip():
        message = (
            "The user's turns and the assistant's are marked alike, so nothing says who speaks."
        )
        yield _warning("template-error", message, chat.evidence(), "write each turn's role")
    yield from _unpaired(exam, chat, texts[-1])
    yield from _first_turn(chat, gaps)
    with suppress(TemplateError):  # some refuse a system message on purpose
        with_system = _tried(exam, "a system message")
        yield from _unpaired(exam, with_system, texts[0])
        ends = turn_markers(with_system.between(SYSTEM["content"], texts[0]))[:1]
        # In GLM that marker is the user's header, so it stands before the first question too.
        around_question = chat.text.partition(texts[1])[0]
        if ends and ends == turn_markers(gaps[1])[:1] and ends[0] not in around_question:
            message = f"{ends[0]} ends the system's turn and the assistant's, but not the user's."
            yield _warning("template-error", message, chat.evidence(), "write each turn alike")


def _first_turn(tried: Tried, gaps: list[str]) -> Iterator[Finding]:
    """What opens the user's later turns must open the first one too."""
    openers = turn_markers(gaps[1])[1:] or [m for m in turn_markers(gaps[1]) if "user" in m.lower()]
    before = tried.text.partition(ASKS["content"])[0]
    if lacking := [marker for marker in openers[-1:] if marker not in before]:
        message = f"The user's later turns start with {lacking[0]}, and the first does not."
        yield _warning("template-error", message, tried.evidence(), "write each turn alike")


def _always_opens(exam: Exam) -> Iterator[Finding]:
    opened, unopened = (exam.plain([ASKS], opens) or "" for opens in (True, False))
    if opened != unopened or not exam.turns:
        return
    header = opened.partition(ASKS["content"])[2]
    # A header that follows each of the user's turns is how those end, and is never left stray.
    between_two = Tried("", exam.plain([ASKS, CHAT[2]], False) or "").between(
        ASKS["content"], CHAT[2]["content"]
    )
    is_only_last = between_two and _SPEAKER.search(header) and not _SPEAKER.search(between_two)
    if not (is_only_last or _SPEAKER.search(exam.turns.after_last_reply)):
        return
    # Some were written for serving alone: they need its variables, and never had such a test.
    thinking = exam.probe([ASKS], False, enable_thinking=True)
    is_for_serving = exam.trial.supplied.keys() - {"tools"} or opened != thinking
    has_test = "add_generation_prompt" in _words(exam) or _ALWAYS_TRUE.search(exam.source or "")
    yield Finding(
        "generation-prompt",
        INFO if is_for_serving and not has_test else WARNING,
        "The template opens the assistant's turn even when it is not asked to, so each "
        "training example will end with a stray header.",
        Evidence("With no generation prompt, it writes", text=unopened[-400:]),
        "Have the template write that header only under {% if add_generation_prompt %}.",
    )


def _tools(exam: Exam) -> Iterator[Finding]:
    if not (exam.template and "tools" in exam.template.variables):
        return
    try:
        offer = _tried(exam, "tools")
    except TemplateError as error:
        yield _fails(exam, "tools", error)
        return
    wanted = {
        "a tool's name": "timetable",
        "its description": "Lists the trains.",
        "its parameters": "station",
    }
    yield from _lost(
        offer, wanted | {"the first tool": "forecast", "the question": ASKS["content"]}
    )
    yield from _unpaired(exam, offer, ASKS["content"])


def _tool_loop(exam: Exam) -> Iterator[Finding]:
    if "tool_calls" not in _words(exam):
        yield from _results_alone(exam)
        return
    try:
        loop, later = _tried(exam, "a tool loop"), _tried(exam, "a turn after the loop")
    except TemplateError as error:
        yield _fails(exam, "a tool loop", error)
        return
    if "forecast" not in loop.between(ASKS["content"], RESULT) and _WANTS_NULL.search(
        exam.source or ""
    ):
        message = (
            "The template prints a call only if its content is null, which llama.cpp never sends."
        )
        yield replace(
            _warning("content-dropped", message, loop.evidence(), "test for both"), severity=INFO
        )
        return
    wanted = {"the question": ASKS["content"], "the tool's result": RESULT}
    if SYSTEM["content"] in (exam.plain([SYSTEM, *CHAT[:2]], False) or ""):
        wanted["the system message"] = SYSTEM["content"]
    for tried, last in ((loop, RESULT), (later, CHAT[2]["content"])):
        yield from _lost(tried, wanted | ({"the answer": ANSWER} if tried is later else {}))
        call = Tried(tried.name, tried.between(ASKS["content"], RESULT))
        yield from _lost(
            call,
            {
                "the call's name": "forecast",
                "an argument's name": "weekday",
                "an argument": "Lisbon",
                "the last argument": "Thursday",
            },
        )
        yield from _unpaired(exam, tried, last)
    yield from _around_a_call(exam, loop, later)
    yield from _two_calls(exam)


def _results_alone(exam: Exam) -> Iterator[Finding]:
    """Some templates take a call as the text of a reply, and have only its result to print."""
    if "tool" in _ROLE_TEST.findall(exam.source or ""):
        with suppress(TemplateError):
            loop = _tried(exam, "a tool loop")
            yield from _lost(loop, {"the tool's result": RESULT})
            yield from _unpaired(exam, loop, RESULT)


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
        yield _warning("content-mangled", message, loop.evidence(whole), "write well-formed calls")
    opened, continued = (
        turn_markers(loop.between(RESULT, None)),
        turn_markers(later.between(RESULT, ANSWER)),
    )
    if ANSWER in later.text and set(continued[:-1]) - set(opened):
        message = "After a tool's result, the prompt does not end as a past reply begins."
        yield _warning("generation-prompt", message, loop.evidence(), "open the turn there too")


def _two_calls(exam: Exam) -> Iterator[Finding]:
    try:
        both = _tried(exam, "two calls at once")
    except TemplateError:
        return  # some formats have one call a turn, and say so
    has_loop = re.search(r"for \w+ in [^%]*tool_calls", exam.source or "")
    wanted = {"the first call": "Lisbon", "the second call": "Rossio"}
    for finding in _lost(
        both, wanted | {"the first result": RESULT, "the second result": "Every half"}
    ):
        yield finding if has_loop else replace(finding, severity=INFO)
    yield from _unpaired(exam, both, "Every half hour.")


def _thought(exam: Exam) -> Iterator[Finding]:
    if not READS_REASONING.search(exam.source or ""):
        return
    try:
        old = _tried(exam, "an old thought")
        loop = [_tried(exam, "a tool loop")] if "tool_calls" in _words(exam) else []
    except TemplateError as error:
        yield _fails(exam, "a thought", error)
        return
    yield from _lost(old, {"the reply that follows a thought": ANSWER})
    thinking = [ASKS, CHAT[1] | dict.fromkeys(REASONING, THOUGHT)]
    last = Tried("a thought", exam.probe(thinking, False, enable_thinking=True) or "")
    if not (shown := [each for each in (last, old, *loop) if THOUGHT in each.text]):
        message = "The template reads reasoning, but prints it nowhere, not even in the last turn."
        yield _warning("content-dropped", message, last.evidence(), "print the current thought")
    for each in shown:
        before, after = (
            each.between(ASKS["content"], THOUGHT).rstrip(),
            each.between(THOUGHT, None).lstrip(),
        )
        closer = re.match(r"([<\[])/([^>\]]+.)", after)
        has_opener = (
            closer[1] + closer[2] in before if closer else before.endswith((">", "]", "thought"))
        )
        if has_opener != (after.startswith(("<", "[")) and not after.startswith("<tool")):
            message = "A thought has a marker on one side only, so it runs into the answer."
            yield _warning(
                "template-error", message, each.evidence(), "open and close each thought"
            )


def _lost(tried: Tried, wanted: dict[str, str]) -> Iterator[Finding]:
    if lost := [what for what, text in wanted.items() if text not in tried.text]:
        message = f"With {tried.name}, the template leaves out {some_of(lost)}, with no error."
        yield _warning("content-dropped", message, tried.evidence(), "print all of that")


def _unpaired(exam: Exam, tried: Tried, last: str) -> Iterator[Finding]:
    """`last` is the text of the last input."""
    assert exam.turns is not None
    start, question, rest = tried.text.partition(ASKS["content"])
    history, _, tail = (question + rest).rpartition(last)
    for fault in imbalances(start, history, tail, exam.turns, exam.source or ""):
        message = f"With {tried.name}, the markers do not pair up: {fault}."
        found = _warning(
            "template-error", message, tried.evidence(), "close each one that it opens"
        )
        # A call that is a block of code has an end of its own, which a stop string can catch.
        ends_in_fence = any(f"```\n{marker}" in history for marker in turn_markers(fault))
        yield replace(found, severity=INFO) if ends_in_fence else found


def _fails(exam: Exam, what: str, error: TemplateError, engine: str | None = None) -> Finding:
    evidence = exam.at_line(Evidence("It fails here" if error.line else "It fails"), error.line)
    where = engine or _engines(exam)[0]
    message = f"In {where}, the template renders a short chat, but not {what}. {error}"
    return Finding("template-error", ERROR, message, evidence, "Correct that line.")


def _warning(code: str, message: str, evidence: Evidence, cure: str) -> Finding:
    return Finding(code, WARNING, message, evidence, f"Have the template {cure}.")
