"""Formats for models that were trained with weights of -1, 0 and 1, or of -1 and 1 alone."""

import numpy as np

from llmlab.arrays import Bytes, Floats
from llmlab.quant.fitting import fit_groups, span, whole_numbers
from llmlab.quant.format import Blocks, Format, Scaled, column, pack, pack_blocks, unpack

TQ1_0 = np.dtype([("first", "u1", 32), ("second", "u1", 16), ("last", "u1", 4), ("scale", "<f2")])
TQ2_0 = np.dtype([("levels", "u1", 64), ("scale", "<f2")])
Q2_0 = np.dtype([("scale", "<f2"), ("levels", "u1", 16)])
Q1_0 = np.dtype([("scale", "<f2"), ("signs", "u1", 16)])

_DIGITS_A_BYTE = {"first": 5, "second": 5, "last": 4}  # five fit, because 3 ** 5 is 243
_POWERS = np.array([1, 3, 9, 27, 81], np.uint8)[:, None]


def decode_tq1_0(blocks: Blocks) -> Scaled:
    """Each byte holds up to five digits, as a base-3 fraction. Multiplying by 3 brings up the next."""
    shifted = [blocks[name][:, None, :] * _POWERS[:count] for name, count in _DIGITS_A_BYTE.items()]
    fractions = np.hstack([part.reshape(len(blocks), -1) for part in shifted]).astype(np.int16)
    return Scaled((fractions * 3 >> 8) - 1, column(blocks, "scale"))


def encode_tq1_0(weights: Floats) -> Blocks:
    scale, digits = _fit(weights)
    fields = {}
    for (name, count), part in zip(
        _DIGITS_A_BYTE.items(), np.hsplit(digits, [160, 240]), strict=True
    ):
        number = (part.reshape(len(weights), count, -1) * _POWERS[::-1][:count]).sum(axis=1)
        fields[name] = np.ceil(number * 256 / 243)
    return pack_blocks(TQ1_0, scale=scale, **fields)


def decode_tq2_0(blocks: Blocks) -> Scaled:
    return Scaled(unpack(blocks["levels"], 2, run=32).view(np.int8) - 1, column(blocks, "scale"))


def encode_tq2_0(weights: Floats) -> Blocks:
    scale, digits = _fit(weights)
    return pack_blocks(TQ2_0, scale=scale, levels=pack(digits, bits=2, run=32))


def decode_q2_0(blocks: Blocks) -> Scaled:
    return Scaled(unpack(blocks["levels"], 2, run=1).view(np.int8) - 1, column(blocks, "scale"))


def encode_q2_0(weights: Floats) -> Blocks:
    scale, digits = _fit(weights, top=2)
    return pack_blocks(Q2_0, scale=scale, levels=pack(digits, bits=2, run=1))


def decode_q1_0(blocks: Blocks) -> Scaled:
    return Scaled(2 * unpack(blocks["signs"], 1, run=1).view(np.int8) - 1, column(blocks, "scale"))


def encode_q1_0(weights: Floats) -> Blocks:
    return pack_blocks(Q1_0, scale=np.abs(weights).mean(axis=1), signs=pack(weights >= 0, 1, run=1))


def _fit(weights: Floats, top: int = 1) -> tuple[Floats, Bytes]:
    snap = whole_numbers(-1, top)
    fit = fit_groups(weights[:, None], snap, peaks=span(1, 3, 0.25), multipliers=span(1, 1))
    return fit.scale, (snap(fit.targets[:, 0]) + 1).astype(np.uint8)


TERNARY_FORMATS = (
    Format("Q2_0", 42, 64, Q2_0, decode_q2_0, encode_q2_0),
    Format("TQ2_0", 35, 256, TQ2_0, decode_tq2_0, encode_tq2_0),
    Format("TQ1_0", 34, 256, TQ1_0, decode_tq1_0, encode_tq1_0),
    Format("Q1_0", 41, 128, Q1_0, decode_q1_0, encode_q1_0),
)
