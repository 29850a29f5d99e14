"""One short reader for each format. `llmlab.quant` has the same layouts in numpy, with comments."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from llmlab.fast.vectors import BIT, F32, I8, I16, I32, I64, Memory, Vector

Half: TypeAlias = Callable[[int], Vector]  # reads the float16 at an offset, as one float32


class Block(NamedTuple):
    """weights = scale * (levels - middle) - depths"""

    levels: list[Vector]  # in groups of 32: int16, or floats if there is no scale
    scale: Vector | None = None
    depths: Vector | None = None  # one for each group
    middle: int = 0
    order: Sequence[int] = range(32)  # which weight of its group each lane holds

    def plain(self) -> "Block":
        """The same weights, in order and with no middle."""
        lanes = [self.order.index(weight) for weight in range(32)]
        levels = [group.pick(lanes) - self.middle for group in self.levels]
        return Block(levels, self.scale, self.depths)


def f32(block: Memory, half: Half) -> Block:
    return Block([block.read(F32, 32)])


def bf16(block: Memory, half: Half) -> Block:
    """The upper half of a float32."""
    return Block([(block.read(I16, 32).widen(I32) << 16).view(F32)])


def f16(block: Memory, half: Half) -> Block:
    """By moving bits, since not every processor has an instruction for it."""
    bits = block.read(I16, 32).widen(I32)
    size = bits & 0x7FFF
    usual = (size << 13) + ((127 - 15) << 23)  # the exponent's bias changes from 15 to 127
    usual = ((bits & 0x7C00) - 0x7C00).where_zero(usual | 0x7F800000, usual)  # infinity and NaN
    tiny = (size.floats() * 2.0**-24).view(I32)  # these have no exponent
    return Block([((bits & 0x7C00).where_zero(tiny, usual) | (bits & 0x8000) << 16).view(F32)])


def q8_0(block: Memory, half: Half) -> Block:
    return Block([block.read(I8, 32, 2).widen(I16, signed=True)], half(0))


def q4_0(block: Memory, half: Half) -> Block:
    """Four copies of the bytes, each shifted its own way, put a level in every lane at once."""
    shifts = [shift for shift in (0, 4, 8, 12) for _ in range(8)]
    order = [first + 2 * lane for first in (0, 16, 1, 17) for lane in range(8)]
    levels = block.read(I16, 8, 2).pick([*range(8)] * 4) >> shifts & 15
    return Block([levels], half(0), middle=8, order=order)


def q5_0(block: Memory, half: Half) -> Block:
    high, low = block.read(I32, 1, 2).view(BIT, 32).widen(I16), block.read(I8, 16, 6)
    nibbles = low.join(low).widen(I16) >> [0] * 16 + [4] * 16 & 15
    return Block([nibbles | high << 4], half(0), middle=16)


def q4_k(block: Memory, half: Half) -> Block:
    runs = [_bytes(block, 16 + 32 * run) for run in range(4)]
    return _with_depths(block, half, [run >> shift & 15 for run in runs for shift in (0, 4)])


def q5_k(block: Memory, half: Half) -> Block:
    high, runs = _bytes(block, 16), [_bytes(block, 48 + 32 * run) for run in range(4)]
    levels = [runs[g // 2] >> 4 * (g % 2) & 15 | (high >> g & 1) << 4 for g in range(8)]
    return _with_depths(block, half, levels)


def q6_k(block: Memory, half: Half) -> Block:
    multipliers, levels = block.read(I8, 16, 192).widen(I16, signed=True), []
    for group in range(8):
        part, place = divmod(group, 4)
        low = _bytes(block, 64 * part + 32 * (place % 2)) >> 4 * (place // 2) & 15
        high = _bytes(block, 128 + 32 * part) >> 2 * place & 3
        levels.append(
            ((low | high << 4) - 32) * multipliers.pick([2 * group] * 16 + [2 * group + 1] * 16)
        )
    return Block(levels, half(208))


def _bytes(block: Memory, offset: int, count: int = 32) -> Vector:
    return block.read(I8, count, offset).widen(I16)


def _with_depths(block: Memory, half: Half, levels: list[Vector]) -> Block:
    """Twelve bytes hold eight multipliers of six bits for the scale, and eight for the depth."""
    packed = _bytes(block, 4, 16)
    low = packed.pick([0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 8, 9, 10, 11])
    low = low >> [0] * 12 + [4] * 4 & ([63] * 4 + [15] * 4) * 2
    high = packed.pick([0, 1, 2, 3] * 2 + [4, 5, 6, 7] * 2) >> 2 & ([0] * 4 + [48] * 4) * 2
    sixes = low | high
    depths = sixes.pick(range(8, 16)).widen(I32).floats() * half(2)
    # The two minus signs cancel. LLVM finds the one-step `pair_products` only for signed levels.
    multipliers = sixes * -1
    return Block(
        [level * multipliers.pick([g]) for g, level in enumerate(levels)], half(0) * -1, depths
    )


class Format(NamedTuple):
    read: Callable[[Memory, Half], Block]
    weights: int  # in a block
    nbytes: int


FORMATS = {
    "F32": Format(f32, 32, 128),
    "F16": Format(f16, 32, 64),
    "BF16": Format(bf16, 32, 64),
    "Q8_0": Format(q8_0, 32, 34),
    "Q4_0": Format(q4_0, 32, 18),
    "Q5_0": Format(q5_0, 32, 22),
    "Q4_K": Format(q4_k, 256, 144),
    "Q5_K": Format(q5_k, 256, 176),
    "Q6_K": Format(q6_k, 256, 210),
}
NUMBERS = {name: number for number, name in enumerate(FORMATS)}  # compiled code takes no names
FIRST_QUANTIZED = NUMBERS["Q8_0"]
HALVES = np.arange(2**16, dtype=np.uint16).view("f2").astype("f4")  # every float16, by its bits
AHEAD = 1024  # bytes. Memory is slow to answer, so weights are asked for this long before their use


def each_format(code: Any, number: Any) -> Iterator[Format]:
    """What is written for each one runs only if `number` is that format's."""
    for own, format in enumerate(FORMATS.values()):
        with code.if_then(code.icmp_signed("==", number, I64(own))):
            yield format


def read_block(format: Format, row: Memory, index: Any, halves: Any) -> Block:
    """`halves` is the address of `HALVES`."""
    block = row.skip(index, format.nbytes)
    for line in range(0, format.nbytes, 64):
        block.prefetch(AHEAD + line)

    def half(offset: int) -> Vector:
        bits = block.read(I16, 1, offset).widen(I64).sum()
        return Memory.at(row.code, halves).skip(bits, 4).read(F32, 1)

    return format.read(block, half)
