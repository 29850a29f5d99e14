"""Formats that store each number by itself: a block is one weight."""

from typing import Any

import ml_dtypes
import numpy as np

from llmlab.quant.format import Format, Scaled


def plain(name: str, id: int, number: Any) -> Format:
    layout = np.dtype([("value", number)])
    return Format(
        name,
        id,
        block_size=1,
        layout=layout,
        decode=lambda blocks: Scaled(blocks["value"][:, None]),
        encode=(lambda weights: weights.astype(number).view(layout)) if "F" in name else None,
    )


FORMATS = (
    plain("F32", 0, "<f4"),
    plain("F16", 1, "<f2"),
    plain("BF16", 30, ml_dtypes.bfloat16),  # the top half of a float32
    plain("F64", 28, "<f8"),
    plain("I8", 24, "i1"),
    plain("I16", 25, "<i2"),
    plain("I32", 26, "<i4"),
    plain("I64", 27, "<i8"),
)
