"""One block taken apart: its bytes, the scales that they hold, and the weights that come out."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from llmlab.arrays import Bools, Bytes, Floats
from llmlab.quant.format import Format, Scaled


@dataclass(frozen=True, eq=False)
class Block:
    format: Format
    data: bytes
    before: Floats | None  # the weights that it was made from, if they are known

    @property
    def fields(self) -> dict[str, bytes]:
        """The bytes of each field of the block, by name."""
        record = np.frombuffer(self.data, self.format.layout)
        return {name: record[name].tobytes() for name in self.format.layout.names or ()}

    @property
    def scaled(self) -> Scaled:
        return self.format.decode(np.frombuffer(self.data, self.format.layout))

    @property
    def after(self) -> Floats:
        return self.scaled.weights()[0]

    @property
    def multipliers(self) -> dict[str, list[float]]:
        """Each group's multiplier of the block's "scale" and "depth". Empty if the format has none."""
        names, unit = self.format.layout.names or (), _decoded(self.format, self._bytes[None])
        if "scale" not in names or unit.scales is None or unit.scales.size == 1:
            return {}
        depths = (
            {"depth": -unit.offsets[0]} if "depth" in names and unit.offsets is not None else {}
        )
        return {
            name: (row + 0).tolist() for name, row in {"scale": unit.scales[0], **depths}.items()
        }

    def level_bits(self, weight: int) -> list[int]:
        """The bits that make one weight's level. Bit 8 * n is the lowest of byte n."""
        return np.flatnonzero(_wiring(self.format)[0][:, weight]).tolist()

    def multiplier_bits(self, weight: int) -> list[int]:
        """The bits that make the multipliers of one weight's group."""
        groups = _wiring(self.format)[1]
        return np.flatnonzero(
            groups[:, weight * groups.shape[1] // self.format.block_size]
        ).tolist()

    def nibble_owners(self) -> dict[int, int]:
        """For each nibble that holds the bits of just one weight, that weight."""
        nibbles = _wiring(self.format)[0].reshape(-1, 4, self.format.block_size).max(axis=1)
        return {n: int(row.argmax()) for n, row in enumerate(nibbles) if row.sum() == 1}

    def stored_number(self, weight: int) -> int | None:
        """The integer that a weight's bits spell. None unless its level is that minus a constant."""
        bits = self.level_bits(weight)
        is_set = np.unpackbits(self._bytes, bitorder="little")[bits].astype(bool)
        flipped = _decoded(self.format, _flips(self._bytes)[bits]).levels[:, weight].astype(float)
        worth = (flipped - self.scaled.levels[0, weight]) * np.where(is_set, -1, 1)
        is_binary = sorted(abs(worth)) == [2**place for place in range(len(bits))]
        is_table = self.format.name.startswith(("IQ", "TQ")) or self.format.name.endswith("FP4")
        return int(worth[is_set].sum()) if is_binary and not is_table else None

    @property
    def _bytes(self) -> Bytes:
        return np.frombuffer(self.data, np.uint8)


@cache
def _wiring(format: Format) -> tuple[Bools, Bools]:
    """Which bits affect which levels [bits, weights], and which multipliers [bits, groups].

    It flips each bit and sees what the decoder changes, so that no layout is written down twice.
    """
    levels, groups = [], []
    for data in np.random.default_rng(0).integers(0, 256, (16, format.layout.itemsize), np.uint8):
        plain, flipped = _decoded(format, data[None]), _decoded(format, _flips(data))
        levels.append(flipped.levels != plain.levels)
        pairs = [(flipped.scales, plain.scales), (flipped.offsets, plain.offsets)]
        moved = [abs(a - b) > 0 for a, b in pairs if a is not None and b is not None]
        groups.append(np.any(moved, axis=0))
    return np.any(levels, axis=0), np.any(groups, axis=0)


def _flips(data: Bytes) -> Bytes:
    """[bytes] -> [bits, bytes]: a copy for each bit, with that bit flipped."""
    return data ^ np.packbits(np.eye(8 * len(data), dtype=bool), axis=1, bitorder="little")


def _decoded(format: Format, data: Bytes) -> Scaled:
    """Decode with the block's scale, depth and offset set to 1, so that only the multipliers remain."""
    blocks = data.copy().view(format.layout)[:, 0]
    for name in {"scale", "depth", "offset"} & set(format.layout.names or ()):
        blocks[name] = 1
    with np.errstate(invalid="ignore", over="ignore"):
        return format.decode(blocks)
