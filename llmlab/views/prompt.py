"""A prompt as text and as tokens, coloured by where each part came from, and the merges of one token."""

import re
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from llmlab.experiments.templates import TemplateScores
from llmlab.prompts.diff import Diff, Differences
from llmlab.prompts.prompt import Addition, Prompt
from llmlab.templates.rendered import Span, overlapping
from llmlab.tokenizer.bpe import History
from llmlab.tokenizer.token import SPECIAL, Token
from llmlab.views import words
from llmlab.views.images import images_view
from llmlab.views.page import fill, page
from llmlab.views.words import visible_text

MOST_CHARACTERS = 5000


def prompt_view(prompt: Prompt, ids: bool = True, picked: int | None = None) -> Markup:
    """A prompt's text and tokens, coloured by origin. The token `picked` shows its template line."""
    token = prompt.tokens[picked] if picked is not None and prompt.tokens else None
    lines = _lines(prompt.chat.template.source) if prompt.chat and token else []
    at = page("text", len(prompt.text), MOST_CHARACTERS, (token.start or 0) if token else None)
    return fill(
        "prompt",
        prompt=prompt,
        stretches=[(shown, _parts(prompt, shown, token)) for shown in at.parts],
        text_page=at,
        ids=ids,
        picked=picked,
        token=token,
        line=dict(enumerate(lines, start=1)).get(token.line or 0, "").strip() if token else "",
        origin=words.origin,
        story=words.spelling_story,
        stops=_stops(prompt),
        images=images_view(prompt),
    )


def addition_view(added: Addition) -> Markup:
    return fill("addition", added=added, origin=words.origin)


def diff_view(diff: Diff) -> Markup:
    left = [(t, s.same) for s in diff.stretches for t in s.left]
    right = [(t, s.same) for s in diff.stretches for t in s.right]
    sides = zip(diff.names, (left, right), (diff.left.notes, diff.right.notes), strict=True)
    return fill("diff", diff=diff, sides=sides, origin=words.origin)


def differences_view(found: Differences) -> Markup:
    return fill("differences", found=found)


def scores_view(scores: TemplateScores, picked: int | None = None) -> Markup:
    return fill("template_scores", scores=scores, picked=picked)


def source_view(title: str, text: str, marked: int = 0) -> Markup:
    """An editor's text as a folded block, for a saved page, which has no editors."""
    return fill("source", title=title, lines=_lines(text), marked=marked)


def tokens_view(text: str, tokens: Sequence[Token], picked: int) -> Markup:
    return fill("tokenized", text=text, tokens=tokens, picked=picked)


def history_view(history: History) -> Markup:
    return fill("merges", history=history)


def history_lines(history: History) -> list[str]:
    states = [("", history.start), *((f"{m.rank:g}", m.pieces) for m in history.merges)]
    return [f"{rank:>12}  {' '.join(map(visible_text, pieces))}" for rank, pieces in states]


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)


def _parts(
    prompt: Prompt, shown: range, picked: Token | None
) -> Iterator[tuple[str, str, Span | None]]:
    """Split the characters `shown` into runs of one origin: the text, its CSS classes and its span."""
    special = {
        t.start: t.end or 0 for t in prompt.tokens if t.type in SPECIAL and t.start is not None
    }
    lit = range(picked.start or 0, picked.end or 0) if picked else range(0)
    edges = {*special, *special.values(), *(s.start for s in prompt.spans), lit.start, lit.stop}
    at = shown.start
    for cut in sorted({shown.stop, *(edge for edge in edges if edge in shown)}):
        token_end = min(special.get(at, 0), shown.stop)  # a special token stays in one piece
        if cut > at and cut >= token_end:
            styles = " special" * (at in special) + " picked" * (at in lit)
            yield prompt.text[at:cut], styles, next(overlapping(prompt.spans, at, cut), None)
            at = cut


def _stops(prompt: Prompt) -> list[str]:
    return [
        *(f"the token {t.text}" for t in prompt.stops.tokens),
        *(f"the text {w!r}" for w in prompt.stops.words),
    ]
