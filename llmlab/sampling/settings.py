"""The sampler settings, with llama-server's names, defaults and order."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import Floats, as_numbers
from llmlab.checks import (
    check_count,
    check_names,
    check_number,
    check_text,
    check_type,
    one_or_many,
)
from llmlab.errors import InputError
from llmlab.sampling.bias import Biases, dropped, read_biases
from llmlab.sampling.chain import run_chain
from llmlab.sampling.order import ORDER, SWITCHES, OwnSampler, name_of, read_order
from llmlab.sampling.scene import Scene, Vocabulary
from llmlab.sampling.trace import SamplerTrace

RANDOM_SEED = 0xFFFFFFFF  # llama.cpp's way to say that there is none
MAX_BREAKERS, MAX_BREAKER_LENGTH = 256, 40
# A number that is not listed may be anything from 0 up.
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(["top_p", "min_p", "typical_p", "tfs_z"], (0, 1)),
    **dict.fromkeys(["xtc_probability", "xtc_threshold"], (0, 1)),
    **dict.fromkeys(["repeat_last_n", "dry_penalty_last_n", "top_n_sigma"], (-1, math.inf)),
    **dict.fromkeys(["presence_penalty", "frequency_penalty"], (-math.inf, math.inf)),
    "repeat_penalty": (0.001, math.inf),
    "mirostat": (0, 2),
}

# Settings that count only when one of these switches, which are all off by default, is on.
_DETAILS = {
    ("mirostat",): ["mirostat_tau", "mirostat_eta"],
    ("dry_multiplier",): ["dry_base", "dry_allowed_length", "dry_penalty_last_n"],
    ("xtc_probability",): ["xtc_threshold"],
    ("dynatemp_range",): ["dynatemp_exponent"],
    ("repeat_penalty", "frequency_penalty", "presence_penalty"): ["repeat_last_n"],
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Sampling:
    """How the next token is chosen from the logits."""

    logit_bias: Biases | Mapping[Any, float] = ()
    ignore_eos: bool = False  # ban every stop token
    cfg_scale: float = 1.0  # 1 is off
    cfg_negative_prompt: str | Sequence[int] | None = None
    repeat_penalty: float = 1.0  # 1 is off
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = 64  # the window of all three; -1 is everything
    dry_multiplier: float = 0.0  # 0 is off
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    top_n_sigma: float = -1.0  # 0 or less is off
    top_k: int = 40  # 0 is off
    tfs_z: float = 1.0  # 1 is off
    typical_p: float = 1.0  # 1 is off
    top_p: float = 0.95  # 1 is off
    min_p: float = 0.05  # 0 is off
    xtc_probability: float = 0.0  # 0 is off
    xtc_threshold: float = 0.1
    min_keep: int = 0
    temperature: float = 0.8  # 0 always takes the best token
    dynatemp_range: float = 0.0  # 0 is off
    dynatemp_exponent: float = 1.0
    mirostat: int = 0  # version 1 or 2 takes the place of `samplers`
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    samplers: Sequence[str | OwnSampler] = ORDER
    seed: int | None = None  # None picks one at random, and the run records it

    def __new__(cls, **settings: Any) -> Self:
        check_names("setting", settings, SETTINGS)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in fields(self):
            value = _checked(field.name, getattr(self, field.name), field.default)
            object.__setattr__(self, field.name, value)

    def __repr__(self) -> str:
        """Only what differs from the defaults."""
        values = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}
        if "samplers" in values:
            values["samplers"] = [name_of(sampler) for sampler in self.samplers]
        return f"Sampling({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    @property
    def unused(self) -> list[str]:
        """The settings that were changed in vain, because their stage does not run."""
        running = ["temperature"] if self.mirostat else self.samplers
        idle = [name for stage in ORDER if stage not in running for name in SWITCHES[stage]]
        idle += ["dynatemp_range"] * bool(self.mirostat) + ["cfg_negative_prompt"] * (
            self.cfg_scale == 1
        )
        for switches, details in _DETAILS.items():
            is_off = all(getattr(self, name) == getattr(Sampling, name) for name in switches)
            idle += details * is_off
        own = [name_of(each) for each in self.samplers if callable(each) and self.mirostat]
        return [
            name for name in dict.fromkeys(idle) if getattr(self, name) != getattr(Sampling, name)
        ] + own

    def seeded(self) -> Self:
        """With a seed picked at random, if it has none."""
        is_random = self.seed in (None, RANDOM_SEED)
        return replace(self, seed=secrets.randbits(31)) if is_random else self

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
        scene = Scene(_ids("history", history, len(scores)), tokenizer, stop_ids, negative, mu)
        return run_chain(self.seeded() if self.xtc_probability else self, scores, scene)


SETTINGS = tuple(field.name for field in fields(Sampling))


def _checked(name: str, value: Any, default: Any) -> Any:
    """The value in its one plain form, so that equal settings compare and save alike."""
    if value is None and default is None:
        return None
    match name:
        case "logit_bias":
            return read_biases(value)
        case "samplers":
            return read_order(value)
        case "dry_sequence_breakers":
            return _breakers(value)
        case "cfg_negative_prompt" if isinstance(value, str):
            check_text(name, value)
            return value
        case "cfg_negative_prompt":
            return _ids(name, getattr(value, "ids", value))  # which a Prompt has
        case "ignore_eos":
            check_type(name, value, bool, "True or False")
            return value
    low, high = _RANGES.get(name, (0, math.inf))
    if isinstance(default, float):
        check_number(name, value, low, high)
        return float(value)
    check_count(name, value, int(low), high)
    return int(value)


def _breakers(given: object) -> tuple[str, ...]:
    breakers = one_or_many(given)
    for breaker in breakers:
        check_text("dry_sequence_breakers", breaker)
        check_count("The length of a DRY breaker", len(breaker), high=MAX_BREAKER_LENGTH)
    check_count("The number of dry_sequence_breakers", len(breakers), high=MAX_BREAKERS)
    return tuple(breaker for breaker in breakers if breaker)


def _ids(name: str, given: Any, size: float = math.inf) -> tuple[int, ...]:
    ids = as_numbers(name, given)
    if ids.size and (ids.ndim > 1 or ids.dtype.kind not in "iu" or ids.min() < 0):
        raise InputError(f"{name} must be a list of token ids.")
    check_count(f"An id in {name}", int(ids.max(initial=0)), high=size - 1)
    return tuple(ids.ravel().tolist())


def _row(name: str, logits: ArrayLike) -> Floats:
    scores = as_numbers(name, logits).astype(np.float32)
    if scores.ndim != 1 or not scores.size:
        raise InputError(
            f"{name} must be one row, [vocabulary], not an array of shape {scores.shape}. "
            "For the token after a prompt, take model.logits(ids)[-1]."
        )
    return scores
