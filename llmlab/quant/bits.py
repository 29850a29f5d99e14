"""Several small numbers in one byte.

GGUF rarely puts neighbours together. A run of bytes holds one run of numbers in its lowest bits,
the next run in the bits above, and so on, because a processor unpacks that with one shift and mask.
"""

import numpy as np

from llmlab.arrays import Bools, Bytes, Floats, Ints


def unpack(packed: Bytes, bits: int, run: int) -> Bytes:
    """[blocks, bytes] -> [blocks, numbers], for numbers of `bits` bits in runs of `run`."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = packed.reshape(len(packed), -1, 1, run)  # [blocks, runs of bytes, 1, run]
    numbers: Bytes = (runs >> shifts) & np.uint8(2**bits - 1)
    return numbers.reshape(len(packed), -1)


def pack(numbers: Ints | Floats | Bools, bits: int, run: int) -> Bytes:
    """The reverse of `unpack`. Only the lowest `bits` bits of each number are kept."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = numbers.astype(np.uint8).reshape(len(numbers), -1, len(shifts), run) & np.uint8(
        2**bits - 1
    )
    packed: Bytes = np.bitwise_or.reduce(runs << shifts, axis=2)
    return packed.reshape(len(numbers), -1)


def split_words(words: Ints, bits: int, count: int) -> Ints:
    """[..., words] -> [..., words * count]: the `count` lowest fields of each, lowest first."""
    shifts = (bits * np.arange(count)).astype(words.dtype)
    return ((words[..., None] >> shifts) & (2**bits - 1)).reshape(*words.shape[:-1], -1)


def join_words(fields: Ints, bits: int, count: int) -> Ints:
    """The reverse of `split_words`."""
    grouped = fields.astype(np.int64).reshape(*fields.shape[:-1], -1, count) & (2**bits - 1)
    return (grouped << bits * np.arange(count)).sum(axis=-1)
