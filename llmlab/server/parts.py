"""The parts that replies of every shape have in common."""

from collections.abc import Sequence
from typing import Any

from llmlab.engine.request import Request
from llmlab.engine.run import Run
from llmlab.engine.step import Step
from llmlab.sampling.bias import by_id
from llmlab.sampling.order import name_of
from llmlab.sampling.settings import SETTINGS, Sampling
from llmlab.server.fields import Generation
from llmlab.server.worker import Ticket
from llmlab.stopping.rules import StopKind
from llmlab.tokenizer.token import Token

LOWEST = -3.4e38  # JSON has no infinity
# These may hold a client's own words, so only that client is shown them.
_PRIVATE = {"logit_bias", "dry_sequence_breakers", "cfg_negative_prompt"}
_OURS_ALONE = {"tfs_z", "cfg_scale"}
# What llama-server reports of features that llmlab lacks.
_OFF = {
    "chat_format": "Content-only",
    "reasoning_format": "none",
    "reasoning_in_content": False,
    "generation_prompt": "",
    "speculative.types": "none",
    "backend_sampling": False,
    "lora": [],
}
_NO_GRAMMAR = {"grammar": "", "grammar_lazy": False, "grammar_triggers": [], "preserved_tokens": []}


def timings(ticket: Ticket) -> dict[str, float]:
    work, use = ticket.work, ticket.job.use
    report: dict[str, float] = {"cache_n": use.reused if use else 0}
    for name, tokens, seconds in (("prompt", *work[:2]), ("predicted", *work[2:])):
        report |= {
            f"{name}_n": tokens,
            f"{name}_ms": 1000 * seconds,
            f"{name}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
            f"{name}_per_second": tokens / seconds if seconds else 0.0,
        }
    return report


def probabilities(steps: Sequence[Step], fields: Generation) -> list[dict[str, Any]]:
    return [_probabilities(step, fields) for step in steps]


def steps_of_text(run: Run) -> Sequence[Step]:
    """Without those that lie wholly in a stop string."""
    if run.stop.kind != StopKind.WORD:
        return run.steps
    kept, left = [], len(run.text.encode())
    for step in run.steps[:-1] if not run.steps[-1].text else run.steps:
        if left > 0:
            kept.append(step)
        left -= len(step.token.printed)
    return kept


def public_settings(request: Request, fields: Generation) -> dict[str, Any]:
    sampling, window = request.sampling, request.window
    limit = -1 if request.rules.max_tokens is None else request.rules.max_tokens
    off = {name for name in _OURS_ALONE if getattr(sampling, name) == getattr(Sampling, name)}
    names = [name_of(sampler) for sampler in sampling.samplers]
    return {
        **{name: getattr(sampling, name) for name in SETTINGS if name not in _PRIVATE | off},
        "samplers": [name for name in names if name not in off],
        "max_tokens": limit,
        "n_predict": limit,
        "n_keep": window.keep if window else 0,
        "n_discard": window.discard if window else 0,
        "n_probs": fields.alternatives,
        **fields.model_dump(include={"stream", "timings_per_token", "post_sampling_probs"}),
        **_OFF,
    }


def all_settings(request: Request, fields: Generation) -> dict[str, Any]:
    assert request.prompt.model is not None
    tokenizer = request.prompt.model.tokenizer
    biases = by_id(request.sampling.logit_bias, tokenizer, len(tokenizer))
    return public_settings(request, fields) | {
        "stop": request.rules.words,
        "dry_sequence_breakers": request.sampling.dry_sequence_breakers,
        "logit_bias": [{"bias": max(bias, LOWEST), "token": id} for id, bias in biases],
        **_NO_GRAMMAR,
    }


def joined(tokens: Sequence[Token]) -> str:
    return b"".join(token.piece for token in tokens).decode(errors="replace")


def _probabilities(step: Step, fields: Generation) -> dict[str, Any]:
    if fields.post_sampling_probs:
        key, own = "prob", step.choice.chance
        unsampled = [(choice.token, choice.chance) for choice in step.alternatives]
        top = [pair for pair in (step.samplers[-1].top if step.samplers else unsampled) if pair[1]]
    else:
        key, own = "logprob", step.logprob
        top = [(choice.token, choice.logprob) for choice in step.alternatives]

    def entry(token: Token, value: float) -> dict[str, Any]:
        text = token.printed.decode(errors="replace")
        return {"id": token.id, "token": text, "bytes": [*token.printed], key: max(value, LOWEST)}

    others = [entry(*pair) for pair in top[: fields.alternatives]]
    return entry(step.token, own) | {f"top_{key}s": others}
