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


def result_of(who: str, result: object, shape: tuple[int, ...]) -> Floats:
    """What a user's function gave, as float32. It must be finite, and of this shape."""
    array = np.asarray(result)
    if array.shape != shape or array.dtype.kind not in "fiub":
        gave = (
            f"one of shape {array.shape}"
            if array.ndim and array.shape != shape
            else type(result).__name__
        )
        raise InputError(f"{who} must return an array of shape {shape}, and it gave {gave}.")
    with np.errstate(over="ignore"):
        if not np.isfinite(floats := array.astype(np.float32, copy=False)).all():
            raise InputError(f"{who} gave NaN or infinity.")
    return floats
