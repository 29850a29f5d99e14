"""Will the cache be any use from one turn to the next?"""

from collections.abc import Iterator
from datetime import datetime

from llmlab.cache.reuse import common_prefix
from llmlab.doctor.checks.content import CHAT
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import INFO, Finding
from llmlab.doctor.wording import is_python
from llmlab.templates.probe import ANSWERS, PROBE
from llmlab.templates.rendered import Rendered, overlapping

THOUGHT = "<think>\nzq7thought\n</think>\n\n"
ANOTHER_DAY = datetime(2001, 2, 3, 4, 5, 6)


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
