"""A prompt, as text and as tokens, coloured by where each part came from."""

import re
from collections.abc import Iterator

from markupsafe import Markup

from llmlab.engine.addition import Addition
from llmlab.engine.diff import Diff
from llmlab.engine.prompt import Prompt
from llmlab.experiments.templates import TemplateScores
from llmlab.templates.rendered import Span, overlapping
from llmlab.views import words
from llmlab.views.page import fill
from llmlab.views.paging import page

MOST_CHARACTERS = 5000
MOST_LINES = 1000


def prompt_view(prompt: Prompt, ids: bool = True, picked: int | None = None) -> Markup:
    """With `picked`, tokens can be clicked, and the template is listed with that one's line lit."""
    token = prompt.tokens[picked] if picked is not None and prompt.tokens else None
    source = prompt.chat.template.source if prompt.chat and token else ""
    lines = re.split(r"\r\n|\r|\n", source)
    first = max(0, ((token and token.line) or 0) - MOST_LINES // 2)
    at = page("text", len(prompt.text), MOST_CHARACTERS, token.start if token else 0)
    return fill(
        "prompt",
        prompt=prompt,
        stretches=[(shown, _parts(prompt, shown)) for shown in at.parts],
        text_page=at,
        ids=ids,
        picked=picked,
        token=token,
        lines=list(enumerate(lines, start=1))[first : first + MOST_LINES] if source else [],
        origin=words.origin,
        story=words.spelling_story,
        stops=_stops(prompt),
    )


def addition_view(added: Addition) -> Markup:
    return fill("addition", added=added, origin=words.origin)


def diff_view(diff: Diff) -> Markup:
    left = [(t, s.same) for s in diff.stretches for t in s.left]
    right = [(t, s.same) for s in diff.stretches for t in s.right]
    return fill(
        "diff", diff=diff, sides=zip(diff.names, (left, right), strict=True), origin=words.origin
    )


def scores_view(scores: TemplateScores, picked: int | None = None) -> Markup:
    return fill("template_scores", scores=scores, picked=picked)


def _parts(prompt: Prompt, shown: range) -> Iterator[tuple[str, bool, Span | None]]:
    """Those characters in parts of one origin, with whether each is a special token."""
    special = {t.start: t.end or 0 for t in prompt.tokens if t.special and t.start is not None}
    edges = {*special, *special.values(), *(span.start for span in prompt.spans)}
    at = shown.start
    for cut in sorted({shown.stop, *(edge for edge in edges if edge in shown)}):
        token_end = min(special.get(at, 0), shown.stop)  # a special token stays in one piece
        if cut > at and cut >= token_end:
            yield prompt.text[at:cut], at in special, next(overlapping(prompt.spans, at, cut), None)
            at = cut


def _stops(prompt: Prompt) -> list[str]:
    return [
        *(f"the token {t.text}" for t in prompt.stops.tokens),
        *(f"the text {w!r}" for w in prompt.stops.words),
    ]
