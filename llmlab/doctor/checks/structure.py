"""Is a template sound beyond a plain chat? It is tried on a long one, a tool loop and a thought.

There is no reference template to compare with, so it is checked for consistency: each input must
come out, each marker that opens must close, and turns of one kind must be written alike.
"""

import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

from llmlab.doctor.checks.tools import in_the_other_engine, tool_loop, tools_offered
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import INFO, WARNING, Evidence, Finding, ranked
from llmlab.doctor.trying import (
    ANSWER,
    ROLE_TEST,
    Tried,
    fails,
    lost_inputs,
    try_request,
    unpaired,
    warning,
    words_in,
)
from llmlab.errors import InputError, TemplateError
from llmlab.templates.environment import READS_REASONING, REASONING
from llmlab.templates.examples import ASKS, CHAT, SYSTEM, THOUGHT
from llmlab.templates.probe import turn_markers

_SPEAKER = re.compile(r"assistant|model|bot|\bai\b", re.IGNORECASE)
ROLES = ("system", "user", "assistant", "tool")
_ALWAYS_TRUE = re.compile(r"\b(if|and)\s+\(?true\b", re.IGNORECASE)


def structure(exam: Exam) -> Iterator[Finding]:
    """Run the checks of structure, if a plain chat renders. Only each code's worst finding is kept."""
    if not (exam.template and exam.turns):
        if exam.source:
            exam.gaps.append("long chats, tools and thoughts, since a short chat fails")
        return
    checks = (
        _mistyped_role,
        _long_chat,
        _always_opens,
        tools_offered,
        tool_loop,
        _thought,
        in_the_other_engine,
    )
    found: list[Finding] = []
    for check in checks:
        try:
            found += check(exam)
        except InputError as error:  # an engine refuses the user's own variables
            exam.gaps.append(f"some kinds of conversation ({str(error).split('. ')[0]})")
    yield from {finding.code: finding for finding in reversed(ranked(found))}.values()


def _mistyped_role(exam: Exam) -> Iterator[Finding]:
    for test in ROLE_TEST.finditer(exam.source or ""):
        near = difflib.get_close_matches(test[1], ROLES, 1, 0.8)
        if near and test[1].lower() not in ROLES:
            line = test.string.count("\n", 0, test.end()) + 1
            message = f"The template tests for the role {test[1]!r}, which no client sends."
            evidence = exam.at_line(Evidence("That test is never true"), line)
            yield warning("template-error", message, evidence, f"test for {near[0]!r}")


def _long_chat(exam: Exam) -> Iterator[Finding]:
    try:
        chat = try_request(exam, "several turns")
    except TemplateError as error:
        yield fails(exam, "a chat of several turns", error)
        return
    texts = [message["content"] for message in CHAT]
    places = [chat.text.find(text) for text in texts]
    if places != sorted(places) or any(chat.text.count(text) != 1 for text in texts):
        message = "In a chat of several turns, a message is left out, repeated or out of order."
        yield warning("content-dropped", message, chat.evidence(), "print each message once")
        return
    gaps = [chat.between(*pair) for pair in pairwise(texts)]
    if list(map(turn_markers, gaps[:2])) != list(map(turn_markers, gaps[2:])):
        message = "Turns of one kind are marked differently from each other."
        yield warning("template-error", message, chat.evidence(), "write each turn alike")
    elif gaps[0].strip() == gaps[1].strip():
        message = (
            "The user's turns and the assistant's are marked alike, so nothing says who speaks."
        )
        yield warning("template-error", message, chat.evidence(), "write each turn's role")
    yield from unpaired(exam, chat, texts[-1])
    yield from _first_turn(chat, gaps)
    with suppress(TemplateError):  # some refuse a system message on purpose
        with_system = try_request(exam, "a system message")
        yield from unpaired(exam, with_system, texts[0])
        ends = turn_markers(with_system.between(SYSTEM["content"], texts[0]))[:1]
        # In GLM that marker is the user's header, so it stands before the first question too.
        around_question = chat.text.partition(texts[1])[0]
        if ends and ends == turn_markers(gaps[1])[:1] and ends[0] not in around_question:
            message = f"{ends[0]} ends the system's turn and the assistant's, but not the user's."
            yield warning("template-error", message, chat.evidence(), "write each turn alike")


def _first_turn(tried: Tried, gaps: list[str]) -> Iterator[Finding]:
    """Report a first user turn that lacks the marker which opens the later ones."""
    openers = turn_markers(gaps[1])[1:] or [m for m in turn_markers(gaps[1]) if "user" in m.lower()]
    before = tried.text.partition(ASKS["content"])[0]
    if lacking := [marker for marker in openers[-1:] if marker not in before]:
        message = f"The user's later turns start with {lacking[0]}, and the first does not."
        yield warning("template-error", message, tried.evidence(), "write each turn alike")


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
    has_test = "add_generation_prompt" in words_in(exam) or _ALWAYS_TRUE.search(exam.source or "")
    yield Finding(
        "generation-prompt",
        INFO if is_for_serving and not has_test else WARNING,
        "The template opens the assistant's turn even when it is not asked to, so each "
        "training example will end with a stray header.",
        Evidence("With no generation prompt, it writes", text=unopened[-400:]),
        "Have the template write that header only under {% if add_generation_prompt %}.",
    )


def _thought(exam: Exam) -> Iterator[Finding]:
    if not READS_REASONING.search(exam.source or ""):
        return
    try:
        old = try_request(exam, "an old thought")
        loop = [try_request(exam, "a tool loop")] if "tool_calls" in words_in(exam) else []
    except TemplateError as error:
        yield fails(exam, "a thought", error)
        return
    yield from lost_inputs(old, {"the reply that follows a thought": ANSWER})
    thinking = [ASKS, CHAT[1] | dict.fromkeys(REASONING, THOUGHT)]
    last = Tried("a thought", exam.probe(thinking, False, enable_thinking=True) or "")
    if not (shown := [each for each in (last, old, *loop) if THOUGHT in each.text]):
        message = "The template reads reasoning, but prints it nowhere, not even in the last turn."
        yield warning("content-dropped", message, last.evidence(), "print the current thought")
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
            yield warning("template-error", message, each.evidence(), "open and close each thought")
