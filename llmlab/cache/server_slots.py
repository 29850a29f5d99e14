"""What llama-server's slots hold from one request to the next. This models build b9222.

Before a slot is given to another chat, what it holds is saved in RAM (--cache-ram), from where a
later request may fetch it back. Requests are taken to come one at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from llmlab.cache.llama_server import LlamaServer
from llmlab.cache.reuse import common_prefix

T = TypeVar("T")
MOST_SAVED = 128  # the server has no such limit. Ours keeps a long log's time and memory in step


@dataclass(eq=False)
class Held(Generic[T]):
    """What one request left behind."""

    ids: list[int] = field(default_factory=list)
    checkpoints: Sequence[int] = ()
    owner: T | None = None


class ServerSlots(Generic[T]):
    def __init__(self, server: LlamaServer, nbytes: Callable[[Held[T]], int]) -> None:
        self.server, self._flags, self._nbytes = server, server.flags, nbytes
        self._slots = [Held[T]() for _ in range(server.flags.n_parallel)]
        self._idle_longest = list(range(len(self._slots)))[::-1]
        self._saved: list[Held[T]] = []  # in RAM, oldest first

    def choose(self, prompt: Sequence[int], wanted: int = -1) -> tuple[int, Held[T]]:
        """The slot that takes this prompt, and what it holds once any saved prompt is fetched back."""
        shares = [common_prefix(held.ids, prompt) for held in self._slots]
        number = shares.index(max(shares))
        is_alike = shares[number] / len(prompt) > self._flags.similarity != 0
        if wanted >= 0:
            number = wanted % len(self._slots)
        elif not is_alike or shares[number] < len(self._slots[number].ids) / 2:
            number = number if is_alike else self._idle_longest[0]
            self._swap(number, prompt)
        self._idle_longest.append(self._idle_longest.pop(self._idle_longest.index(number)))
        return number, self._slots[number]

    def fill(self, number: int, held: Held[T]) -> None:
        """Put what a request has left in its slot. If the slots share one cache, others may be emptied."""
        flags, self._slots[number] = self._flags, held
        for other in (n for n in range(len(self._slots)) if n != number and flags.kv_unified):
            if flags.cache_idle_slots and flags.cache_ram:
                self._save(self._slots[other])
                self._trim()
            elif sum(len(each.ids) for each in self._slots) <= flags.cells(
                self.server.trained_length
            ):
                return
            self._slots[other] = Held()

    def _swap(self, number: int, prompt: Sequence[int]) -> None:
        """Save the slot, and fetch a saved prompt that shares more, of which more is kept too."""
        if not self._flags.cache_ram:
            return
        self._save(best := self._slots[number])
        most = common_prefix(best.ids, prompt)
        kept = most / len(best.ids) if best.ids else -1
        for held in self._saved:
            shared = common_prefix(held.ids, prompt)
            if shared > most and shared / len(held.ids) > kept and 4 * shared >= len(held.ids):
                best, most, kept = held, shared, shared / len(held.ids)
        if best is not self._slots[number]:
            self._saved.remove(best)
            self._slots[number] = best
        self._trim()

    def _save(self, held: Held[T]) -> None:
        def starts(whole: Held[T], part: Held[T]) -> bool:
            return whole.ids[: len(part.ids)] == part.ids

        if held.ids and not any(starts(each, held) for each in self._saved):
            self._saved = [*(each for each in self._saved if not starts(held, each)), held]

    def _trim(self) -> None:
        def is_over() -> bool:
            if self._flags.cache_ram > 0:
                return sum(map(self._nbytes, self._saved)) > self._flags.cache_ram * 2**20
            return sum(len(each.ids) for each in self._saved) > (
                self._flags.n_ctx or self.server.n_ctx
            )

        while len(self._saved) > MOST_SAVED or (len(self._saved) > 1 and is_over()):
            del self._saved[0]
