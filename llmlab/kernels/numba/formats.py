"""SIMD decoders for each format's blocks. `llmlab.quant` has the same layouts in numpy, with comments."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir

from llmlab.arrays import Floats
from llmlab.kernels.numba.compiling import F, address, helper, instructions
from llmlab.kernels.numba.vectors import F32, FEATURES, I8, I16, I32, I64, Memory, Vector, loop
from llmlab.quant.nonlinear import FP4_LEVELS, IQ4_LEVELS, MX_SCALES

Half: TypeAlias = Callable[..., Vector]  # reads the scale at an offset, as one float32


# Which weight of its group each lane holds, in the K formats. That is how they come out most cheaply.
EVEN_THEN_ODD = [*range(0, 32, 2), *range(1, 32, 2)]


class Block(NamedTuple):
    """A decoded block: weights = scales * levels - depths."""

    # In groups of 32: int16, or floats if there are no scales. Each is made only when it is needed.
    levels: Iterable[Vector]
    scales: Vector | None = None  # one for each group, or one for them all
    depths: Vector | None = None  # one for each group, or for each half of one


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
    high = block.read(I16, 2, 2).pick(weight // 16 for weight in range(32))
    low, own_bit = _nibbles(block, 6), [1 << weight % 16 for weight in range(32)]
    return Block([(high & own_bit).where_zero(low - 16, low)], half(0))


def q4_k(block: Memory, half: Half) -> Block:
    """A high nibble is left where it is, 16 times too large, and its scale makes up for that."""
    levels = (
        _bytes(block, 16 + 32 * (g // 2), is_last=g >= 6) & (15, 240)[g % 2] for g in range(8)
    )
    scales, depths = _scales_and_depths(block, half)
    return Block(levels, scales * ([1.0, 1 / 16] * 4), depths)


def q5_k(block: Memory, half: Half) -> Block:
    levels = (
        _split(_bits(block, 48 + 32 * (g // 2), 4 * (g % 2), 4) | _bits(block, 16, g, 1, to=4))
        for g in range(8)
    )
    return Block(levels, *_scales_and_depths(block, half))


def q6_k(block: Memory, half: Half) -> Block:
    pairs = block.read(I16, 8, 192)
    multipliers = (pairs << 8).join(pairs).signed_shift(8)

    def levels(group: int) -> Vector:
        part, place = divmod(group, 4)
        low = _bits(block, 64 * part + 32 * (place % 2), 4 * (place // 2), 4)
        high = _bits(block, 128 + 32 * part, 2 * place, 2, to=4)
        return (_split(low | high) - 32) * _of_each_half(multipliers, group)

    return Block(map(levels, range(8)), half(208))


def q2_k(block: Memory, half: Half) -> Block:
    pairs = block.read(I16, 8)
    multipliers = pairs.join(pairs >> 8) & 15
    levels = (
        (_bytes(block, 16 + 32 * (g // 4)) >> 2 * (g % 4) & 3) * _of_each_half(multipliers, g)
        for g in range(8)
    )
    return Block(levels, half(80), (block.read(I8, 16).widen(I32) >> 4).floats() * half(82))


def q3_k(block: Memory, half: Half) -> Block:
    packed = block.read(I8, 16, 94).widen(I16)  # its multipliers are bytes 2 to 13 of these
    halves = [*range(0, 16, 2), *range(1, 16, 2)]
    low = packed.pick(2 + n % 8 for n in halves) >> [4 * (n // 8) for n in halves]
    high = packed.pick(10 + n % 4 for n in halves) >> [2 * (n // 4) for n in halves]
    multipliers = ((low & 15) | (high & 3) << 4) - 32

    def levels(g: int) -> Vector:
        bits = _bits(block, 32 + 32 * (g // 4), 2 * (g % 4), 2) | _bits(block, 0, g, 1, to=2)
        return (_split(bits) - 4) * _of_each_half(multipliers, g)

    return Block(map(levels, range(8)), half(108))


def iq4_nl(block: Memory, half: Half) -> Block:
    return Block([_from_table(block, 2, IQ4_LEVELS)], half(0))


def iq4_xs(block: Memory, half: Half) -> Block:
    low = block.read(I8, 4, 4).pick(g // 2 for g in range(8)).widen(I32) >> [0, 4] * 4
    high = block.read(I16, 1, 2).widen(I32).pick([0] * 8) >> [2 * g for g in range(8)]
    scales = (((low & 15) | (high & 3) << 4) - 32).floats() * half(0)
    return Block((_from_table(block, 8 + 16 * g, IQ4_LEVELS) for g in range(8)), scales)


def mxfp4(block: Memory, half: Half) -> Block:
    return Block([_from_table(block, 1, FP4_LEVELS)], half(0, I8))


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
    """One for each lane, from those of the 8 groups' first halves and then of their second halves."""
    return multipliers.pick(group + 8 * (weight // 16) for weight in EVEN_THEN_ODD)


def _nibbles(block: Memory, offset: int) -> Vector:
    """16 bytes as 32 levels: the low nibbles, then the high ones."""
    packed = block.read(I8, 16, offset).widen(I16).pinned()
    return (packed & 15).join(packed >> 4)


def _bytes(block: Memory, offset: int, is_last: bool = False) -> Vector:
    """32 bytes, the even ones first, each in the low half of a lane. The caller masks the high half.

    A read that starts a byte later gives the odd ones for nothing, but must not pass the block's end.
    """
    even = block.read(I16, 16, offset)
    return even.join(even >> 8 if is_last else block.read(I16, 16, offset + 1))


def _bits(block: Memory, offset: int, first: int, count: int, to: int = 0) -> Vector:
    """Of each of 32 bytes, `count` bits from bit `first`, moved to bit `to`. A lane holds two bytes."""
    pairs = block.read(I16, 16, offset)
    moved = pairs >> (first - to) if first > to else pairs << (to - first)
    mask = (2**count - 1) << to
    return moved & (mask | mask << 8)


def _split(pairs: Vector) -> Vector:
    return (pairs & 255).join(pairs >> 8)


def _scales_and_depths(block: Memory, half: Half) -> tuple[Vector, Vector]:
    """For Q4_K and Q5_K, from sixteen 6-bit multipliers in 12 bytes. A lane works on four at once.

    Groups 0 to 3 have the low 6 bits of a byte. The others have a nibble, under those bytes' top 2 bits.
    """
    words, each = block.read(I32, 4, 4), 0x01010101
    low = (words.pick([0, 2, 1, 2]) >> [0, 0, 0, 4]) & [63 * each, 15 * each] * 2
    top = (words.pick([0, 0, 1, 1]) >> 2) & [0, 48 * each] * 2
    sixes = (low | top).view(I8, 16).widen(I32).floats()
    return sixes.pick(range(8)) * half(0), sixes.pick(range(8, 16)) * half(2)


class Format(NamedTuple):
    read: Callable[[Memory, Half], Block]
    weights: int  # in a block
    nbytes: int
    depths: int = 0  # in a block of 256


FORMATS = {
    "F32": Format(f32, 32, 128),
    "F16": Format(f16, 32, 64),
    "BF16": Format(bf16, 32, 64),
    "Q8_0": Format(q8_0, 32, 34),
    "Q4_0": Format(q4_0, 32, 18),
    "Q5_0": Format(q5_0, 32, 22),
    "IQ4_NL": Format(iq4_nl, 32, 18),
    "MXFP4": Format(mxfp4, 32, 17),
    "IQ4_XS": Format(iq4_xs, 256, 136),
    "Q3_K": Format(q3_k, 256, 110),
    "Q6_K": Format(q6_k, 256, 210),
    "Q2_K": Format(q2_k, 256, 84, depths=16),
    "Q4_K": Format(q4_k, 256, 144, depths=8),
    "Q5_K": Format(q5_k, 256, 176, depths=8),
}
NUMBERS = {name: number for number, name in enumerate(FORMATS)}  # compiled code takes no names
FIRST_QUANTIZED, FIRST_OF_256, FIRST_REORDERED = (NUMBERS[n] for n in ("Q8_0", "IQ4_XS", "Q3_K"))
DEPTHS = tuple(format.depths for format in FORMATS.values())
# Every float16, by its bits, and then MXFP4's scales, which are powers of two.
HALVES = np.r_[np.arange(2**16, dtype="u2").view("f2"), MX_SCALES]
AHEAD = {32: 768, 256: 3072}  # how many bytes ahead the weights are prefetched, by a block's size


def each_format(code: Any, number: Any) -> Iterator[Format]:
    """Emit a switch over the formats: the code emitted for each runs only if `number` is its own."""
    for own, format in enumerate(FORMATS.values()):
        with code.if_then(code.icmp_signed("==", number, I64(own))):
            yield format


def read_block(format: Format, row: Memory, index: Any, halves: Any) -> Block:
    """Decode block `index` of a row, and prefetch later ones. `halves` is the address of `HALVES`."""
    block = row.skip(index, format.nbytes)
    for line in range(0, format.nbytes, 64):
        block.prefetch(AHEAD[format.weights] + line)

    def half(offset: int, type: Any = I16) -> Vector:
        bits = block.read(type, 1, offset).widen(I64).sum()
        return (
            Memory.at(row.code, halves).skip(bits, 4).read(F32, 1, 0 if type is I16 else 4 * 2**16)
        )

    return format.read(block, half)


@instructions(numba.void)
def _even_then_odd(code: Any, rounded: Any, count: Any) -> None:
    with loop(code, count, 32) as index:
        group = Memory.at(code, rounded).skip(index, 64)
        group.write(group.read(I16, 32).pick(EVEN_THEN_ODD))


LARGEST = 2**14 - 1  # the largest rounded activation with which a block's sum still fits an int32


@helper
def round_token(format: int, x: Any, levels: Any, sums: Any) -> Any:
    """Quantize one token's activations to int16 `levels`, in the format's order, and give the scale.

    `sums` gets the sum of those that share each depth.
    """
    bits, top = x.view(np.int32), np.int32(0)
    for i in range(len(x)):  # without their sign, floats are in the same order as their bits
        top = max(top, np.int32(bits[i] & 0x7FFFFFFF))
    scale = np.int32(top).view(F) / F(LARGEST)
    inverse = F(1) / scale if scale > F(1e-30) else F(0)
    for i in range(len(x)):
        levels[i] = np.int32(np.rint(x[i] * inverse))
    span = len(x) // max(len(sums), 1)
    for n in range(len(sums)):
        total = np.int32(0)
        for start in range(n * span, (n + 1) * span, 16):
            for i in range(16):
                total = np.int32(total + levels[np.uint64(start + i)])
        sums[n] = total
    if format >= FIRST_REORDERED:
        _even_then_odd(address(levels), len(x))
    return scale
