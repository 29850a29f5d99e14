"""Running the samplers that the settings turn on, and keeping what each one did."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import Bools, Floats, Ints, as_numbers
from llmlab.checks import check_number, check_type
from llmlab.errors import InputError
from llmlab.sampling import samplers
from llmlab.sampling.candidates import Candidates, Vocabulary
from llmlab.sampling.parsing import OwnSampler, by_id, dropped, extras_of, name_of
from llmlab.sampling.settings import SamplerSettings, read_ids
from llmlab.sampling.trace import Mask, SamplerInputs, SamplerTrace, Stage

States = dict[tuple[str, int], dict[Any, Any]]  # of the user's samplers, by name and occurrence


class Sampling(SamplerSettings):
    """How the next token is chosen from the logits. `settings.py` lists the settings."""

    def apply(
        self,
        logits: ArrayLike,
        history: Sequence[int] = (),
        *,
        tokenizer: Vocabulary | None = None,
        negative_logits: ArrayLike | None = None,
        mu: float | None = None,
    ) -> SamplerTrace:
        """Run the chain on logits [vocabulary]. `history` is the ids that came before them.

        A `tokenizer` gives DRY its breakers, `ignore_eos` its tokens, and the views their text.
        Guidance needs `negative_logits`. `mu` is Mirostat's ceiling, which starts at twice tau.
        """
        scores = _row("logits", logits)
        check_type("tokenizer", tokenizer, Vocabulary | None, "a model's tokenizer")
        negative = None if negative_logits is None else _row("negative_logits", negative_logits)
        for name, other in (("tokenizer", tokenizer), ("negative_logits", negative)):
            if other is not None and len(other) != len(scores):
                raise InputError(
                    f"logits are for {len(scores):,} tokens, and {name} {len(other):,}."
                )
        if negative is not None and not np.isfinite(negative).all():
            raise InputError("negative_logits must all be finite.")
        if mu is not None:
            check_number("mu", mu, low=-math.inf)
        if tokenizer is not None and (lost := dropped(self.logit_bias, tokenizer)):
            raise InputError(f"logit_bias has {lost[0]!r}, which this vocabulary cannot spell.")
        stop_ids = None if tokenizer is None else tokenizer.stop_ids
        inputs = SamplerInputs(
            read_ids("history", history, len(scores)), tokenizer, stop_ids, negative, mu
        )
        return run_chain(self.seeded() if self.xtc_probability else self, scores, inputs)


class Outcome(NamedTuple):
    candidates: Candidates
    setting: str  # for the views: the value that the sampler worked with
    mask: Bools | None = None


def run_chain(settings: SamplerSettings, logits: Floats, inputs: SamplerInputs) -> SamplerTrace:
    start = candidates = Candidates(_every_id(len(logits)), logits)
    if (best := logits.max()) == -np.inf:
        raise InputError("logits are all -inf: every token is banned. Allow at least one.")
    if not math.isfinite(best):
        raise InputError("logits hold NaN or +inf. If they came from a model, its file is damaged.")
    stages: list[Stage] = []
    states: States = {}
    with np.errstate(over="ignore", invalid="ignore"):  # _check_left gives a clearer error
        for name, sampler in _samplers(settings, inputs, states, len(logits)):
            if outcome := sampler(candidates):
                _check_left(name, outcome.candidates)
                stages.append(
                    Stage(name, outcome.setting, candidates, outcome.candidates, outcome.mask)
                )
                candidates = outcome.candidates
    return SamplerTrace(settings, tuple(stages), start, inputs, states, len(logits))


def next_mean_p(trace: SamplerTrace, id: int) -> float | None:
    """adaptive_p's moving mean, once this token is chosen: of the probability that each had before it."""
    stage, s = trace.stages[-1] if trace.stages else None, trace.sampling
    if not (stage and stage.name == "adaptive_p"):
        return None
    mean = s.adaptive_target if trace.inputs.mean_p is None else trace.inputs.mean_p
    chosen = float(stage.before.probabilities[stage.before.ids == id].sum())
    return s.adaptive_decay * mean + (1 - s.adaptive_decay) * chosen


def _samplers(
    settings: SamplerSettings, inputs: SamplerInputs, states: States, size: int
) -> Iterator[tuple[str, Callable[[Candidates], Outcome | None]]]:
    for mask in inputs.masks:  # first, so that top_k and the like choose among what is allowed
        yield mask.name, partial(_masked, mask)
    listed = ("temperature", "mirostat") if settings.mirostat else settings.samplers
    if "adaptive_p" in listed:  # wherever it is listed, it comes last
        listed = (*(each for each in listed if each != "adaptive_p"), "adaptive_p")
    for sampler in ("logit_bias", "ignore_eos", "guidance", *listed):
        if isinstance(sampler, str):
            yield sampler, partial(_built_in, sampler, settings, inputs, size)
        else:
            yield name_of(sampler), partial(_own, sampler, settings, inputs, states)


def _masked(mask: Mask, candidates: Candidates) -> Outcome:
    return Outcome(samplers.grammar(candidates, mask.allowed), mask.setting, mask.allowed)


def _built_in(
    name: str, s: SamplerSettings, inputs: SamplerInputs, size: int, c: Candidates
) -> Outcome | None:
    """Run one of llmlab's samplers, with its settings. Gives None if they turn it off."""
    match name:
        case "logit_bias" if biases := _biases(s, inputs, size):
            return Outcome(samplers.logit_bias(c, biases), f"on {len(dict(biases))} of the tokens")
        case "ignore_eos" if s.ignore_eos:
            stop_ids = _needed(inputs.stop_ids, "ignore_eos", "tokenizer")
            bans = [(id, -math.inf) for id in stop_ids]
            return Outcome(samplers.logit_bias(c, bans) if bans else c, "")
        case "guidance" if s.cfg_scale != 1:
            negative = _needed(inputs.negative_logits, "cfg_scale", "negative_logits")
            return Outcome(samplers.guidance(c, negative, s.cfg_scale), f"{s.cfg_scale:g}")
        case "penalties" if s.repeat_last_n:
            amounts = (s.repeat_penalty, s.frequency_penalty, s.presence_penalty)
            if amounts != (1, 0, 0):
                left = samplers.penalties(c, inputs.recent(s.repeat_last_n), *amounts)
                return Outcome(left, "repeat {:g}, frequency {:g}, presence {:g}".format(*amounts))
        case "dry" if s.dry_multiplier and s.dry_base >= 1 and s.dry_penalty_last_n:
            tails = samplers.breaker_tails(inputs.vocabulary, s.dry_sequence_breakers)
            rule = (s.dry_multiplier, s.dry_base, s.dry_allowed_length)
            left = samplers.dry(c, inputs.recent(s.dry_penalty_last_n), *rule, tails)
            return Outcome(left, f"{s.dry_multiplier:g}")
        case "top_n_sigma" if s.top_n_sigma > 0:
            return Outcome(samplers.top_n_sigma(c, s.top_n_sigma), f"{s.top_n_sigma:g}")
        case "top_k" if s.top_k > 0:
            return Outcome(samplers.top_k(c, s.top_k), str(s.top_k))
        case "tfs_z" if s.tfs_z < 1:
            return Outcome(samplers.tail_free(c, s.tfs_z, s.min_keep), f"{s.tfs_z:g}")
        case "typ_p" if s.typical_p < 1:
            return Outcome(samplers.typical(c, s.typical_p, s.min_keep), f"{s.typical_p:g}")
        case "top_p" if s.top_p < 1:
            return Outcome(samplers.top_p(c, s.top_p, s.min_keep), f"{s.top_p:g}")
        case "min_p" if s.min_p > 0:
            return Outcome(samplers.min_p(c, s.min_p, s.min_keep), f"{s.min_p:g}")
        case "xtc" if s.xtc_probability > 0 and s.xtc_threshold <= 0.5:
            if inputs.uniforms(s.seed)[1] >= s.xtc_probability:
                return Outcome(c, "did not fire")
            return Outcome(samplers.xtc(c, s.xtc_threshold, s.min_keep), f"at {s.xtc_threshold:g}")
        case "temperature" if s.dynatemp_range and not s.mirostat:
            t = samplers.dynamic_temperature(
                c, s.temperature, s.dynatemp_range, s.dynatemp_exponent
            )
            return Outcome(samplers.temperature(c, t), f"{t:.3g} (dynamic)")
        case "temperature":
            return Outcome(samplers.temperature(c, s.temperature), f"{s.temperature:g}")
        case "adaptive_p" if s.adaptive_target >= 0:
            # After likelier tokens than it wanted, it aims lower, and the other way round.
            mean = s.adaptive_target if inputs.mean_p is None else inputs.mean_p
            aim = min(max(2 * s.adaptive_target - mean, 0), 1)
            return Outcome(samplers.adaptive_p(c, aim), f"aims at {aim:.2f}")
        case "mirostat":
            mu = 2 * s.mirostat_tau if inputs.mu is None else inputs.mu
            return Outcome(
                (samplers.mirostat_1 if s.mirostat == 1 else samplers.mirostat_2)(c, mu),
                f"mu {mu:.2f}",
            )
    return None


def _own(
    sampler: OwnSampler,
    settings: SamplerSettings,
    inputs: SamplerInputs,
    states: States,
    c: Candidates,
) -> Outcome:
    """Run a user's sampler, and check its result. It gets copies, so that it cannot change the record."""
    name = name_of(sampler)
    key = (name, sum(earlier == name for earlier, _ in states))
    states[key] = deepcopy(inputs.states.get(key, {}))
    offered = {"rng": inputs.generator(settings.seed, key), "state": states[key]}
    extras = {extra: offered[extra] for extra in extras_of(sampler)}
    left = sampler(Candidates(c.ids.copy(), c.logits.copy()), inputs.history, **extras)
    if not (
        isinstance(left, Candidates)
        and isinstance(left.ids, np.ndarray)
        and isinstance(left.logits, np.ndarray)
        and left.ids.shape == left.logits.shape == (left.ids.size,)
        and left.logits.dtype.kind in "fi"
        and np.isin(c.ids, left.ids).sum() == len(left)  # each is one of those given, and once
    ):
        raise InputError(
            f"{name_of(sampler)}, in samplers, must return some of the candidates that it is given, "
            "as from candidates.where(mask) or candidates.with_logits(logits)."
        )
    return Outcome(left.with_logits(left.logits.astype(np.float64)), "")


def _biases(settings: SamplerSettings, inputs: SamplerInputs, size: int) -> list[tuple[int, float]]:
    suppressed = () if inputs.vocabulary is None else inputs.vocabulary.suppressed_ids
    chosen = by_id(settings.logit_bias, inputs.vocabulary, size) if settings.logit_bias else ()
    return [*chosen, *((id, -math.inf) for id in suppressed)]


def _needed(value: Any, setting: str, argument: str) -> Any:
    if value is None:
        raise InputError(f"{setting} is set, so Sampling.apply needs {argument}= too.")
    return value


def _check_left(name: str, candidates: Candidates) -> None:
    best = candidates.logits.max(initial=-np.inf)
    if best == -np.inf:
        raise InputError(f"After {name}, every token is banned. Allow at least one.")
    if not math.isfinite(best):
        raise InputError(f"After {name}, some logits are NaN or +inf. Make it gentler.")


@lru_cache(maxsize=2)
def _every_id(size: int) -> Ints:
    ids = np.arange(size)
    ids.flags.writeable = False  # every step shares it
    return ids


def _row(name: str, logits: ArrayLike) -> Floats:
    scores = as_numbers(name, logits).astype(np.float32)
    if scores.ndim != 1 or not scores.size:
        raise InputError(
            f"{name} must be one row, [vocabulary], not an array of shape {scores.shape}. "
            "For the token after a prompt, take model.logits(ids)[-1]."
        )
    return scores
