"""What a layer remembers of the tokens before. That decides a cache's size, and how far it can go back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class KVMemory:
    """Attention keeps a key and a value for each token. Any token can be taken off the end again."""

    kv_heads: int
    key_dim: int
    value_dim: int  # 0 if the values are a part of the keys, as in latent attention
    window: int | None = None  # it reads only this many recent tokens, so older ones are dropped
    source: int | None = None  # the earlier layer whose cache it reads, if it has none of its own

    def __repr__(self) -> str:
        given = (f"{name}={size}" for name, size in vars(self).items() if size is not None)
        return f"KVMemory({', '.join(given)})"


@dataclass(frozen=True)
class StateMemory:
    """A recurrent layer blends every token into a state of fixed size. None can be taken out again."""

    recent: tuple[int, int]  # [tokens, channels]: the last few inputs of its convolution
    matrix: tuple[int, int, int] = (0, 0, 0)  # [heads, key_dim, value_dim]

    @property
    def nbytes(self) -> int:
        return 4 * (math.prod(self.recent) + math.prod(self.matrix))  # always float32


Memory: TypeAlias = KVMemory | StateMemory | None  # None for a layer that is only feed-forward


def own_caches(memory: Sequence[Memory]) -> dict[int, KVMemory]:
    """The layers that store keys and values, by index."""
    return {n: m for n, m in enumerate(memory) if isinstance(m, KVMemory) and m.source is None}


def states(memory: Sequence[Memory]) -> dict[int, StateMemory]:
    return {n: m for n, m in enumerate(memory) if isinstance(m, StateMemory)}


def window_of(memory: Sequence[Memory]) -> int:
    """The model's sliding window, or 0 if no layer has one."""
    return max((m.window or 0 for m in own_caches(memory).values()), default=0)


def padded(cells: int) -> int:
    """llama.cpp allocates cache cells 256 at a time."""
    return -(-cells // 256) * 256


def window_cells(window: int, n_ubatch: int = 512) -> int:
    """How many tokens a windowed layer holds: its window, and a batch more."""
    return padded(window + n_ubatch)


@dataclass(frozen=True)
class Holding:
    """What one kind of layer holds of a sequence, for drawing."""

    kind: str  # "attention", "windowed", "shared" or "recurrent"
    layers: tuple[int, ...]
    start: int  # it has an entry for each token from here
    end: int  # to here. For a state, the two are the same
    checkpoints: tuple[int, ...] = ()


def kind_of(memory: Memory) -> str | None:
    if not isinstance(memory, KVMemory):
        return "recurrent" if memory else None
    return "shared" if memory.source is not None else "windowed" if memory.window else "attention"
