"""How much of a prompt llama-server reuses from one slot. This models build b9222."""

from collections.abc import Sequence
from dataclasses import dataclass

from llmlab.cache.memory import Memory, states, window_of
from llmlab.cache.reuse import common_prefix
from llmlab.cache.server_flags import ServerFlags


@dataclass(frozen=True)
class LlamaServer:
    flags: ServerFlags
    memory: Sequence[Memory]
    trained_length: int
    has_plain_rope: bool = True  # it cannot move keys whose RoPE has sections for images

    @property
    def n_ctx(self) -> int:
        """The most tokens in one slot."""
        return min(self.flags.cells(self.trained_length), self.trained_length)

    @property
    def window(self) -> int:
        """The window that it must take care of when it rewinds."""
        return 0 if self.flags.swa_full else window_of(self.memory)

    @property
    def can_move_keys(self) -> bool:
        """Whether --cache-reuse works."""
        is_whole = not self.window or self._window_cells == self.flags.cells(self.trained_length)
        return self.has_plain_rope and is_whole

    def checkpoints(self, prompt_length: int, start: int = 0, had: Sequence[int] = ()) -> list[int]:
        """Those that a slot has, once it has read a prompt from `start` on. It `had` some before."""
        rule, kept = self.flags.rule(self.trained_length), [n for n in had if n <= start + 1]
        new = rule.places(start, prompt_length, kept[-1] if kept else 0)
        return [*kept, *new][-rule.most :] if self.window or states(self.memory) else []

    def takes_same_slot(self, cached: Sequence[int], prompt: Sequence[int]) -> bool:
        """A prompt that is too unlike the last one goes to an empty slot, and reuses nothing."""
        share = common_prefix(cached, prompt) / len(prompt)
        return self.flags.n_parallel == 1 or share > self.flags.similarity != 0

    def matched(self, cached: Sequence[int], prompt: Sequence[int]) -> tuple[int, bool]:
        """How many of the prompt's first tokens the slot has, and whether they run to the slot's end.

        With --cache-reuse, runs of tokens that follow a deleted part are moved down, and count too.
        """
        count = at = common_prefix(cached, prompt)
        is_to_the_end, shortest = at == len(cached), self.flags.cache_reuse
        while shortest > 0 and self.can_move_keys and at < len(cached) and count < len(prompt):
            if (
                len(start := cached[at : at + shortest]) == shortest
                and start == prompt[count : count + shortest]
            ):
                run = common_prefix(cached[at:], prompt[count:])
                count, at = count + run, at + run
                is_to_the_end = at == len(cached)
            else:
                at += 1
        return count, is_to_the_end

    def reused(
        self, cached: Sequence[int], prompt: Sequence[int], checkpoints: Sequence[int]
    ) -> int:
        """What it reports as `cache_n`, if this slot takes the prompt."""
        if self.aborts(cached, prompt, checkpoints):
            return 0
        return min(self._kept(cached, prompt, checkpoints), len(prompt) - 1)

    def aborts(
        self, cached: Sequence[int], prompt: Sequence[int], checkpoints: Sequence[int]
    ) -> bool:
        """If it has the whole prompt, it takes the last token back to get logits. A state cannot."""
        return bool(states(self.memory)) and self._kept(cached, prompt, checkpoints) == len(prompt)

    def _kept(
        self, cached: Sequence[int], prompt: Sequence[int], checkpoints: Sequence[int]
    ) -> int:
        if not self.flags.cache_prompt:
            return 0
        count, is_to_the_end = self.matched(cached, prompt)
        needed = max(0, count - self.window)  # it wants to hold some position before this one
        if (
            0 < count < len(cached)
            and self._oldest(count if is_to_the_end else len(cached)) >= needed
        ):
            usable = [n for n in checkpoints if self._oldest(n) < max(needed, 1)]
            # From a window's checkpoint it goes back one token more.
            count = min(count, max(self._oldest(usable[-1]) + 1, usable[-1] - 1)) if usable else 0
        return count

    def _oldest(self, length: int) -> int:
        """The first position that every layer holds after `length` tokens. A state counts as the last."""
        if states(self.memory):
            return length - 1
        return max(0, length - self._window_cells) if self.window else 0

    @property
    def _window_cells(self) -> int:
        return self.flags.window_cells(self.window, self.trained_length)
