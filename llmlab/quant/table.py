"""Every storage format, by name and by its number in a file."""

import numpy as np

from llmlab.checks import suggest
from llmlab.errors import InputError
from llmlab.quant import plain, simple
from llmlab.quant.format import Format

# For these only the size is known: name, number, weights a block, bytes a block.
_SIZES = (
    ("Q4_1", 3, 32, 20), ("Q5_0", 6, 32, 22), ("Q5_1", 7, 32, 24), ("Q8_1", 9, 32, 36),
    ("Q2_K", 10, 256, 84), ("Q3_K", 11, 256, 110), ("Q4_K", 12, 256, 144), ("Q5_K", 13, 256, 176),
    ("Q6_K", 14, 256, 210), ("Q8_K", 15, 256, 292), ("IQ2_XXS", 16, 256, 66),
    ("IQ2_XS", 17, 256, 74), ("IQ3_XXS", 18, 256, 98), ("IQ1_S", 19, 256, 50),
    ("IQ4_NL", 20, 32, 18), ("IQ3_S", 21, 256, 110), ("IQ2_S", 22, 256, 82),
    ("IQ4_XS", 23, 256, 136), ("IQ1_M", 29, 256, 56), ("TQ1_0", 34, 256, 54),
    ("TQ2_0", 35, 256, 66), ("MXFP4", 39, 32, 17), ("NVFP4", 40, 64, 36), ("Q1_0", 41, 128, 18),
    ("Q2_0", 42, 64, 18),
)  # fmt: skip
_OPAQUE = [Format(name, id, n, np.dtype([("bytes", "u1", size)])) for name, id, n, size in _SIZES]

FORMATS = {format.name: format for format in (*plain.FORMATS, *simple.FORMATS, *_OPAQUE)}
FORMATS_BY_ID = {format.id: format for format in FORMATS.values()}


def find_format(name: str) -> Format:
    """The format of that name, in any case."""
    format = FORMATS.get(str(name).upper())
    if format is None:
        raise InputError(f"There is no tensor type {name!r}. {suggest(name, FORMATS)}")
    return format
