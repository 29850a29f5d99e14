"""SIMD decoders for each format's blocks. `llmlab.quant` has the same layouts in numpy, with comments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir

from llmlab.arrays import Floats
from llmlab.kernels.numba.compiling import instructions
from llmlab.kernels.numba.vectors import F32, FEATURES, I8, I16, I32, I64, Memory, Vector, loop
from llmlab.quant.nonlinear import FP4_LEVELS, IQ4_LEVELS

Half: TypeAlias = Callable[[int], Vector]  # reads the float16 at an offset, as one float32


# Which weight of its group each lane holds. A reader leaves them as they come out most cheaply.
IN_ORDER = range(32)
EVEN_THEN_ODD = [*range(0, 32, 2), *range(1, 32, 2)]
BY_NIBBLE = [first + 2 * lane for first in (0, 16, 1, 17) for lane in range(8)]


class Block(NamedTuple):
    """A decoded block: weights = scales * levels - depths."""

    levels: list[Vector]  # in groups of 32: int16, or floats if there are no scales
    scales: Vector | None = None  # one for each group, or one for them all
    depths: Vector | None = None  # one for each half of a group


def f32(block: Memory, half: Half) -> Block:
    return Block([block.read(F32, 32)])


def bf16(block: Memory, half: Half) -> Block:
    """A bfloat16 is the upper half of a float32."""
    return Block([(block.read(I16, 32).widen(I32) << 16).view(F32)])


def f16(block: Memory, half: Half) -> Block:
    if "+f16c" in FEATURES or "+fp-armv8" in FEATURES:
        return Block([block.read(ir.HalfType(), 32).floats()])
    # This processor has no instruction for it, so the bits are moved by hand.
    bits = block.read(I16, 32).widen(I32)
    size = bits & 0x7FFF
    usual = (size << 13) + ((127 - 15) << 23)  # the exponent's bias changes from 15 to 127
    usual = ((bits & 0x7C00) - 0x7C00).where_zero(usual | 0x7F800000, usual)  # infinity and NaN
    tiny = (size.floats() * 2.0**-24).view(I32)  # these have no exponent
    return Block([((bits & 0x7C00).where_zero(tiny, usual) | (bits & 0x8000) << 16).view(F32)])


def q8_0(block: Memory, half: Half) -> Block:
    return Block([block.read(I8, 32, 2).widen(I16, signed=True)], half(0))


def q4_0(block: Memory, half: Half) -> Block:
    return Block([_nibbles(block, 2) - 8], half(0))


def q5_0(block: Memory, half: Half) -> Block:
    high = block.read(I16, 2, 2).pick(weight // 16 for weight in BY_NIBBLE)
    low, own_bit = _nibbles(block, 6), [1 << weight % 16 for weight in BY_NIBBLE]
    return Block([(high & own_bit).where_zero(low - 16, low)], half(0))


def q4_k(block: Memory, half: Half) -> Block:
    levels = [_bits(block, 16 + 32 * (g // 2), 4 * (g % 2)) & 15 for g in range(8)]
    return _with_depths(block, half, levels)


def q5_k(block: Memory, half: Half) -> Block:
    low = [_bits(block, 48 + 32 * (g // 2), 4 * (g % 2)) & 15 for g in range(8)]
    return _with_depths(block, half, [low[g] | (_bits(block, 16, g) & 1) << 4 for g in range(8)])


def q6_k(block: Memory, half: Half) -> Block:
    multipliers, levels = block.read(I8, 16, 192).widen(I16, signed=True), []
    for group in range(8):
        part, place = divmod(group, 4)
        low = _bits(block, 64 * part + 32 * (place % 2), 4 * (place // 2)) & 15
        high = _bits(block, 128 + 32 * part, 2 * place) & 3
        levels.append(((low | high << 4) - 32) * _of_each_half(multipliers, group))
    return Block(levels, half(208))


def q2_k(block: Memory, half: Half) -> Block:
    both = block.read(I8, 16).widen(I16)
    levels = [
        (_bits(block, 16 + 32 * (g // 4), 2 * (g % 4)) & 3) * _of_each_half(both & 15, g)
        for g in range(8)
    ]
    return Block(levels, half(80), (both >> 4).widen(I32).floats() * half(82))


def q3_k(block: Memory, half: Half) -> Block:
    packed, halves = block.read(I8, 16, 94).widen(I16), range(16)  # the last 12 but two are its own
    low = packed.pick(2 + n % 8 for n in halves) >> [4 * (n // 8) for n in halves]
    high = packed.pick(10 + n % 4 for n in halves) >> [2 * (n // 4) for n in halves]
    multipliers, levels = ((low & 15) | (high & 3) << 4) - 32, []
    for g in range(8):
        bits = (_bits(block, 32 + 32 * (g // 4), 2 * (g % 4)) & 3) | (_bits(block, 0, g) & 1) << 2
        levels.append((bits - 4) * _of_each_half(multipliers, g))
    return Block(levels, half(108))


def iq4_nl(block: Memory, half: Half) -> Block:
    return Block([_from_table(block, 2, IQ4_LEVELS)], half(0))


def iq4_xs(block: Memory, half: Half) -> Block:
    low = block.read(I8, 4, 4).pick(g // 2 for g in range(8)).widen(I32) >> [0, 4] * 4
    high = block.read(I16, 1, 2).widen(I32).pick([0] * 8) >> [2 * g for g in range(8)]
    scales = (((low & 15) | (high & 3) << 4) - 32).floats() * half(0)
    return Block([_from_table(block, 8 + 16 * g, IQ4_LEVELS) for g in range(8)], scales)


def mxfp4(block: Memory, half: Half) -> Block:
    """Its scale is 2 ** (byte - 128). That is made in two halves, each of which is an ordinary float."""
    byte = block.read(I8, 1).widen(I32)
    first, second = (((part + 127 - 64) << 23).view(F32) for part in (byte >> 1, (byte + 1) >> 1))
    return Block([_from_table(block, 1, FP4_LEVELS)], first * second)


def _from_table(block: Memory, offset: int, table: Floats) -> Vector:
    """16 bytes, each of which picks two of a table's 16 levels."""
    packed, levels = block.read(I8, 16, offset), list(map(int, table))
    return (
        (packed & 15)
        .looked_up(levels)
        .join((packed >> 4).looked_up(levels))
        .widen(I16, signed=True)
    )


def _of_each_half(multipliers: Vector, group: int) -> Vector:
    """From one multiplier for each 16 weights of a block, one for each lane of this group."""
    return multipliers.pick(2 * group + weight // 16 for weight in EVEN_THEN_ODD)


def _nibbles(block: Memory, offset: int) -> Vector:
    """Unpack 16 bytes into 32 four-bit levels, by shifting four copies of them by 0, 4, 8 and 12."""
    shifts = [shift for shift in (0, 4, 8, 12) for _ in range(8)]
    return (block.read(I16, 8, offset).pick([*range(8)] * 4) >> shifts) & 15


def _bits(block: Memory, offset: int, first: int) -> Vector:
    """32 bytes, one in each lane, shifted right by `first`. The caller must mask the higher bits."""
    pairs = block.read(I16, 16, offset)
    return pairs.join(pairs) >> ([first] * 16 + [first + 8] * 16)


def _with_depths(block: Memory, half: Half, levels: list[Vector]) -> Block:
    """Give a Q4_K or Q5_K block its scales and depths, from sixteen 6-bit multipliers in 12 bytes."""
    packed = block.read(I8, 16, 4)

    def sixes(bytes: list[int], shift: int) -> Vector:
        """Eight multipliers: the low 6 bits of `bytes`, then four nibbles under their top 2 bits."""
        low = packed.pick([*bytes, 8, 9, 10, 11]).widen(I32) >> ([0] * 4 + [shift] * 4)
        top = (packed.pick(bytes * 2).widen(I32) >> 2) & ([0] * 4 + [48] * 4)
        return ((low & ([63] * 4 + [15] * 4)) | top).floats()

    depths = (sixes([4, 5, 6, 7], 4) * half(2)).pick(n // 2 for n in range(16))
    return Block(levels, sixes([0, 1, 2, 3], 0) * half(0), depths)


class Format(NamedTuple):
    read: Callable[[Memory, Half], Block]
    weights: int  # in a block
    nbytes: int
    order: Sequence[int] = IN_ORDER


FORMATS = {
    "F32": Format(f32, 32, 128),
    "F16": Format(f16, 32, 64),
    "BF16": Format(bf16, 32, 64),
    "Q8_0": Format(q8_0, 32, 34),
    "Q4_0": Format(q4_0, 32, 18, BY_NIBBLE),
    "Q5_0": Format(q5_0, 32, 22, BY_NIBBLE),
    "IQ4_NL": Format(iq4_nl, 32, 18),
    "IQ4_XS": Format(iq4_xs, 256, 136),
    "MXFP4": Format(mxfp4, 32, 17),
    "Q3_K": Format(q3_k, 256, 110, EVEN_THEN_ODD),
    "Q6_K": Format(q6_k, 256, 210, EVEN_THEN_ODD),
    "Q2_K": Format(q2_k, 256, 84, EVEN_THEN_ODD),
    "Q4_K": Format(q4_k, 256, 144, EVEN_THEN_ODD),
    "Q5_K": Format(q5_k, 256, 176, EVEN_THEN_ODD),
}
NUMBERS = {name: number for number, name in enumerate(FORMATS)}  # compiled code takes no names
FIRST_QUANTIZED, FIRST_WITH_DEPTHS = NUMBERS["Q8_0"], NUMBERS["Q2_K"]
HALVES = np.arange(2**16, dtype=np.uint16).view("f2").astype("f4")  # every float16, by its bits
AHEAD = 1024  # how many bytes ahead the weights are prefetched


def each_format(code: Any, number: Any) -> Iterator[Format]:
    """Emit a switch over the formats: the code emitted for each runs only if `number` is its own."""
    for own, format in enumerate(FORMATS.values()):
        with code.if_then(code.icmp_signed("==", number, I64(own))):
            yield format


def read_block(format: Format, row: Memory, index: Any, halves: Any) -> Block:
    """Decode block `index` of a row, and prefetch later ones. `halves` is the address of `HALVES`."""
    block = row.skip(index, format.nbytes)
    for line in range(0, format.nbytes, 64):
        block.prefetch(AHEAD + line)

    def half(offset: int) -> Vector:
        bits = block.read(I16, 1, offset).widen(I64).sum()
        return Memory.at(row.code, halves).skip(bits, 4).read(F32, 1)

    return format.read(block, half)


@instructions(numba.void)
def reorder(code: Any, number: Any, rounded: Any, count: Any) -> None:
    """Put int16 activations in the order in which this format's reader gives the weights."""
    for format in each_format(code, number):
        with loop(code, count, 32) as index:
            group = Memory.at(code, rounded).skip(index, 64)
            group.write(group.read(I16, 32).pick(format.order))
