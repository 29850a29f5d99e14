"""A reply coloured by what each part was read as, its message, and that message in the next prompt."""

import json
from collections.abc import Iterator

from markupsafe import Markup

from llmlab.doctor.answer import answer_for
from llmlab.doctor.checks.replies import reply_findings
from llmlab.errors import LLMLabError
from llmlab.experiments.round_trip import RoundTrip, round_trip
from llmlab.parsing.reply import Kind, Reply
from llmlab.views import words
from llmlab.views.page import fill, page
from llmlab.views.report import finding_view

MOST_CHARACTERS, BEFORE, AFTER = 5000, 30, 90  # the last two are tokens around a difference
LABELS = {
    Kind.REASONING: "thought",
    Kind.CONTENT: "content",
    Kind.TOOL_CALL: "tool call",
    Kind.MARKER: "marker",
    Kind.UNPARSED: "call that did not parse",
    Kind.END: "end of turn",
}


def parsed_view(reply: Reply) -> Markup:
    """The whole round trip. What cannot be worked out is named in its place."""
    try:
        return round_trip_view(round_trip(reply))
    except LLMLabError as error:
        return _read(reply) + fill("remark", note=f"The next prompt is not shown. {error}")


def round_trip_view(trip: RoundTrip) -> Markup:
    start = max(min(trip.shared, len(trip.written)) - BEFORE, 0)
    sides = [("This turn", trip.written), ("The next prompt", trip.next_prompt.tokens)]
    shown = [
        (name, tokens, range(len(tokens))[start : trip.shared + AFTER]) for name, tokens in sides
    ]
    return _read(trip.reply) + fill("round_trip", trip=trip, sides=shown, origin=words.origin)


def _read(reply: Reply) -> Markup:
    first = reply.problems[0].at if reply.problems else None
    at = page("parsed", len(reply.text), MOST_CHARACTERS, first)
    message = json.dumps(reply.message, indent=2, ensure_ascii=False)
    findings = list(reply_findings(answer_for(reply), gaps := list[str]()))
    codes = {finding.code for finding in findings}
    notes = [
        *reply.notes,
        *(str(problem) for problem in reply.problems[:8] if problem.code not in codes),
    ]
    notes += [
        f"Not checked: {gap}." for gap in gaps if not any(n.rstrip(".") in gap for n in notes)
    ]
    view = fill(
        "parsed",
        reply=reply,
        at=at,
        stretches=[(shown, list(_parts(reply, shown))) for shown in at.parts],
        labels=LABELS,
        message=message,
        message_at=page("message", len(message), MOST_CHARACTERS),
        notes=notes,
    )
    return view + Markup().join(map(finding_view, findings[:8]))


def _parts(reply: Reply, shown: range) -> Iterator[tuple[str, Kind | None]]:
    """The text of each span among the characters `shown`. A part with no kind marks a problem."""
    faults = {problem.at for problem in reply.problems}
    for span in reply.spans:
        start, end = max(span.start, shown.start), min(span.end, shown.stop)
        for cut in sorted(at for at in {end, *faults} if start <= at <= end) if start < end else ():
            yield reply.text[start:cut], span.kind
            if cut in faults:
                faults.remove(cut)
                yield "", None
            start = cut
