"""Rendering the built-in requests, and checking that all the input comes out and the markers pair up."""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from itertools import groupby, pairwise

from llmlab.checks import some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding
from llmlab.errors import TemplateError
from llmlab.templates.environment import LLAMA_CPP
from llmlab.templates.examples import ASKS, CHAT, REQUESTS, RESULTS
from llmlab.templates.probe import Turns, is_in_capitals, is_unmistakable, spelled_in, turn_markers
from llmlab.tokenizer.vocabulary import END_OF_GENERATION

# Opening and closing markers are told apart by their spelling alone.
_CLOSES = re.compile(r"(?<![a-z])end|end(?![a-z])|^[<\[]/|^<[^|｜].*[|｜]>$", re.IGNORECASE)
_OPENS = re.compile(r"begin|start|^<[|｜].*[^|｜]>$", re.IGNORECASE)
_SIDE = re.compile(r"[|｜/]|[_▁:]?(?:begin|start|end)[_▁]?", re.IGNORECASE)
_THOUGHT = re.compile("think|thought", re.IGNORECASE)
_STANDS_ALONE = re.compile("think|thought|text|sentence|system|developer")
ANSWER, RESULT = CHAT[1]["content"], RESULTS[0]["content"]
ROLE_TEST = re.compile(r"""role\W{0,2}(?: *\| *lower)? *[=!]= *['"](\w+)['"]""")


@dataclass(frozen=True)
class Tried:
    """One of the built-in requests, rendered."""

    name: str
    text: str

    def between(self, first: str, second: str | None) -> str:
        """The text after the last occurrence of `first`, up to `second` or the end."""
        after = self.text.rpartition(first)[2] if first in self.text else ""
        return after.partition(second)[0] if second else after

    def evidence(self, text: str | None = None) -> Evidence:
        return Evidence(f"With {self.name}, it writes", text=(text or self.text)[-400:])


def working_engines(exam: Exam) -> list[str]:
    """The engines that can render a plain chat, with the chosen one first."""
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
    """A finding for each marker that does not pair up. `last` is the text of the last input."""
    assert exam.turns is not None
    start, question, rest = tried.text.partition(ASKS["content"])
    if (bos := exam.vocabulary.role_text("bos")) and tried.text.count(bos) == 1:
        start = start.removeprefix(bos)  # SmolVLM's is <|im_start|>, and opens nothing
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


def imbalances(start: str, history: str, tail: str, turns: Turns, source: str) -> Iterator[str]:
    """Describe each unpaired marker in a prompt.

    `start` runs up to the first question, `history` up to the last input, and `tail` to the end.
    """
    frame = "".join(astuple(turns))
    # A system text may cite a tag, so up to the question only the markers of turns count.
    written = [m for m in _markers(start) if m in frame] + _markers(history + tail)
    for opener, closer in _pairs({*written, *_markers(source)}):
        yield from _out_of_turn(written, opener, closer, may_stay_open=opener in frame + tail)
    yield from _lone(_markers(start + history + tail), frame, tail, source)
    yield from _half_cited(start, frame)
    yield from _incomplete_headers(written, turns)
    yield from _open_thoughts(_markers(history))
    for tag in re.findall(r"<(tool_\w+)>", history):
        if f"</{tag}>" not in source and f"<{tag}>" not in frame + "".join(END_OF_GENERATION):
            yield f"<{tag}> is never closed"


def _out_of_turn(
    written: list[str], opener: str, closer: str, may_stay_open: bool
) -> Iterator[str]:
    is_open = False
    for before, marker in pairwise(["", *written]):
        # A turn of calls may end with a stop token of its own.
        if marker == opener and is_open and before not in END_OF_GENERATION:
            yield f"{opener} comes twice with no {closer} between"
        elif marker == closer and not is_open:
            yield f"{closer} comes with no {opener} before it"
        is_open = marker == opener or (is_open and marker != closer)
    if is_open and not may_stay_open:
        yield f"{opener} is never closed"


def _lone(markers: list[str], usual: str, tail: str, source: str) -> Iterator[str]:
    """Report markers whose other half appears nowhere. Those of a plain chat may stand alone."""
    following = dict(pairwise([*markers, ""]))
    # In some formats a turn has an opener alone, and so may anything else.
    plain = _by_name(set(_markers(usual))).values()
    needs_closers = not any(len(alike) == 1 and _OPENS.search(alike[0]) for alike in plain)
    for name, [marker, *others] in _by_name({*markers, *_markers(source)}).items():
        if marker not in following:
            continue
        is_meant = (is_unmistakable(marker) or is_in_capitals(marker)) and "{" not in marker
        is_excused = marker in usual or _STANDS_ALONE.search(name)
        # An opener may also separate two fields of something larger, which is then closed.
        parts_fields = _CLOSES.search(following[marker]) and following[marker] not in usual
        if others or is_excused or not is_meant:
            continue
        if _CLOSES.search(marker) and marker not in END_OF_GENERATION:
            yield f"{marker} closes what nothing opened"
        elif needs_closers and _OPENS.search(marker) and not (parts_fields or marker in tail):
            yield f"{marker} is never closed"


def _half_cited(text: str, frame: str) -> Iterator[str]:
    """Report closing tags in the instructions that lack an opener. A lone opening tag is allowed."""
    markers = _markers(text)
    for closer in dict.fromkeys(m for m in markers if m.startswith("</") and m not in frame):
        opener = f"<{closer[2:]}"
        if opener in text and markers.count(closer) > markers.count(opener):
            yield f"the instructions have {closer} with no {opener} before it"


def _incomplete_headers(written: list[str], turns: Turns) -> Iterator[str]:
    """Report a missing turn marker: those in every turn of a plain chat must recur in the same order."""
    before, after = turn_markers(turns.before_reply), turn_markers(turns.after_reply)
    cycle = [marker for marker in before if marker in after]
    if len(cycle) < 2 or cycle != [marker for marker in after if marker in before]:
        return
    if any(re.search("TEXT|content", marker) for marker in cycle):
        return  # those frame the text of a turn, which a turn of calls may lack
    ends = cycle[0] in END_OF_GENERATION
    stops = {m for m in written if ends and m in END_OF_GENERATION and not _OPENS.search(m)}
    seen = [cycle[0] if marker in stops else marker for marker in written]
    following = dict(pairwise([*cycle, cycle[0]]))
    seen = [marker for marker, _ in groupby(seen)]  # a turn may end with two stop tokens
    for one, other in pairwise(marker for marker in seen if marker in cycle):
        if following[one] != other:
            yield f"{following[one]} is missing between {one} and {other}"


def _open_thoughts(history: list[str]) -> Iterator[str]:
    """Report thinking tags that are never closed. A lone closer is fine, as the prompt may open it."""
    for marker, following in pairwise([*filter(_THOUGHT.search, history), ""]):
        if re.fullmatch(r"<\w+>", marker) and following != f"</{marker[1:]}":
            yield f"{marker} is never closed"


def _pairs(markers: set[str]) -> Iterator[tuple[str, str]]:
    for name, alike in _by_name(markers).items():
        closers = [marker for marker in alike if _CLOSES.search(marker)]
        openers = [marker for marker in alike if marker not in closers]
        if len(openers) == len(closers) == 1 and not _THOUGHT.search(name):
            yield openers[0], closers[0]


def _by_name(markers: set[str]) -> dict[str, list[str]]:
    """Group markers by name: <|tool_start|> and <|tool_end|> both have the name "tool"."""
    by_name: dict[str, list[str]] = {}
    for marker in sorted(markers - {"<s>", "</s>"}):
        by_name.setdefault(_SIDE.sub("", marker).lower(), []).append(marker)
    return by_name


def _markers(text: str) -> list[str]:
    """The markers in `text`. <function=name> and <invoke name="x"> count as their bare tags."""
    bare = re.sub(r"<([\w:｜]+)[= ][^<>\n]*>", r"<\1>", text)
    return [marker for _, marker in spelled_in(bare)]
