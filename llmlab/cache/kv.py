"""The KV cache: what the layers remember of one sequence, so that no token is evaluated twice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from llmlab.arrays import Bytes, Floats, Ints
from llmlab.cache.buffer import Buffer, plain_type, split_type
from llmlab.cache.checkpoints import OWN_RULE, CheckpointRule, resume_at
from llmlab.cache.memory import (
    Holding,
    Memory,
    kind_of,
    own_caches,
    states,
    window_cells,
    window_of,
)

Stored: TypeAlias = dict[str, Bytes]  # rows of bytes by name, such as "blk.3.keys"


class State(NamedTuple):
    """What a recurrent layer has after some token. It is replaced, and never changed in place."""

    recent: Floats  # [tokens, channels]
    matrix: Floats  # [heads, key_dim, value_dim]


class KVCache:
    """The keys and values, or the state, of every layer, for the tokens in `ids`.

    A forward pass writes past the end, layer by layer, and calls `commit` last. If it is
    interrupted, the cache is just as it was.
    """

    def __init__(
        self,
        memory: Sequence[Memory],
        limit: int,
        type: str = "F32",
        rule: CheckpointRule = OWN_RULE,
    ) -> None:
        self.ids: list[int] = []  # every token that has gone in
        self.gap = range(0)  # those of them that context shifts have since thrown out
        self._cuts: tuple[tuple[int, int, int], ...] = ()  # see `cuts`
        self._left: Ints = np.arange(0)  # the positions that the last one left
        self.memory, self.type, self.rule = memory, plain_type(type), rule
        self.limit = limit  # it grows as it fills, up to this many positions
        key_type, value_type = split_type(type)
        self._layers = {
            layer: (
                Buffer(m.kv_heads, m.key_dim, key_type, limit),
                Buffer(m.kv_heads, m.value_dim, value_type, limit),
            )
            for layer, m in own_caches(memory).items()
        }
        self._recurrent, self._window = states(memory), window_of(memory)
        self._windowed = {layer for layer, m in own_caches(memory).items() if m.window}
        self._oldest = 0  # the first position that windowed layers still hold
        # These two go by the number of ids, and any entry past the present number is out of date.
        self._states: dict[int, dict[int, State]] = {}
        self._checkpoints: dict[int, Stored] = {}
        self._planned: list[int] = []  # where the next checkpoints are due
        self._new_states: dict[int, State] = {}

    def __len__(self) -> int:
        return len(self.ids) - len(self.gap)

    @property
    def cuts(self) -> tuple[tuple[int, int, int], ...]:
        """For each context shift: how many ids had gone in, how many stayed, and how many then went."""
        return self._cuts if self.gap else ()

    @property
    def positions(self) -> Ints:
        """For each entry, its token's index in `ids`."""
        if not self.gap:
            return np.arange(len(self.ids))
        return np.concatenate([self._left, np.arange(self._cuts[-1][0], len(self.ids))])[
            : len(self)
        ]

    # A forward pass

    def append(self, layer: int, keys: Floats, values: Floats) -> tuple[Floats, Floats]:
        """Take [new tokens, kv heads, dim], and give what `read` gives."""
        key_buffer, value_buffer = self._layers[layer]
        start, oldest = len(self), self.oldest(layer)
        key_buffer.write(start, keys, oldest)
        value_buffer.write(start, values, oldest)
        return self.read(layer, len(keys))

    def read(self, layer: int, new_tokens: int) -> tuple[Floats, Floats]:
        """The keys and values that the new tokens can see, their own included: [kv heads, tokens, dim]."""
        (keys, values), start, end = self._layers[layer], 0, len(self) + new_tokens
        if layer in self._windowed:
            start = max(self.oldest(layer), len(self) + 1 - self._window)
        return keys.read(start, end).swapaxes(0, 1), values.read(start, end).swapaxes(0, 1)

    def addresses(self, new_tokens: int) -> list[int]:
        """Where each layer's keys and values start, with room for more, for a kernel that writes them."""
        start, end = len(self), len(self) + new_tokens
        return [buffer.make_room(start, end) for pair in self._layers.values() for buffer in pair]

    def state(self, layer: int) -> State:
        if self.ids:
            return self._states[len(self.ids)][layer]
        memory = self._recurrent[layer]
        return State(np.zeros(memory.recent, np.float32), np.zeros(memory.matrix, np.float32))

    def set_state(self, layer: int, state: State) -> None:
        self._new_states[layer] = state

    def commit(self, ids: Sequence[int]) -> None:
        if not (self._recurrent or self._windowed):
            self.ids.extend(ids)
            return
        self._drop_outdated()
        if len(self.ids) in self._planned and not self.gap:
            newest = [*self._checkpoints.items(), (len(self.ids), self._checkpoint())]
            self._checkpoints = dict(newest[-self.rule.most :])
        end = len(self.ids) + len(ids)
        self._states[end] = dict(self._new_states)
        self.ids.extend(ids)
        self._states = {end: self._states[end]}
        if self._windowed:
            self._oldest = max(self._oldest, len(self) - window_cells(self._window))

    # Going back

    def oldest(self, layer: int) -> int:
        """The first position that this layer still holds."""
        return self._oldest if layer in self._windowed and self.ids else 0

    @property
    def earliest(self) -> int:
        """The fewest ids that it can be cut down to, without a checkpoint."""
        if self._recurrent or not self.ids:
            return len(self.ids)
        return self._oldest + self._window - 1 + len(self.gap) if self._oldest else 0

    @property
    def checkpoints(self) -> tuple[int, ...]:
        """How many ids it had at each."""
        return tuple(n for n in self._checkpoints if n <= len(self.ids))

    @property
    def exact_ids(self) -> list[int]:
        """The ids that a later prompt may reuse: all of them, or those before a context shift."""
        return self.ids[: self.reusable(self.gap.start)] if self.gap else list(self.ids)

    def reusable(self, count: int) -> int:
        """How many ids `keep(count)` would leave. Cutting into a shift's gap forgets the whole gap."""
        count = min(count, self.gap.start if count < self.gap.stop else len(self.ids))
        return resume_at(count, self.earliest, self.checkpoints)

    def keep(self, count: int) -> None:
        """Forget all but the first `count` ids, or more if some layer cannot go back to just there."""
        if count >= len(self.ids):
            return
        count = self.reusable(count)
        if count < self.earliest and count:  # from a checkpoint
            ids, self.ids = self.ids[:count], []  # true even if the copying is interrupted
            self._restore(count, self._checkpoints[count])
            self.ids = ids
        elif count < self.gap.stop:
            self.ids, self.gap = self.ids[:count], range(0)
        else:
            del self.ids[count:]

    def plan_checkpoints(self, prompt_length: int) -> None:
        """Decide where to take checkpoints while the rest of a prompt is read."""
        is_needed = self._recurrent or (self._window and self.limit > window_cells(self._window))
        places = self.rule.places(len(self.ids), prompt_length, max(self.checkpoints, default=0))
        self._planned = list(places) if is_needed else []

    @property
    def before_checkpoint(self) -> int:
        """How many more tokens may go in before the next checkpoint is due."""
        return min((n for n in self._planned if n > len(self.ids)), default=2**62) - len(self.ids)

    def shift(self, keep: int, discard: int, rotate_back: Callable[[int, Floats], Floats]) -> None:
        """Throw out `discard` entries after the first `keep`, and slide the rest down.

        `rotate_back(layer, keys)` gives keys the RoPE of their new positions. But what they learnt
        from the discarded tokens stays in them, as it does in a recurrent state. So from here on the
        cache is only approximate.
        """
        ids, end, oldest = self.ids, len(self), self._oldest
        exact = min(keep, self.gap.start) if self.gap else keep
        gap, cuts = (
            range(exact, exact + len(self.gap) + discard),
            (*self.cuts, (len(ids), keep, discard)),
        )
        left = np.delete(self.positions, np.s_[keep : keep + discard])
        # This is true even if the move is interrupted.
        self.ids, self.gap, self._checkpoints = [] if self.earliest else ids[:exact], range(0), {}
        for layer, (keys, values) in self._layers.items():
            first = oldest if layer in self._windowed else 0
            start = max(keep + discard, first)
            moved_keys = rotate_back(layer, keys.read(start, end))
            moved_values = values.rows(start, end).copy()
            if first > keep:  # it has dropped the tokens that were to stay
                keys.load(start - discard, keys.rows(start, end).copy())
                values.load(start - discard, moved_values)
            keys.write(start - discard, moved_keys)
            values.rows(start - discard, end - discard)[:] = moved_values
        self._oldest = max(keep, oldest - discard) if oldest > keep else oldest
        self._cuts, self._left = cuts, left
        self.ids, self.gap = ids, gap

    # Copying

    def fork(self) -> "KVCache":
        """A copy, from which another continuation can go on."""
        other = KVCache(self.memory, self.limit, self.type, self.rule)
        if ids := self.exact_ids:
            other.fill(ids, self.stored())
        return other

    def stored(self) -> Stored:
        """The bytes of all that is exact, checkpoints included."""
        count = len(self.exact_ids)
        stored = self._state_bytes() if count else {}
        stored |= {name: b.rows(self.oldest(layer), count) for name, layer, b in self._buffers()}
        for n in self.checkpoints:
            stored |= {f"at.{n}.{name}": rows for name, rows in self._checkpoints[n].items()}
        return stored

    def fill(self, ids: Sequence[int], stored: Mapping[str, Bytes]) -> None:
        """Replace everything with a copy of what another cache of this shape and type had."""
        self.keep(0)
        self._checkpoints, self._planned = {}, []
        for name, rows in stored.items():
            if name.startswith("at."):
                _, place, part = name.split(".", 2)
                self._checkpoints.setdefault(int(place), {})[part] = rows.copy()
        self._restore(len(ids), stored)
        self.ids = list(ids)

    def layout(self, checkpoints: Sequence[int]) -> dict[str, tuple[str, int]]:
        """The type and row width of each part of `stored()`, in a cache with these checkpoints."""
        fixed = {
            f"blk.{layer}.{part}": ("F32", shape[-1])
            for layer, memory in self._recurrent.items()
            for part, shape in zip(State._fields, (memory.recent, memory.matrix), strict=True)
        }
        whole = fixed | {name: (b.type, b.width) for name, _, b in self._buffers()}
        saved = [*fixed, *(name for name, layer, _ in self._buffers() if layer in self._windowed)]
        return whole | {f"at.{n}.{name}": whole[name] for n in checkpoints for name in saved}

    @property
    def holdings(self) -> tuple[Holding, ...]:
        """One for each kind of layer, unless all are plain attention."""
        kinds, end, saved = list(map(kind_of, self.memory)), len(self), self.checkpoints
        oldest = self._oldest if self.ids else 0
        spans = {"attention": (0, end, ()), "windowed": (oldest, end, saved)}
        spans |= {"recurrent": (end, end, saved), "shared": (0, 0, ())}
        return tuple(
            Holding(kind, tuple(n for n, each in enumerate(kinds) if each == kind), *span)
            for kind, span in spans.items()
            if kind in kinds and (self._recurrent or self._windowed)
        )

    @property
    def bytes_per_token(self) -> int:
        return sum(buffer.row_bytes for _, _, buffer in self._buffers())

    def nbytes(self, tokens: int, checkpoints: int = 0) -> int:
        """The memory that it takes to hold this many tokens and checkpoints."""
        total = (1 + checkpoints) * sum(memory.nbytes for memory in self._recurrent.values())
        in_window = min(tokens, window_cells(self._window)) + checkpoints * min(
            tokens, self._window
        )
        for _, layer, buffer in self._buffers():
            total += buffer.row_bytes * (in_window if layer in self._windowed else tokens)
        return total if tokens else 0

    def _checkpoint(self) -> Stored:
        """A copy of what later tokens would destroy: each state, and each window."""
        start = max(self._oldest, len(self) + 1 - self._window)
        windows = ((name, b) for name, layer, b in self._buffers() if layer in self._windowed)
        return self._state_bytes() | {name: b.rows(start, len(self)).copy() for name, b in windows}

    def _restore(self, count: int, stored: Mapping[str, Bytes]) -> None:
        """Set the parts in `stored` to what they were after `count` ids."""
        for name, layer, buffer in self._buffers():
            if name in stored:
                buffer.load(count - len(stored[name]), stored[name].copy())
                if layer in self._windowed:
                    self._oldest = count - len(stored[name])

        def part(layer: int, name: str, shape: tuple[int, ...]) -> Floats:
            return np.frombuffer(stored[f"blk.{layer}.{name}"].tobytes(), np.float32).reshape(shape)

        self._states[count] = {
            layer: State(part(layer, "recent", m.recent), part(layer, "matrix", m.matrix))
            for layer, m in self._recurrent.items()
        }

    def _state_bytes(self) -> Stored:
        return {
            f"blk.{layer}.{name}": np.ascontiguousarray(array).view(np.uint8)
            for layer in self._recurrent
            for name, array in self.state(layer)._asdict().items()
        }

    def _drop_outdated(self) -> None:
        self._checkpoints = {n: self._checkpoints[n] for n in self.checkpoints}
        self._oldest = self._oldest if self.ids else 0

    def _buffers(self) -> Iterator[tuple[str, int, Buffer]]:
        for layer, (keys, values) in self._layers.items():
            yield f"blk.{layer}.keys", layer, keys
            yield f"blk.{layer}.values", layer, values
