"""What goes through the decoder in one pass: new tokens for one or more sequences."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.cache.kv import KVCache
from llmlab.ops.kernels import Kernels
from llmlab.ops.rope import Turns
from llmlab.transformer.positions import Rope

Tap: TypeAlias = Callable[[str, Floats], None]  # is shown each activation, with its name


def no_tap(name: str, array: Floats) -> None:
    pass


@dataclass(frozen=True)
class Feed:
    """New tokens that follow those in `cache`."""

    cache: KVCache
    ids: Sequence[int]
    logit_rows: int = 1  # how many of the last tokens need logits; they are costly

    @property
    def positions(self) -> Ints:
        return len(self.cache) + np.arange(len(self.ids))


@dataclass
class Batch:
    """All that a part of the decoder needs to know, beyond its weights and its input.

    The feeds' tokens are stacked as the rows of one array, so that they share each matmul.
    """

    feeds: Sequence[Feed]
    kernels: Kernels
    tap: Tap = no_tap
    shows_attention: Container[int] = ()  # for these layers; the weights cost extra to make whole
    layer: int = 0  # the one that is running
    _turns: dict[Rope, Turns] = field(default_factory=dict)

    @property
    def ids(self) -> Ints:
        return np.concatenate([feed.ids for feed in self.feeds])

    @property
    def positions(self) -> Ints:
        return np.concatenate([feed.positions for feed in self.feeds])

    def turns(self, rope: Rope) -> Turns:
        """A row for each token. The layers that share a RoPE share this."""
        if rope not in self._turns:
            rows = [rope.turns(feed.positions, feed.cache.limit) for feed in self.feeds]
            self._turns[rope] = np.concatenate(rows)
        return self._turns[rope]

    def show(self, **arrays: Floats) -> None:
        if self.tap is not no_tap:
            for name, array in arrays.items():
                self.tap(f"blk.{self.layer}.{name}", array)

    @cached_property
    def sequences(self) -> list[tuple[Feed, slice]]:
        """Each feed, with the rows that hold its tokens."""
        ends = accumulate(len(feed.ids) for feed in self.feeds)
        return [
            (feed, slice(end - len(feed.ids), end))
            for feed, end in zip(self.feeds, ends, strict=True)
        ]


Part: TypeAlias = Callable[[Floats, Batch], Floats]  # [tokens, inputs] -> [tokens, outputs]
