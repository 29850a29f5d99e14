"""Turning a check into a verdict, so that no answer can stop a notebook with an exception.

A check gives a hint that fits the mistake, or None if the answer is right. It works from the model
and from text, never from a list or an array that an earlier try may have changed in place.
"""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from numbers import Integral, Real
from typing import Any, Concatenate, ParamSpec, TypeAlias

import numpy as np

from llmlab.errors import LLMLabError, gathering_warnings

P = ParamSpec("P")
Hint: TypeAlias = str | None


@dataclass(frozen=True)
class Verdict:
    is_right: bool | None  # None while there is no answer
    hint: str = ""

    def __repr__(self) -> str:
        if self.is_right is None:
            return "○ No answer yet. Put yours in place of the dots, and run this cell."
        return "✔ Right." if self.is_right else f"✖ Not yet. {self.hint}"


def exercise(
    wanted: str, fits: Callable[[Any], bool]
) -> Callable[[Callable[Concatenate[Any, P], Hint]], Callable[Concatenate[Any, P], Verdict]]:
    """Turn a check into a marker of answers. One that fails `fits` is told that `wanted` is expected."""

    def decorate(
        check: Callable[Concatenate[Any, P], Hint],
    ) -> Callable[Concatenate[Any, P], Verdict]:
        @wraps(check)
        def mark(answer: Any, /, *given: P.args, **named: P.kwargs) -> Verdict:
            if answer is ...:
                return Verdict(None)
            if not fits(answer):
                return Verdict(False, f"The answer must be {wanted}, not {reprlib.repr(answer)}.")
            try:
                with gathering_warnings():
                    hint = check(answer, *given, **named)
            except LLMLabError as error:
                hint = str(error)
            except Exception as error:  # an answer may be the student's own function
                hint = f"Trying it gave a {type(error).__name__}: {error}"
            return Verdict(hint is None, hint or "")

        return mark

    return decorate


def is_text(answer: object) -> bool:
    return isinstance(answer, str)


def is_dict(answer: object) -> bool:
    return isinstance(answer, dict)


def is_number(answer: Any) -> bool:
    is_real = isinstance(answer, Real) and not isinstance(answer, bool)
    return is_real and -1e300 < answer < 1e300  # which NaN is not


def is_whole(answer: object) -> bool:
    return is_number(answer) and isinstance(answer, Integral)


def is_stop(answer: object) -> bool:
    return is_text(answer) or list_of(is_text)(answer)


def list_of(fits: Callable[[Any], bool], length: int | None = None) -> Callable[[Any], bool]:
    def is_list(answer: Any) -> bool:
        items = answer.tolist() if isinstance(answer, np.ndarray) else answer
        is_many = isinstance(items, list | tuple | range)
        return is_many and all(map(fits, items)) and length in (None, len(items))

    return is_list


def stop_hint(got: str, wanted: str) -> Hint:
    """The hint for a stop string that should have cut a reply down to `wanted`."""
    if got == wanted:
        return None
    if wanted.startswith(got):
        return f"It gives {got!r}, so it stops too soon. The stop string is itself cut off."
    return f"It gives {got!r}. A stop string must match what comes straight after {wanted!r}."
