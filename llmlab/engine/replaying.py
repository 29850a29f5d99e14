"""Working a step out again, and making sure that the result is the step that happened."""

from typing import TYPE_CHECKING

import numpy as np

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.engine.lane import Lane
from llmlab.engine.reply import Reply
from llmlab.engine.step import Step
from llmlab.errors import InputError
from llmlab.sampling.order import name_of
from llmlab.sampling.trace import SamplerTrace

if TYPE_CHECKING:
    from llmlab.engine.run import Run

# How far a log-probability may move when the same sums are done in other batches. Rounding to 8
# bits or fewer turns a tiny difference into a whole level, so it needs more room.
EXACT, ROUNDED = 0.02, 1.0


def replay(run: "Run", index: int) -> SamplerTrace:
    model, request, step = run.require_model(), run.request, run.steps[index]
    reply = Reply(request, model.tokenizer, run.steps[:index])

    def logits_after(ids: list[int]) -> Floats:
        cache = KVCache(model.decoder.config.cache_shape, request.n_ctx, run.cache_type)
        return Lane(model, cache, request.window).read_alone(ids)

    trace = reply.trace(*map(logits_after, reply.sequences))
    room = ROUNDED if run.kernels == "rounded" or "Q" in run.cache_type else EXACT
    _check_logits(trace, step, room)
    _check_samplers(trace, step, room)
    return trace


def _check_logits(trace: SamplerTrace, step: Step, room: float) -> None:
    recorded = [(each.token.id, each.logprob) for each in step.alternatives if each.probability]
    ids, logprobs = zip(*recorded, strict=True)
    if (gap := np.abs(trace.logprobs(list(ids)) - logprobs).max()) > room:
        raise InputError(
            f"This model does not give the step that the run recorded: a log-probability is off by "
            f"{gap:.2f}. Load the very file, and the overrides, that the run was made with."
        )


def _check_samplers(trace: SamplerTrace, step: Step, room: float) -> None:
    own = {name_of(each) for each in trace.sampling.samplers if callable(each)}
    for stage, recorded in zip(trace.stages, step.samplers, strict=False):
        shares = dict(zip(stage.after.ids.tolist(), stage.after.probabilities, strict=True))
        moved = sum(abs(shares.get(token.id, 0) - share) for token, share in recorded.top)
        if len(stage.kept) == recorded.count and moved <= room:
            continue
        if stage.name not in own:
            break  # a token on the edge of a filter fell the other way, and the rest follows
        raise InputError(
            f"{stage.name}, in samplers, does something else when it is called again, so this step "
            "cannot be shown. Have it take its random numbers from an argument `rng`, and keep "
            "what it remembers in an argument `state`."
        )
    if (remover := trace.removed_by(step.token.id)) and not step.choice.removed_by:
        raise InputError(
            f"Worked out again, this step loses its own token at {remover}, so it is not the step "
            "that happened. What was recorded is in run.steps."
        )
