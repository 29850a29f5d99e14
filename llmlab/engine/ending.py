"""Why a run stopped, in words."""

from typing import TYPE_CHECKING

from llmlab.phrases import count
from llmlab.stopping.rules import StopKind
from llmlab.tokenizer.token import TokenType

if TYPE_CHECKING:
    from llmlab.engine.run import Run


def why_stopped(run: "Run") -> str:
    return " ".join(filter(None, [_ending(run), shift_story(run)]))


def _ending(run: "Run") -> str:
    tokens = "an unknown number of tokens" if run.length is None else count(run.length, "token")
    after = f"after {tokens}"
    match run.stop.kind:
        case StopKind.UNKNOWN:
            return (
                f"Stopped {after}. The server did not say whether on an end token or a stop string."
            )
        case StopKind.EOS if run.stop.token_id not in run.ids[-1:]:
            return f"Stopped {after}, on an end token that the server did not show."
        case StopKind.EOS:
            token = run.steps[-1].token
            shown = token.text if token.special else repr(token.text)
            return f"Stopped {after}, on the end token {shown} (id {token.id})."
        case StopKind.WORD:
            return f"Stopped {after}, on the stop string {run.stop.word!r}, which is cut off."
        case StopKind.LIMIT if run.length not in (None, run.request.rules.max_tokens):
            return (
                f"Cut off {after}, by the server's own limit or context. {_unheard(run)}".rstrip()
            )
        case StopKind.LIMIT:
            return f"Cut off {after}, at the token limit. {_unheard(run)}".rstrip()
        case StopKind.CONTEXT:
            full = "prompt and reply fill the context"
            full += f" of {run.request.n_ctx:,}" if run.request.n_ctx else ""
            return f"Cut off {after}: {full}. {_unheard(run)}".rstrip()
        case StopKind.CANCELLED:
            return f"Cancelled {after}."


def _unheard(run: "Run") -> str:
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


def shift_story(run: "Run") -> str:
    if not (shifts := run.shifts):
        return ""
    first = shifts[0]
    times = "once," if len(shifts) == 1 else f"{len(shifts):,} times, first"
    return (
        f"The context shifted {times} before token {first.step + 1:,}: the first {first.kept:,} "
        f"stayed, and the next {first.discarded:,} went."
    )
