"""The sampler settings, with llama-server's names and defaults. Each is declared here, and only here."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from llmlab.arrays import as_numbers
from llmlab.checks import (
    check_count,
    check_names,
    check_number,
    check_text,
    check_type,
    one_or_many,
)
from llmlab.errors import InputError, warn
from llmlab.sampling.parsing import (
    ORDER,
    STAGES,
    Biases,
    OwnSampler,
    name_of,
    read_biases,
    read_order,
)

RANDOM_SEED = 0xFFFFFFFF  # llama.cpp's value for "pick a seed at random"
MAX_BREAKERS, MAX_BREAKER_LENGTH = 256, 40


@dataclass(frozen=True)
class Spec:
    """The declaration of one setting. Its checks, command-line flag and slider follow from this."""

    stage: str | None  # the sampler that reads it
    meaning: str = ""
    low: float = 0
    high: float = math.inf
    needs: str = ""  # it has no effect unless one of these settings is changed too
    flags: str = ""  # in llama.cpp, if they are not just its name
    key: str = ""  # under `general.sampling` in a model's file
    slider: tuple[str, float, float, float] | None = None  # its label, least, most and step


def setting(default: Any, stage: str | None, meaning: str = "", **more: Any) -> Any:
    return field(default=default, metadata={"spec": Spec(stage, meaning, **more)})


# fmt: off
@dataclass(frozen=True, kw_only=True, repr=False)
class SamplerSettings:
    """The fields of `Sampling`, in the order in which their samplers run."""

    logit_bias: Biases | Mapping[Any, float] = setting((), "logit_bias")
    ignore_eos: bool = setting(False, "ignore_eos", "ban every stop token")
    cfg_scale: float = setting(1.0, "guidance", "guidance away from the negative prompt; 1 is off",
        slider=("scale", 0, 4, 0.05))
    cfg_negative_prompt: str | Sequence[int] | None = setting(None, "guidance", needs="cfg_scale")
    repeat_penalty: float = setting(1.0, "penalties", "1 is off",
        low=0.001, key="penalty_repeat", slider=("repeat", 0.5, 2, 0.01))
    frequency_penalty: float = setting(0.0, "penalties", "0 is off",
        low=-math.inf, slider=("frequency", 0, 2, 0.05))
    presence_penalty: float = setting(0.0, "penalties", "0 is off",
        low=-math.inf, slider=("presence", 0, 2, 0.05))
    repeat_last_n: int = setting(64, "penalties", "the window of those three; -1 is everything",
        low=-1, key="penalty_last_n", needs="repeat_penalty frequency_penalty presence_penalty")
    dry_multiplier: float = setting(0.0, "dry", "0 is off", slider=("multiplier", 0, 3, 0.05))
    dry_base: float = setting(1.75, "dry", "how fast DRY's penalty grows",
        needs="dry_multiplier", slider=("base", 1, 4, 0.05))
    dry_allowed_length: int = setting(2, "dry", "a repeat this long may not go on",
        needs="dry_multiplier", slider=("length", 0, 10, 1))
    dry_penalty_last_n: int = setting(64, "dry", "DRY's window; -1 is everything",
        low=-1, needs="dry_multiplier")
    dry_sequence_breakers: Sequence[str] = setting(("\n", ":", '"', "*"), "dry", needs="dry_multiplier")
    top_n_sigma: float = setting(-1.0, "top_n_sigma", "0 or less is off",
        low=-1, flags="--top-nsigma --top-n-sigma", slider=("n", -1, 4, 0.05))
    top_k: int = setting(40, "top_k", "0 is off", key="top_k", slider=("k", 0, 100, 1))
    tfs_z: float = setting(1.0, "tfs_z", "tail-free sampling; 1 is off",
        high=1, flags="--tfs", slider=("z", 0, 1, 0.01))
    typical_p: float = setting(1.0, "typ_p", "1 is off",
        high=1, flags="--typical --typical-p", slider=("p", 0, 1, 0.01))
    top_p: float = setting(0.95, "top_p", "1 is off", high=1, key="top_p", slider=("p", 0, 1, 0.01))
    min_p: float = setting(0.05, "min_p", "0 is off", high=1, key="min_p", slider=("p", 0, 1, 0.01))
    xtc_probability: float = setting(0.0, "xtc", "0 is off",
        high=1, key="xtc_probability", slider=("chance", 0, 1, 0.05))
    xtc_threshold: float = setting(0.1, "xtc", "a token this likely is a top choice",
        high=1, key="xtc_threshold", needs="xtc_probability", slider=("threshold", 0, 0.5, 0.01))
    min_keep: int = setting(0, None, "the fewest tokens that a filter may leave")
    temperature: float = setting(0.8, "temperature", "0 always takes the best token",
        flags="--temp --temperature", key="temp", slider=("T", 0, 3, 0.05))
    dynatemp_range: float = setting(0.0, "temperature", "0 is off", slider=("dynamic ±", 0, 2, 0.05))
    dynatemp_exponent: float = setting(1.0, "temperature", "above 1 keeps the temperature lower",
        flags="--dynatemp-exp", needs="dynatemp_range")
    adaptive_target: float = setting(-1.0, "adaptive_p", "the probability to aim for; below 0 is off",
        low=-math.inf, high=1, slider=("target", -0.05, 1, 0.05))
    adaptive_decay: float = setting(0.9, "adaptive_p", "how long past choices count",
        high=0.99, needs="adaptive_target")
    mirostat: int = setting(0, "mirostat", "version 1 or 2, in place of the other samplers; 0 is off",
        high=2, key="mirostat", slider=("version", 0, 2, 1))
    mirostat_tau: float = setting(5.0, "mirostat", "the surprise to aim for, in bits",
        flags="--mirostat-ent", key="mirostat_tau", needs="mirostat", slider=("tau", 0, 10, 0.1))
    mirostat_eta: float = setting(0.1, "mirostat", "how fast Mirostat corrects",
        flags="--mirostat-lr", key="mirostat_eta", needs="mirostat")
    samplers: Sequence[str | OwnSampler] = setting(ORDER, None, key="sequence")
    seed: int | None = setting(None, None)  # None picks one at random, and the run records it

    def __new__(cls, **settings: Any) -> Self:
        check_names("setting", settings, SETTINGS)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for each in fields(self):
            value = _checked(each.name, getattr(self, each.name), each.default)
            object.__setattr__(self, each.name, value)

    def __repr__(self) -> str:
        """Shows only the settings that differ from the defaults."""
        values = {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}
        if "samplers" in values:
            values["samplers"] = [name_of(sampler) for sampler in self.samplers]
        return f"Sampling({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """The default settings, overridden by any `general.sampling.*` keys in a model's file."""
        settings = cls()
        for name, spec in SETTINGS.items():
            value: Any = metadata.get(f"general.sampling.{spec.key}") if spec.key else None
            if isinstance(value, float):
                value = float(f"{value:.6g}")  # float32 holds 0.6 as 0.60000002
            elif name == "top_k" and isinstance(value, int):
                value = max(value, 0)  # some files write -1 for off
            try:
                settings = settings if value is None else replace(settings, **{name: value})
            except InputError as error:
                warn(f"The file's general.sampling.{spec.key} is ignored. {error}")
        return settings

    @property
    def unused(self) -> list[str]:
        """The settings that were changed but have no effect, because their sampler does not run."""
        running = ["temperature"] if self.mirostat else self.samplers
        changed = [name for name in SETTINGS if getattr(self, name) != getattr(SamplerSettings, name)]

        def is_idle(name: str) -> bool:
            spec = SETTINGS[name]
            if spec.needs:
                return not set(spec.needs.split()) & set(changed)
            is_left_out = spec.stage in STAGES and spec.stage not in running
            return is_left_out or (name == "dynatemp_range" and bool(self.mirostat))

        own = [name_of(each) for each in self.samplers if callable(each) and self.mirostat]
        return [*filter(is_idle, changed), *own]

    def seeded(self) -> Self:
        """These settings, with a seed picked at random if they have none."""
        is_random = self.seed in (None, RANDOM_SEED)
        return replace(self, seed=secrets.randbits(31)) if is_random else self

# fmt: on


SETTINGS: dict[str, Spec] = {each.name: each.metadata["spec"] for each in fields(SamplerSettings)}


def _checked(name: str, value: Any, default: Any) -> Any:
    """Check a setting, and give its canonical form, so that equal settings compare and save alike."""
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
            return read_ids(name, getattr(value, "ids", value))  # which a Prompt has
        case "ignore_eos":
            check_type(name, value, bool, "True or False")
            return value
    low, high = SETTINGS[name].low, SETTINGS[name].high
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


def read_ids(name: str, given: Any, size: float = math.inf) -> tuple[int, ...]:
    ids = as_numbers(name, given)
    if ids.size and (ids.ndim > 1 or ids.dtype.kind not in "iu" or ids.min() < 0):
        raise InputError(f"{name} must be a list of token ids.")
    check_count(f"An id in {name}", int(ids.max(initial=0)), high=size - 1)
    return tuple(ids.ravel().tolist())
