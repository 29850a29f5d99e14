"""Context shift: when the cache is full, forget the middle of the sequence and go on."""

from dataclasses import dataclass

from llmlab.checks import check_count


@dataclass(frozen=True)
class Shift:
    """One context shift that happened."""

    step: int  # the first token that was chosen after it
    kept: int  # tokens at the start, which stayed
    discarded: int  # tokens after those, which went


@dataclass(frozen=True)
class ShiftRule:
    """When a cache shifts, and what it throws out."""

    size: int  # a cache with this many entries shifts before it takes another
    keep: int
    discard: int

    def __post_init__(self) -> None:
        check_count("n_discard", self.discard, low=1, high=self.size - self.keep)

    def shifts(self, prompt_length: int, steps: int) -> tuple[Shift, ...]:
        first = self.size - prompt_length + 1
        return tuple(
            Shift(step, self.keep, self.discard) for step in range(first, steps, self.discard)
        )


def shift_rule(
    n_ctx: int, prompt_length: int, fixed: int, n_keep: int, n_discard: int
) -> ShiftRule:
    """llama-server's rule. The `fixed` tokens (BOS and any shared prefix) stay as well as `n_keep`."""
    check_count("n_keep", n_keep, low=-1)
    check_count("n_discard", n_discard)
    wanted = prompt_length if n_keep == -1 else fixed + int(n_keep)
    keep = max(0, min(wanted, n_ctx - 4))
    rest = n_ctx - 1 - keep
    return ShiftRule(n_ctx - 1, keep, min(int(n_discard), rest) or max(rest // 2, 1))
