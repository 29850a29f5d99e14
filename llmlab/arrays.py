"""The kinds of array that pass between the stages."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llmlab.errors import InputError

Floats: TypeAlias = NDArray[np.floating[Any]]  # float32 unless a comment says otherwise
Ints: TypeAlias = NDArray[np.integer[Any]]
Bools: TypeAlias = NDArray[np.bool_]
Bytes: TypeAlias = NDArray[np.uint8]


def as_numbers(name: str, values: ArrayLike) -> NDArray[Any]:
    """A caller's values as an array. One that already is an array is not copied."""
    try:
        array = np.atleast_1d(values)
        array.flat[:1].astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers, in rows of equal length.") from None
    return array
