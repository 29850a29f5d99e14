"""Running the samplers that the settings turn on, and keeping what each one did."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.errors import InputError
from llmlab.sampling import filters, scores
from llmlab.sampling.bias import by_id
from llmlab.sampling.candidates import Candidates
from llmlab.sampling.dry import breaker_tails, dry
from llmlab.sampling.mirostat import mirostat_1, mirostat_2
from llmlab.sampling.order import OwnSampler, extras_of, name_of
from llmlab.sampling.scene import Scene
from llmlab.sampling.trace import SamplerTrace, Stage

if TYPE_CHECKING:
    from llmlab.sampling.settings import Sampling


States = dict[tuple[str, int], dict[Any, Any]]


class Outcome(NamedTuple):
    candidates: Candidates
    setting: str  # for the views: the value that the sampler worked with


def run_chain(settings: "Sampling", logits: Floats, scene: Scene) -> SamplerTrace:
    start = candidates = Candidates(_every_id(len(logits)), logits)
    if (best := logits.max()) == -np.inf:
        raise InputError("logits are all -inf: every token is banned. Allow at least one.")
    if not math.isfinite(best):
        raise InputError("logits hold NaN or +inf. If they came from a model, its file is damaged.")
    stages: list[Stage] = []
    states: States = {}
    with np.errstate(over="ignore", invalid="ignore"):  # _check_left says it better
        for name, sampler in _samplers(settings, scene, states):
            if outcome := sampler(candidates):
                _check_left(name, outcome.candidates)
                stages.append(Stage(name, outcome.setting, candidates, outcome.candidates))
                candidates = outcome.candidates
    return SamplerTrace(settings, tuple(stages), start, scene, states)


def _samplers(
    settings: "Sampling", scene: Scene, states: States
) -> Iterator[tuple[str, Callable[[Candidates], Outcome | None]]]:
    listed = ("temperature", "mirostat") if settings.mirostat else settings.samplers
    for sampler in ("logit_bias", "ignore_eos", "guidance", *listed):
        if isinstance(sampler, str):
            yield sampler, partial(_built_in, sampler, settings, scene)
        else:
            yield name_of(sampler), partial(_own, sampler, settings, scene, states)


def _built_in(name: str, s: "Sampling", scene: Scene, c: Candidates) -> Outcome | None:
    """Hand a sampler its settings. None if they turn it off."""
    match name:
        case "logit_bias" if biases := _biases(s, scene, len(c)):
            return Outcome(scores.logit_bias(c, biases), f"on {len(dict(biases))} of the tokens")
        case "ignore_eos" if s.ignore_eos:
            stop_ids = _needed(scene.stop_ids, "ignore_eos", "tokenizer")
            bans = [(id, -math.inf) for id in stop_ids]
            return Outcome(scores.logit_bias(c, bans) if bans else c, "")
        case "guidance" if s.cfg_scale != 1:
            negative = _needed(scene.negative_logits, "cfg_scale", "negative_logits")
            return Outcome(scores.guidance(c, negative, s.cfg_scale), f"{s.cfg_scale:g}")
        case "penalties" if s.repeat_last_n:
            amounts = (s.repeat_penalty, s.frequency_penalty, s.presence_penalty)
            if amounts != (1, 0, 0):
                left = scores.penalties(c, scene.recent(s.repeat_last_n), *amounts)
                return Outcome(left, "repeat {:g}, frequency {:g}, presence {:g}".format(*amounts))
        case "dry" if s.dry_multiplier and s.dry_base >= 1 and s.dry_penalty_last_n:
            tails = breaker_tails(scene.vocabulary, s.dry_sequence_breakers)
            rule = (s.dry_multiplier, s.dry_base, s.dry_allowed_length)
            left = dry(c, scene.recent(s.dry_penalty_last_n), *rule, tails)
            return Outcome(left, f"{s.dry_multiplier:g}")
        case "top_n_sigma" if s.top_n_sigma > 0:
            return Outcome(filters.top_n_sigma(c, s.top_n_sigma), f"{s.top_n_sigma:g}")
        case "top_k" if s.top_k > 0:
            return Outcome(filters.top_k(c, s.top_k), str(s.top_k))
        case "tfs_z" if s.tfs_z < 1:
            return Outcome(filters.tail_free(c, s.tfs_z, s.min_keep), f"{s.tfs_z:g}")
        case "typ_p" if s.typical_p < 1:
            return Outcome(filters.typical(c, s.typical_p, s.min_keep), f"{s.typical_p:g}")
        case "top_p" if s.top_p < 1:
            return Outcome(filters.top_p(c, s.top_p, s.min_keep), f"{s.top_p:g}")
        case "min_p" if s.min_p > 0:
            return Outcome(filters.min_p(c, s.min_p, s.min_keep), f"{s.min_p:g}")
        case "xtc" if s.xtc_probability > 0 and s.xtc_threshold <= 0.5:
            if scene.dice(s.seed)[1] >= s.xtc_probability:
                return Outcome(c, "did not fire")
            return Outcome(filters.xtc(c, s.xtc_threshold, s.min_keep), f"at {s.xtc_threshold:g}")
        case "temperature" if s.dynatemp_range and not s.mirostat:
            t = scores.dynamic_temperature(c, s.temperature, s.dynatemp_range, s.dynatemp_exponent)
            return Outcome(scores.temperature(c, t), f"{t:.3g} (dynamic)")
        case "temperature":
            return Outcome(scores.temperature(c, s.temperature), f"{s.temperature:g}")
        case "mirostat":
            mu = 2 * s.mirostat_tau if scene.mu is None else scene.mu
            return Outcome((mirostat_1 if s.mirostat == 1 else mirostat_2)(c, mu), f"mu {mu:.2f}")
    return None


def _own(
    sampler: OwnSampler, settings: "Sampling", scene: Scene, states: States, c: Candidates
) -> Outcome:
    """A user's function gets copies, so that changing them in place cannot change the record."""
    name = name_of(sampler)
    key = (name, sum(earlier == name for earlier, _ in states))
    states[key] = deepcopy(scene.states.get(key, {}))
    offered = {"rng": scene.generator(settings.seed, key), "state": states[key]}
    extras = {extra: offered[extra] for extra in extras_of(sampler)}
    left = sampler(Candidates(c.ids.copy(), c.logits.copy()), scene.history, **extras)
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


def _biases(settings: "Sampling", scene: Scene, size: int) -> list[tuple[int, float]]:
    suppressed = () if scene.vocabulary is None else scene.vocabulary.suppressed_ids
    chosen = by_id(settings.logit_bias, scene.vocabulary, size) if settings.logit_bias else ()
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
