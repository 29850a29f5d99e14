"""Replaying a step, to show what the samplers did with the whole vocabulary.

A run keeps only the top 20 of each step. So the model is run again, and the result is checked
against that record.
"""

from collections import deque
from functools import partial
from typing import NoReturn

import numpy as np

from llmlab.arrays import Floats
from llmlab.engine.prefill import prefill
from llmlab.engine.sequence import Sequence
from llmlab.errors import InputError, warn
from llmlab.kernels import Kernels
from llmlab.layers.decoder import Decoder
from llmlab.progress import Progress
from llmlab.records.run import Run
from llmlab.records.step import StageSummary, Step
from llmlab.sampling.parsing import name_of
from llmlab.sampling.trace import SamplerTrace, Stage
from llmlab.tokenizer.tokenizer import Tokenizer

TOLERANCE = 0.02  # for a log-probability, and for the probability that a stage puts elsewhere


def replay(
    run: Run, index: int, tokenizer: Tokenizer, decoder: Decoder, kernels: Kernels
) -> SamplerTrace:
    """The trace of step `index`. It first tries one quick prefill, and then the run's own batches.

    Other batch sizes give slightly different sums, which a quantized cache can round to other levels.
    """
    step = run.steps[index]
    sequence = Sequence(run.request, tokenizer, earlier=run.steps[:index])
    evaluate = partial(_evaluate, decoder, kernels, run, sequence.inputs)
    trace = _trace(sequence, evaluate([0]))
    if _gap(trace, step) <= TOLERANCE and not _first_unlike(trace, step):
        return trace

    logits = evaluate(_batch_ends(run, len(sequence.steps)))
    trace = _trace(sequence, logits)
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
    trace = _trace(sequence, [_with_recorded(trace, step), *logits[1:]])
    _check_samplers(trace, step, counts=False)
    warn(
        "This run's rounding cannot be repeated, as when it reused a cache or shared its batches. "
        f"So the trace takes the likeliest {len(step.alternatives)} tokens from the record. The "
        "rest, and so the number that each stage keeps, are approximate."
    )
    return trace


def _batch_ends(run: Run, generated: int) -> list[int]:
    """Where the run's batches ended, as the number of tokens that were still to come."""
    prompt = len(run.prompt.tokens)
    in_prompt = {end for end in (run.cache.shared, run.cache.reused or 0) if 0 < end < prompt}
    return [*(prompt + generated - end for end in sorted(in_prompt)), *range(generated, -1, -1)]


def _evaluate(
    decoder: Decoder, kernels: Kernels, run: Run, inputs: list[list[int]], batch_ends: list[int]
) -> list[Floats]:
    """The logits after each input. With guidance there are two, which share their passes."""
    caches = [decoder.new_cache(run.request.n_ctx or 0, run.cache_type) for _ in inputs]
    with Progress("Replaying", len(inputs[0]), "tokens", True, brief=True) as bar:
        for to_come in batch_ends:
            parts = [ids[: len(ids) - to_come] for ids in inputs if len(ids) > to_come]
            passes = prefill(
                decoder,
                kernels,
                caches[: len(parts)],
                parts,
                bar,
                run.request.shift,
                run.request.hooks,
            )
            [outputs] = deque(passes, maxlen=1)
    return list(decoder.logits(np.stack([x[-1] for x in outputs]), kernels))


def _trace(sequence: Sequence, logits: list[Floats]) -> SamplerTrace:
    """A user's own stage is called twice, to see that it depends on its arguments alone."""
    trace = sequence.run_samplers(*logits)
    if _own_stages(trace):
        for first, second in zip(trace.stages, sequence.run_samplers(*logits).stages, strict=False):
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
    """Refuse a replay in which a user's sampler did something else, or the step's own token is lost."""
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
