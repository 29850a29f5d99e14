"""Sentences and figures that the terminal and the notebook share, and text made safe to show."""

import regex
from markupsafe import Markup, escape

from llmlab.phrases import count, escaped
from llmlab.prompts.cache_use import CacheUse, Cause
from llmlab.prompts.prompt import Spelling
from llmlab.records.run import Run
from llmlab.records.step import Choice, Step
from llmlab.sampling.settings import SamplerSettings
from llmlab.templates.rendered import Span
from llmlab.tokenizer.token import Token

_CAUSES = {
    Cause.COLD: "it started from an empty slot",
    Cause.EXTENDED: "the prompt goes on from the last one",
    Cause.REPEATED: "all of it was cached, but the last token must run to give logits",
    Cause.EDITED: "the input differs from what was cached",
    Cause.HISTORY_REWRITTEN: "messages were only added, but the template now writes an "
    "earlier part differently",
    Cause.RETOKENIZED: "nothing was changed there, but the text is now cut into other tokens",
    Cause.CLOCK: "the template prints the date or the time, and that has changed",
    Cause.EVICTED: "{evicted:,} more had been cached once, but have since been pushed out",
    Cause.NO_ROLLBACK: "some layers cannot go back to where the prompt differs",
}
_MARKS = {" ": "·", "\n": "↵", "\t": "⇥"}
_UNSEEN = regex.compile(r"([\p{Cc}\p{Cf}\p{Cs}\p{Z}])")


def size(nbytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def unused_story(sampling: SamplerSettings | None) -> str:
    if not (names := sampling and sampling.unused):
        return ""
    return f"These settings have no effect, since their stage does not run: {', '.join(names)}."


def draft_story(run: Run) -> str:
    right = sum(step.drafted for step in run.steps)
    return f" The draft guessed {count(run.guesses, 'token')}, and {right:,} matched." * bool(
        run.guesses
    )


def cache_story(use: CacheUse) -> str:
    return " ".join([_reuse_story(use), *map(str, filter(None, [use.rollback])), *use.notes])


def _reuse_story(use: CacheUse) -> str:
    if use.cause is None or use.reused is None or use.evaluated is None:
        return _reported_story(use)
    if not use.reused + use.evaluated:
        return "None of the prompt went through the model."
    shared = f" ({use.shared:,} of them the shared prefix)" if use.shared else ""
    why = "cache_prompt is off" if use.cause == Cause.COLD and use.lost else _CAUSES[use.cause]
    of_all = f" of the other {use.evaluated + use.unread:,}" if use.unread else ""
    story = (
        f"Reused {count(use.reused, 'token')} of the prompt{shared} and evaluated "
        f"{use.evaluated:,}{of_all}: {why.format(evicted=use.evicted)}."
    )
    if use.unread:
        story += f" It was stopped with {count(use.unread, 'token')} of the prompt still to read."
    if use.reread:
        story += f" It lost its slot while paused, and read {count(use.reread, 'token')} again."
    if not (first := use.difference) or not first.cached:
        return story
    return (
        f"{story} At position {first.position:,} it has {_shown(first.token)}{_place(first.token)}, "
        f"where the cache had {_shown(first.cached)}. That lost {count(use.dropped, 'token')}."
    )


def _reported_story(use: CacheUse) -> str:
    if use.reused is None or use.evaluated is None:
        return "What it reused from the cache is unknown."
    reused = f"{count(use.reused, 'token')} of the prompt"
    return f"The server reused {reused} and evaluated {use.evaluated:,}. The cause is unknown."


def _shown(token: Token) -> str:
    return token.text if token.special else f"“{visible_text(token.piece)}”"


def _place(token: Token) -> str:
    if token.line is None and token.path is None:
        return "" if token.start is None else f" (character {token.start:,})"
    return f" ({origin(token)})"


def removal(step: Step, choice: Choice) -> str:
    """Which sampler removed a token, and which one had pushed it down before that."""
    stage = step.pushed_down_by(choice)
    return f"pushed down by {stage}, then " * bool(stage) + f"removed by {choice.removed_by}"


def duration(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 0.95 else f"{1000 * seconds:.0f} ms"


def origin(of: Token | Span) -> str:
    if isinstance(of, Token) and of.start is None:
        return "added by the tokenizer"
    if of.line is None:
        return of.path or "of unknown origin"
    if of.path:
        return f"{of.path}, printed on line {of.line}"
    return f"{'computed on' if isinstance(of, Span) and of.computed else 'template'} line {of.line}"


def spelling_story(spelling: Spelling) -> str:
    token = spelling.token
    if not spelling.can_forge:
        return f"{token.path} spells {token.text}, which is always read as token {token.id}."
    verdict = "The model reads it" if spelling.is_read else "It stays text; llama.cpp would read it"
    return f"{token.path} spells {token.text}. {verdict} as control token {token.id}."


def visible(text: str | bytes, newline: str = "", most: int | None = None) -> Markup:
    """HTML in which white space, controls and parts of characters show as dim marks.

    `most` cuts it short, between two characters.
    """
    if isinstance(text, bytes):
        text = text.decode("utf-8", "surrogateescape")
    text = text if most is None or len(text) <= most else text[: most - 1] + "…"
    parts = _UNSEEN.split(text)  # every second part is one unseen character
    parts[::2] = map(escape, parts[::2])
    parts[1::2] = [
        f"<i>{_MARKS.get(c) or escaped(c)}</i>" + (newline if c == "\n" else "")
        for c in parts[1::2]
    ]
    return Markup("".join(parts))


def visible_text(piece: bytes) -> str:
    """Like `visible`, for a terminal."""
    text = piece.decode("utf-8", "surrogateescape")
    return _UNSEEN.sub(lambda match: _MARKS.get(match[0]) or escaped(match[0]), text)
