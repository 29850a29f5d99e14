"""What goes through the decoder in one pass: new tokens for one or more sequences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from llmlab.arrays import Floats
from llmlab.cache.kv import KVCache
from llmlab.ops.kernels import Kernels
from llmlab.ops.rope import Turns

Tap: TypeAlias = Callable[[str, Floats], None]  # is shown each activation, with its name


def no_tap(name: str, array: Floats) -> None:
    pass


@dataclass(frozen=True)
class Feed:
    """New tokens that follow those in `cache`."""

    cache: KVCache
    ids: Sequence[int]
    logit_rows: int = 1  # how many of the last tokens need logits; they are costly


@dataclass(frozen=True)
class Batch:
    """All that a part of the decoder needs to know, beyond its weights and its input.

    The feeds' tokens are stacked as the rows of one array, so that they share each matmul.
    """

    feeds: Sequence[Feed]
    turns: Turns  # for RoPE, a row for each token
    kernels: Kernels
    tap: Tap
    layer: int = 0

    def at(self, layer: int) -> "Batch":
        return replace(self, layer=layer)

    def show(self, name: str, array: Floats) -> Floats:
        self.tap(f"blk.{self.layer}.{name}", array)
        return array

    def sequences(self) -> Iterator[tuple[Feed, slice]]:
        """Each feed, with the rows that hold its tokens."""
        start = 0
        for feed in self.feeds:
            yield feed, slice(start, start + len(feed.ids))
            start += len(feed.ids)


Part: TypeAlias = Callable[[Floats, Batch], Floats]  # [tokens, inputs] -> [tokens, outputs]
