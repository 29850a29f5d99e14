"""The input of one forward pass: new tokens, for one or more sequences."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TypeAlias, TypeGuard

import numpy as np

from llmlab.arrays import Bools, Floats, Ints, result_of
from llmlab.cache.kv import KVCache
from llmlab.images.tiling import ImageId
from llmlab.kernels import NUMPY, Kernels
from llmlab.kernels.numpy.rope import CosSin


@dataclass(frozen=True)
class Hook:
    """A function from one sequence's activations to the array that the model goes on with."""

    function: Callable[..., Floats]
    takes_positions: bool = False
    only_reads: bool = False

    def __call__(self, name: str, x: Floats, positions: Ints) -> Floats:
        more = {"positions": positions} if self.takes_positions else {}
        return result_of(f"The hook on {name}", self.function(x.copy(), **more), x.shape)


Hooks: TypeAlias = Mapping[str, Hook]  # by name, such as "blk.3.residual"


def sees_ahead(id: int) -> TypeGuard[ImageId]:
    return isinstance(id, ImageId) and id.tiling.kind == "gemma3"


@dataclass(frozen=True)
class Chunk:
    """One sequence's share of a batch: the tokens that follow those in its cache."""

    cache: KVCache
    ids: Sequence[int]
    hooks: Hooks = field(default_factory=dict)

    @property
    def positions(self) -> Ints:
        return len(self.cache) + np.arange(len(self.ids))

    @cached_property
    def images(self) -> dict[int, ImageId]:
        """Its rows that stand for part of a picture."""
        return {row: id for row, id in enumerate(self.ids) if isinstance(id, ImageId)}

    def within_tiles(self, keys: int) -> Bools | None:
        """[tokens, keys]: in Gemma 3, each part of a picture sees all the others, later ones too."""
        if not (self.images and any(map(sees_ahead, self.images.values()))):
            return None
        mask, first = np.zeros((len(self.ids), keys), bool), keys - len(self.ids)
        for row, id in self.images.items():
            start = first + row - id.cell
            mask[row, max(start, 0) : start + id.tiling.positions] = True
        return mask

    def hook(self, name: str, x: Floats) -> Floats:
        if name not in self.hooks:
            return x
        # These count every token so far, with any that a context shift has thrown out.
        return self.hooks[name](name, x, self.positions + len(self.cache.gap))


class Batch:
    """All that a layer needs to know, beyond its weights and its input.

    The chunks' tokens are stacked as the rows of one array, so that they share each matmul.
    """

    def __init__(self, chunks: Sequence[Chunk], kernels: Kernels) -> None:
        self.chunks, self.kernels = chunks, kernels
        starts = accumulate((len(chunk.ids) for chunk in chunks), initial=0)
        self.rows = [slice(*ends) for ends in pairwise(starts)]  # each chunk's rows
        self.cos_sin: dict[object, CosSin] = {}  # by RoPE, so that layers work them out once
        self.layer_inputs: Floats | None = None  # Gemma 4's embedding for each layer
        self.layer = 0  # the one that is running
        self._hooked = [(c, rows) for c, rows in zip(chunks, self.rows, strict=True) if c.hooks]

    @property
    def ids(self) -> Ints:
        return np.concatenate([chunk.ids for chunk in self.chunks])

    @property
    def positions(self) -> Ints:
        return np.concatenate([chunk.positions for chunk in self.chunks])

    def hook(self, name: str, x: Floats) -> Floats:
        """Let each sequence's hook of this name read its rows of `x`, or replace them."""
        if not self._hooked:
            return x
        name = name if name == "embedding" else f"blk.{self.layer}.{name}"
        if hooked := [(chunk, rows) for chunk, rows in self._hooked if name in chunk.hooks]:
            x = x.copy()
        for chunk, rows in hooked:
            x[rows] = chunk.hook(name, x[rows])
        return x


# For calling a layer by hand, on numpy kernels. Attention needs a real batch, with its caches.
NO_CHUNKS = Batch((), NUMPY)
