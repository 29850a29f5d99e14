"""Reading the two settings that have many spellings: `samplers` and `logit_bias`."""

import inspect
import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from llmlab.checks import check_count, check_names, check_number, check_text, one_or_many
from llmlab.errors import InputError
from llmlab.sampling.candidates import Candidates, Vocabulary

OwnSampler: TypeAlias = Callable[..., Candidates]  # takes the candidates, and the ids so far
Biases: TypeAlias = tuple[tuple[int | str, float], ...]

# llama.cpp's letter for each, in order. Temperature is last, so the filters see unscaled logits.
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
    "a": "adaptive_p",
}
MAX_STAGES = 64
STAGES = tuple(LETTERS.values())
ORDER = STAGES[:-1]  # adaptive_p runs only if it is asked for
_ALIASES = {name.replace("_", ""): name for name in STAGES} | {
    "temp": "temperature",
    "nucleus": "top_p",
    "tfs": "tfs_z",
    "typ": "typ_p",
    "typical": "typ_p",
    "typicalp": "typ_p",
}


def read_order(given: object) -> tuple[str | OwnSampler, ...]:
    """The `samplers` setting: a list of names and functions, or text like "top_k;temperature" or "kt"."""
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
    """Which of `rng` and `state` a user's sampler asks for. One that already has a value is left out."""
    parameters = list(inspect.signature(sampler).parameters.values())[2:]
    unset = (each.name for each in parameters if each.default is each.empty or each.default is None)
    return [name for name in unset if name in ("rng", "state")]


def _name(given: object) -> str:
    name = (
        _ALIASES.get(re.sub("[-_]", "", given.lower()), given) if isinstance(given, str) else given
    )
    check_names("stage for samplers called", [name], STAGES)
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


def read_biases(given: object) -> Biases:
    """The `logit_bias` setting, from a dict or pairs. A key is an id or text, and False is a ban."""
    if isinstance(given, Mapping):  # a key in JSON is text, so OpenAI's API writes an id as "15043"
        given = [(int(k) if re.fullmatch("[0-9]{1,9}", str(k)) else k, v) for k, v in given.items()]
    pairs = one_or_many(given)
    for pair in pairs:
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise InputError(
                'logit_bias must map ids or text to amounts, as in {15043: 2.0, " the": False}, '
                f"not {reprlib.repr(given)}."
            )
    return tuple((_key(key), _amount(amount)) for key, amount in pairs)


@lru_cache(maxsize=8)
def by_id(
    biases: Biases, vocabulary: Vocabulary | None, size: int
) -> tuple[tuple[int, float], ...]:
    """The biases as (id, amount). Text stands for each of its tokens, and amounts for one id add up."""
    totals: dict[int, float] = defaultdict(float)
    for key, amount in biases:
        if isinstance(key, int):
            check_count("An id in logit_bias", key, high=size - 1)
            totals[key] += amount
        elif vocabulary is None:
            raise InputError(f"logit_bias has the text {key!r:.40}. Pass tokenizer=, or use ids.")
        else:
            for id in vocabulary.encode(key, False, True, on_drop=lambda _: None):  # see `dropped`
                totals[id] += amount
    return tuple(totals.items())


def dropped(biases: Biases | Mapping[Any, float], vocabulary: Vocabulary) -> list[str]:
    """The characters in the biases' texts that the vocabulary cannot spell, which `by_id` leaves out."""
    characters: list[str] = []
    for key in dict(biases):
        if isinstance(key, str):
            vocabulary.encode(key, False, True, on_drop=characters.append)
    return characters


def _key(key: Any) -> int | str:
    if isinstance(key, str):
        check_text("logit_bias", key)
        return key
    check_count("An id in logit_bias", key)
    return int(key)


def _amount(amount: Any) -> float:
    if amount is False or amount == -math.inf:
        return -math.inf
    check_number("An amount in logit_bias", amount, low=-math.inf)
    return float(amount)
