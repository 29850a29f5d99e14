"""What every storage format has in common, and how small numbers are packed into bytes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llmlab.arrays import Bools, Bytes, Floats, Ints

Blocks: TypeAlias = NDArray[Any]  # [blocks], of a format's structured dtype


class Scaled(NamedTuple):
    """A decoded block, in the form that all formats share: weight = scale * level + offset.

    A block is divided into equal groups, and the weights of a group share a scale and an offset.
    """

    levels: NDArray[Any]  # [blocks, block size]
    scales: Floats | None = None  # [blocks, groups]
    offsets: Floats | None = None  # [blocks, groups]

    def weights(self) -> Floats:
        weights = self.levels.astype(np.float32, order="C")
        if self.scales is not None:
            groups = weights.reshape(*self.scales.shape, -1)  # a view of the same memory
            groups *= self.scales[..., None]
            if self.offsets is not None:
                groups += self.offsets[..., None]
        return weights


@dataclass(frozen=True)
class Format:
    """A storage format: rows are stored as blocks of `block_size` weights, each laid out as `layout`."""

    name: str
    id: int  # the number that stands for it in a GGUF file
    block_size: int
    layout: np.dtype[Any] = field(repr=False)
    decode: Callable[[Blocks], Scaled] = field(repr=False)
    encode: Callable[[Floats], Blocks] | None = field(default=None, repr=False)

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.layout.itemsize / self.block_size

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.layout.itemsize


def pack_blocks(layout: np.dtype[Any], **fields: NDArray[Any]) -> Blocks:
    """Blocks of `layout`, from one [blocks, ...] array for each of its fields."""
    blocks = np.empty(len(next(iter(fields.values()))), layout)
    for name, values in fields.items():
        blocks[name] = values.reshape(blocks[name].shape)
    return blocks


def column(blocks: Blocks, name: str) -> Floats:
    """Read a field that has one value for each block, as float32 [blocks, 1]."""
    return blocks[name].astype(np.float32)[:, None]


def unpack(packed: Bytes, bits: int, run: int) -> Bytes:
    """Unpack numbers of `bits` bits each: [blocks, bytes] -> [blocks, numbers].

    GGUF rarely puts neighbours in one byte. `run` bytes hold `run` numbers in their lowest bits, the
    next `run` in the bits above, and so on, because SIMD unpacks that with one shift and one mask.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = packed.reshape(len(packed), -1, 1, run)  # [blocks, runs of bytes, 1, run]
    numbers: Bytes = (runs >> shifts) & np.uint8(2**bits - 1)
    return numbers.reshape(len(packed), -1)


def pack(numbers: Ints | Floats | Bools, bits: int, run: int) -> Bytes:
    """The reverse of `unpack`. Only the lowest `bits` bits of each number are kept."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    lowest = numbers.astype(np.uint8) & np.uint8(2**bits - 1)
    runs = lowest.reshape(len(numbers), -1, len(shifts), run)
    packed: Bytes = np.bitwise_or.reduce(runs << shifts, axis=2)
    return packed.reshape(len(numbers), -1)


def split_words(words: Ints, bits: int, count: int) -> Ints:
    """Split each word into `count` bit fields, lowest first: [..., words] -> [..., words * count]."""
    shifts = (bits * np.arange(count)).astype(words.dtype)
    return ((words[..., None] >> shifts) & (2**bits - 1)).reshape(*words.shape[:-1], -1)


def join_words(fields: Ints, bits: int, count: int) -> Ints:
    """The reverse of `split_words`."""
    grouped = fields.astype(np.int64).reshape(*fields.shape[:-1], -1, count) & (2**bits - 1)
    return (grouped << bits * np.arange(count)).sum(axis=-1)
