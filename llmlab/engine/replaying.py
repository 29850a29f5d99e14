"""Working a step out again, and making sure that the result is the step that happened."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.engine.lane import Lane
from llmlab.engine.reply import Reply
from llmlab.engine.step import StageSummary, Step
from llmlab.errors import InputError, warn
from llmlab.progress import Progress
from llmlab.sampling.order import name_of
from llmlab.sampling.trace import SamplerTrace, Stage

if TYPE_CHECKING:
    from llmlab.engine.run import Run

TOLERANCE = 0.02  # for a log-probability, and for the probability that a stage puts elsewhere


def replay(run: "Run", index: int) -> SamplerTrace:
    """Other batches give slightly other sums, and a quantized cache rounds those to other levels.

    So if the quick way, in large batches, misses the record, the run's own batches are repeated.
    """
    step = run.steps[index]
    reply = Reply(run.request, run.require_model().tokenizer, run.steps[:index])
    trace = _trace(reply, _evaluate(run, reply.sequences, [0]))
    if _gap(trace, step) <= TOLERANCE and not _first_unlike(trace, step):
        return trace

    logits = _evaluate(run, reply.sequences, _pauses(run, len(reply.steps)))
    trace = _trace(reply, logits)
    if (gap := _gap(trace, step)) <= TOLERANCE:
        _check_samplers(trace, step)
        return trace

    is_same_model = run.is_made_here or run.fingerprint is not None
    is_rounded = run.kernels == "rounded" or "Q" in run.cache_type
    if not (is_same_model and is_rounded):
        raise InputError(
            f"This model does not give the step that the run recorded: a log-probability is off by "
            f"{gap:.2f}. Load the very file, and the overrides, that the run was made with."
        )
    trace = _trace(reply, [_with_recorded(trace, step), *logits[1:]])
    _check_samplers(trace, step, counts=False)
    warn(
        "This run's rounding cannot be repeated, as when it reused a cache or shared its batches. "
        f"So the trace takes the likeliest {len(step.alternatives)} tokens from the record. The "
        "rest, and so the number that each stage keeps, are approximate."
    )
    return trace


def _pauses(run: "Run", generated: int) -> list[int]:
    """Where the run's batches ended, as the number of tokens that were still to come."""
    prompt = len(run.prompt.tokens)
    in_prompt = {end for end in (run.cache.shared, run.cache.reused) if 0 < end < prompt}
    return [*(prompt + generated - end for end in sorted(in_prompt)), *range(generated, -1, -1)]


def _evaluate(run: "Run", sequences: Sequence[list[int]], pauses: Sequence[int]) -> list[Floats]:
    """The logits after each sequence. Under guidance there are two, which share their passes."""
    model, request = run.require_model(), run.request
    shape = model.decoder.config.cache_shape
    caches = [KVCache(shape, request.n_ctx, run.cache_type) for _ in sequences]
    lanes = [Lane(model, cache, request.window) for cache in caches]
    with Progress("Replaying", len(sequences[0]), "tokens", True, brief=True) as bar:
        for to_come in pauses:
            parts = [ids[: max(0, len(ids) - to_come)] for ids in sequences]
            pairs = [(lane, ids) for lane, ids in zip(lanes, parts, strict=True) if ids]
            while pairs := [(lane, ids) for lane, ids in pairs if lane.logits_after(ids) is None]:
                feeds = [lane.feed(ids) for lane, ids in pairs]
                results = model.decoder.forward(feeds, model.kernels)
                for (lane, _), logits in zip(pairs, results, strict=True):
                    lane.take(logits)
                bar.advance(len(caches[0].ids) - bar.done)
    rows = (lane.logits_after(ids) for lane, ids in zip(lanes, sequences, strict=True))
    return [row for row in rows if row is not None]


def _trace(reply: Reply, logits: Sequence[Floats]) -> SamplerTrace:
    """A user's own stage is called twice, to see that it depends on its arguments alone."""
    trace = reply.trace(*logits)
    if _own_stages(trace):
        for first, second in zip(trace.stages, reply.trace(*logits).stages, strict=False):
            a, b = first.after, second.after
            if not (np.array_equal(a.ids, b.ids) and np.array_equal(a.logits, b.logits)):
                _refuse_stage(first.name)
    return trace


def _gap(trace: SamplerTrace, step: Step) -> float:
    """The most that a log-probability differs from the record."""
    recorded = [(each.token.id, each.logprob) for each in step.alternatives if each.probability]
    ids, logprobs = zip(*recorded, strict=True)
    return float(np.abs(trace.logprobs(list(ids)) - logprobs).max())


def _with_recorded(trace: SamplerTrace, step: Step) -> Floats:
    """Log-probabilities: the record's where it has them. The others share what those leave."""
    recorded = {c.token.id: c.logprob for c in (*step.alternatives, *step.stops, step.choice)}
    ids, known = list(recorded), np.array(list(recorded.values()))
    logprobs = trace.logprobs(list(range(len(trace.logits)))).astype(np.float64)
    left, had = 1 - np.exp(known).sum(), np.exp(np.delete(logprobs, ids)).sum()
    if left > 0 and had > 0:
        logprobs += np.log(left / had)
    logprobs = np.minimum(logprobs, step.alternatives[-1].logprob - 1e-4)  # none was likelier
    logprobs[ids] = known
    return logprobs.astype(np.float32)


def _first_unlike(trace: SamplerTrace, step: Step, counts: bool = True) -> str | None:
    """The name of the first stage that did something else in the run."""
    for stage, recorded in zip(trace.stages, step.samplers, strict=False):
        if _moved(stage, recorded) > TOLERANCE or (counts and len(stage.kept) != recorded.count):
            return stage.name
    return None


def _moved(stage: Stage, recorded: StageSummary) -> float:
    shares = dict(zip(stage.after.ids.tolist(), stage.after.probabilities, strict=True))
    return float(sum(abs(shares.get(token.id, 0) - share) for token, share in recorded.top))


def _check_samplers(trace: SamplerTrace, step: Step, counts: bool = True) -> None:
    """One of llmlab's stages can differ only in that a token on its edge fell the other way."""
    if (name := _first_unlike(trace, step, counts)) and name in _own_stages(trace):
        _refuse_stage(name)
    if (remover := trace.removed_by(step.token.id)) and not step.choice.removed_by:
        raise InputError(
            f"Worked out again, this step loses its own token at {remover}, so it is not the step "
            "that happened. What was recorded is in run.steps."
        )


def _own_stages(trace: SamplerTrace) -> set[str]:
    return {name_of(each) for each in trace.sampling.samplers if callable(each)}


def _refuse_stage(name: str) -> NoReturn:
    raise InputError(
        f"{name}, in samplers, does something else when it is called again, so this step "
        "cannot be shown. Have it take its random numbers from an argument `rng`, and keep "
        "what it remembers in an argument `state`."
    )
