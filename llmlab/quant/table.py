"""The table of storage formats, and `quantize` and `dequantize` for whole arrays."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import Bytes, Floats, as_numbers
from llmlab.checks import suggest
from llmlab.errors import InputError, UnsupportedError
from llmlab.quant.format import Format
from llmlab.quant.i_quants import CODEBOOK_FORMATS
from llmlab.quant.k_quants import K_FORMATS
from llmlab.quant.nonlinear import FP4_FORMATS, IQ4_FORMATS
from llmlab.quant.simple import PLAIN_FORMATS, SIMPLE_FORMATS
from llmlab.quant.ternary import TERNARY_FORMATS

_ALL = [*PLAIN_FORMATS, *SIMPLE_FORMATS, *K_FORMATS, *IQ4_FORMATS, *CODEBOOK_FORMATS]
_ALL += [*TERNARY_FORMATS, *FP4_FORMATS]
FORMATS: dict[str, Format] = {format.name: format for format in _ALL}
FORMATS_BY_ID = {format.id: format for format in FORMATS.values()}
# The quantized formats that llmlab can write.
BLOCK_FORMATS = [format for format in FORMATS.values() if format.encode and format.block_size > 1]
PIECE = 1 << 17  # weights at a time: the temporary arrays then stay in the processor's cache


def find_format(name: str) -> Format:
    """The format with that name, in upper or lower case."""
    format = FORMATS.get(str(name).upper())
    if format is None:
        raise InputError(f"There is no tensor type {name!r}. {suggest(name, FORMATS)}")
    return format


def quantize(array: ArrayLike, type: str) -> Bytes:
    """Store float [..., columns] as uint8 [..., bytes a row], in the format named `type`."""
    format, weights = find_format(type), as_numbers("array", array)
    if format.encode is None:
        writable = ", ".join(name for name, other in FORMATS.items() if other.encode)
        raise UnsupportedError(f"llmlab cannot write {format.name}. It writes {writable}.")
    columns = weights.shape[-1]
    if columns % format.block_size:
        raise InputError(
            f"{format.name} stores blocks of {format.block_size} weights, and a row of {columns} "
            "does not divide into those. Choose a type with a smaller block."
        )
    groups = weights.reshape(-1, format.block_size)
    blocks = np.empty(len(groups), format.layout)
    for piece in _pieces(len(groups), format):
        blocks[piece] = _encode(groups[piece].astype(np.float32), format)
    return blocks.view(np.uint8).reshape(*weights.shape[:-1], format.row_bytes(columns))


def dequantize(blocks: Bytes, type: str) -> Floats:
    """Read uint8 [..., bytes a row], in the format named `type`, as float32 [..., columns]."""
    format, stored = find_format(type), np.ascontiguousarray(blocks)
    if stored.dtype != np.uint8 or stored.shape[-1] % format.layout.itemsize:
        raise InputError(
            f"A row of {format.name} is uint8, in blocks of {format.layout.itemsize} bytes. "
            f"These rows are {stored.shape[-1]} of {stored.dtype}."
        )
    records = stored.reshape(-1).view(format.layout)
    weights = np.empty((len(records), format.block_size), np.float32)
    with np.errstate(all="ignore"):  # a damaged scale decodes to NaN, as it does in llama.cpp
        for piece in _pieces(len(records), format):
            weights[piece] = format.decode(records[piece]).weights()
    columns = stored.shape[-1] // format.layout.itemsize * format.block_size
    return weights.reshape(*stored.shape[:-1], columns)


def _encode(weights: Floats, format: Format) -> np.ndarray:
    assert format.encode is not None
    if not np.isfinite(weights).all():
        raise InputError(f"Cannot store NaN or infinite weights as {format.name}.")
    try:
        with np.errstate(over="raise"):
            return format.encode(weights).reshape(-1)
    except FloatingPointError:
        raise InputError(
            f"A weight of {np.abs(weights).max():.3g} is too large for {format.name}. "
            "Use BF16 or F32."
        ) from None


def _pieces(blocks: int, format: Format) -> Iterator[slice]:
    step = PIECE // format.block_size
    return (slice(start, start + step) for start in range(0, blocks, step))
