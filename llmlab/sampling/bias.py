"""The `logit_bias` setting, in each of the shapes that llama-server takes."""

import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from llmlab.checks import check_count, check_number, check_text, one_or_many
from llmlab.errors import InputError
from llmlab.sampling.scene import Vocabulary

Biases: TypeAlias = tuple[tuple[int | str, float], ...]


def read_biases(given: object) -> Biases:
    """From a dict or from pairs. A key is an id or text, and an amount of False is a ban."""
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
    """Text stands for every one of its tokens, and the amounts for one id add up."""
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
    """The characters of its text that the vocabulary cannot spell, and that `by_id` leaves out."""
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
