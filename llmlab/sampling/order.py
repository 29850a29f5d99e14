"""Which samplers run, and in what order: the `samplers` setting."""

import inspect
import re
from collections.abc import Callable
from typing import TypeAlias

from llmlab.checks import check_count, check_names, one_or_many
from llmlab.errors import InputError
from llmlab.sampling.candidates import Candidates

OwnSampler: TypeAlias = Callable[..., Candidates]  # of the candidates, and the ids so far

# By llama.cpp's letters, in its order. Temperature is last, so the filters see unscaled logits.
LETTERS = {
    "e": "penalties",
    "d": "dry",
    "s": "top_n_sigma",
    "k": "top_k",
    "f": "tfs_z",
    "y": "typ_p",
    "p": "top_p",
    "m": "min_p",
    "x": "xtc",
    "t": "temperature",
}
MAX_STAGES = 64
ORDER = tuple(LETTERS.values())
# The settings that switch each stage on.
SWITCHES = {name: (name,) for name in ORDER} | {
    "penalties": ("repeat_penalty", "frequency_penalty", "presence_penalty"),
    "dry": ("dry_multiplier",),
    "typ_p": ("typical_p",),
    "xtc": ("xtc_probability",),
    "temperature": ("temperature", "dynatemp_range"),
}
_ALIASES = {name.replace("_", ""): name for name in ORDER} | {
    "temp": "temperature",
    "nucleus": "top_p",
    "tfs": "tfs_z",
    "typ": "typ_p",
    "typical": "typ_p",
    "typicalp": "typ_p",
}


def read_order(given: object) -> tuple[str | OwnSampler, ...]:
    """From a list of names and functions, or from text such as "top_k;temperature" or "kt"."""
    order = _stages(given)
    check_count("The number of samplers", len(order), high=MAX_STAGES)
    return order


def _stages(given: object) -> tuple[str | OwnSampler, ...]:
    if not isinstance(given, str):
        return tuple(_own(item) if callable(item) else _name(item) for item in one_or_many(given))
    if given not in _ALIASES and set(given) <= LETTERS.keys():
        return tuple(LETTERS[letter] for letter in given)
    return tuple(map(_name, re.findall(r"[^;,\s]+", given)))


def name_of(sampler: str | OwnSampler) -> str:
    if isinstance(sampler, str):
        return sampler
    inner = getattr(sampler, "func", sampler)  # a functools.partial has no name of its own
    return str(getattr(inner, "__name__", type(inner).__name__))


def extras_of(sampler: OwnSampler) -> list[str]:
    """The further arguments that it asks for. One that it has a value for already is left alone."""
    parameters = list(inspect.signature(sampler).parameters.values())[2:]
    unset = (each.name for each in parameters if each.default is each.empty or each.default is None)
    return [name for name in unset if name in ("rng", "state")]


def _name(given: object) -> str:
    name = (
        _ALIASES.get(re.sub("[-_]", "", given.lower()), given) if isinstance(given, str) else given
    )
    check_names("stage for samplers called", [name], ORDER)
    return str(name)


def _own(sampler: OwnSampler) -> OwnSampler:
    try:
        inspect.signature(sampler).bind(
            "candidates", "history", **dict.fromkeys(extras_of(sampler))
        )
    except (TypeError, ValueError):
        raise InputError(
            f"{name_of(sampler)}, in samplers, must take two arguments, (candidates, history), "
            "and return candidates. It may also take rng and state."
        ) from None
    return sampler
