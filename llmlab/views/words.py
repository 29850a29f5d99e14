"""Sentences and figures that the terminal and the notebook share."""

from llmlab.engine.cache_use import CacheUse, Cause
from llmlab.engine.origins import Spelling
from llmlab.engine.run import Run
from llmlab.sampling.settings import Sampling
from llmlab.stopping.rules import StopKind
from llmlab.templates.rendered import Span
from llmlab.tokenizer.token import Token, TokenType
from llmlab.views.visible import visible_text


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def percent(share: float) -> str:
    """Only certainty reads as 100%, and only impossibility as 0%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def chance(share: float) -> str:
    """Like `percent`, where it matters how small a small one is."""
    return f"{share:.1e}" if 0 < share < 0.001 else percent(share)


def size(nbytes: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def why_stopped(run: Run) -> str:
    return " ".join(filter(None, [_ending(run), shift_story(run)]))


def _ending(run: Run) -> str:
    after = f"after {count(len(run.steps), 'token')}"
    match run.stop.kind:
        case StopKind.EOS:
            token = run.steps[-1].token
            return f"Stopped {after}, on the end token {_shown(token)} (id {token.id})."
        case StopKind.WORD:
            return f"Stopped {after}, on the stop string {run.stop.word!r}, which is cut off."
        case StopKind.LIMIT:
            return f"Cut off {after}, at the token limit. {_unheard(run)}".rstrip()
        case StopKind.CONTEXT:
            full = f"prompt and reply fill the context of {run.request.n_ctx:,}"
            return f"Cut off {after}: {full}. {_unheard(run)}".rstrip()
        case StopKind.CANCELLED:
            return f"Cancelled {after}."


def _unheard(run: Run) -> str:
    """What stood between a reply that was cut off and a proper end, if anything stands out."""
    for number, step in enumerate(run.steps, start=1):
        if step.token.type == TokenType.CONTROL:
            return (
                f"Token {number:,} was {step.token.text}, which prints as nothing and is not one "
                "of this request's stop tokens."
            )
        if stage := step.stop_overtaken_by:
            return f"At token {number:,} a stop token led, until the stage {stage} pushed it down."
    return ""


def unused_story(sampling: Sampling) -> str:
    if not (names := sampling.unused):
        return ""
    return f"These settings have no effect, since their stage does not run: {', '.join(names)}."


def shift_story(run: Run) -> str:
    if not (shifts := run.shifts):
        return ""
    first = shifts[0]
    times = "once," if len(shifts) == 1 else f"{len(shifts):,} times, first"
    return (
        f"The context shifted {times} before token {first.step + 1:,}: the first {first.kept:,} "
        f"stayed, and the next {first.discarded:,} went."
    )


_CAUSES = {
    Cause.COLD: "it started from an empty slot",
    Cause.EXTENDED: "the prompt goes on from the last one",
    Cause.REPEATED: "all of it was cached, but the last token must run to give logits",
    Cause.EDITED: "the input differs from what was cached",
    Cause.HISTORY_REWRITTEN: "messages were only added, but the template now writes an "
    "earlier part differently",
    Cause.RETOKENIZED: "the text is the same, but it is cut into other tokens",
    Cause.CLOCK: "the template prints the date or the time, and that has changed",
    Cause.EVICTED: "{evicted:,} more had been cached once, but have since been pushed out",
}


def cache_story(use: CacheUse) -> str:
    if not use.reused + use.evaluated:
        return "None of the prompt went through the model."
    shared = f" ({use.shared:,} of them the shared prefix)" if use.shared else ""
    why = "cache_prompt is off" if use.cause == Cause.COLD and use.lost else _CAUSES[use.cause]
    story = (
        f"Reused {count(use.reused, 'token')} of the prompt{shared} and evaluated "
        f"{use.evaluated:,}: {why.format(evicted=use.evicted)}."
    )
    if use.reread:
        story += f" It lost its slot while paused, and read {count(use.reread, 'token')} again."
    if not (first := use.difference) or not first.cached:
        return story
    return (
        f"{story} At position {first.position:,} it has {_shown(first.token)}{_place(first.token)}, "
        f"where the cache had {_shown(first.cached)}. That lost {count(use.dropped, 'token')}."
    )


def _shown(token: Token) -> str:
    return token.text if token.special else f"“{visible_text(token.piece)}”"


def _place(token: Token) -> str:
    if token.line is None and token.path is None:
        return "" if token.start is None else f" (character {token.start:,})"
    return f" ({origin(token)})"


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
    verdict = "The model reads it" if spelling.is_read else "It stays text; llama.cpp would read it"
    return f"{token.path} spells {token.text}. {verdict} as control token {token.id}."
