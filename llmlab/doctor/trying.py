"""Trying a template on the built-in requests, and the findings that any such try can give."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from llmlab.checks import some_of
from llmlab.doctor.balance import imbalances
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding
from llmlab.errors import TemplateError
from llmlab.templates.environment import LLAMA_CPP
from llmlab.templates.examples import ASKS, CHAT, REQUESTS, RESULTS
from llmlab.templates.probe import turn_markers

ANSWER, RESULT = CHAT[1]["content"], RESULTS[0]["content"]
ROLE_TEST = re.compile(r"""role\W{0,2}(?: *\| *lower)? *[=!]= *['"](\w+)['"]""")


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


def working_engines(exam: Exam) -> list[str]:
    """Those that render a plain chat, with the chosen one first."""
    working = [engine for engine, trial in exam.trials.items() if trial.template]
    return sorted(working, key=lambda engine: engine != exam.given.engine)


def try_request(exam: Exam, name: str, engine: str | None = None) -> Tried:
    body = {"tools": exam.trial.supplied.get("tools"), **REQUESTS[name]}
    if (engine or working_engines(exam)[0]) == LLAMA_CPP:
        return Tried(name, exam.requested(body, LLAMA_CPP).text)
    # transformers leaves it to its caller to give arguments in the form that the template wants.
    opens = body.get("add_generation_prompt", True)
    return Tried(name, exam.served(body["messages"], opens, tools=body["tools"]).text)


def words_in(exam: Exam) -> set[str]:
    return set(re.findall(r"\w+", exam.source or ""))


def lost_inputs(tried: Tried, wanted: dict[str, str]) -> Iterator[Finding]:
    if lost := [what for what, text in wanted.items() if text not in tried.text]:
        message = f"With {tried.name}, the template leaves out {some_of(lost)}, with no error."
        yield warning("content-dropped", message, tried.evidence(), "print all of that")


def unpaired(exam: Exam, tried: Tried, last: str) -> Iterator[Finding]:
    """`last` is the text of the last input."""
    assert exam.turns is not None
    start, question, rest = tried.text.partition(ASKS["content"])
    history, _, tail = (question + rest).rpartition(last)
    for fault in imbalances(start, history, tail, exam.turns, exam.source or ""):
        message = f"With {tried.name}, the markers do not pair up: {fault}."
        found = warning("template-error", message, tried.evidence(), "close each one that it opens")
        # A call that is a block of code has an end of its own, which a stop string can catch.
        ends_in_fence = any(f"```\n{marker}" in history for marker in turn_markers(fault))
        yield replace(found, severity=INFO) if ends_in_fence else found


def fails(exam: Exam, what: str, error: TemplateError, engine: str | None = None) -> Finding:
    evidence = exam.at_line(Evidence("It fails here" if error.line else "It fails"), error.line)
    where = engine or working_engines(exam)[0]
    message = f"In {where}, the template renders a short chat, but not {what}. {error}"
    return Finding("template-error", ERROR, message, evidence, "Correct that line.")


def warning(code: str, message: str, evidence: Evidence, cure: str) -> Finding:
    return Finding(code, WARNING, message, evidence, f"Have the template {cure}.")
