"""Checkpoints: copies of the memory that cannot be rewound, taken while a prompt is read.

After an edit, a recurrent or windowed layer can start again only from a checkpoint before it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

MIN_TOKENS = 64  # fewer than this are quicker to read again than to save


@dataclass(frozen=True)
class CheckpointRule:
    """Where checkpoints are taken. The defaults are those of llama-server b9222."""

    most: int = 32  # after that, the oldest goes
    every: int = 8192  # in a long prompt
    n_batch: int = 2048
    n_ubatch: int = 512

    def places(self, start: int, length: int, last: int = 0) -> Iterator[int]:
        """The positions that get one, while a prompt of `length` is read from `start` on.

        The next turn most often differs in the prompt's last few tokens, or its last message. So
        batches are cut 4 tokens before the end, and a small batch before that. `last` is the newest
        checkpoint so far.
        """
        cuts = [length - min(self.n_batch, back) for back in (self.n_ubatch + 4, 4)]
        while start < length and self.most:
            end = min(start + self.n_batch, length, *(cut for cut in cuts if cut > start))
            is_due = length - end < self.n_ubatch or 0 < self.every <= start - last
            if is_due and end >= MIN_TOKENS and start > (last and last + MIN_TOKENS):
                yield (last := start)
            start = end


OWN_RULE = CheckpointRule(
    most=8
)  # fewer than llama-server keeps, since a notebook shares its memory


def resume_at(wanted: int, earliest: int, checkpoints: Iterable[int]) -> int:
    """How many of its first `wanted` tokens a cache can go on from.

    It can go back freely as far as `earliest`. Before that, there are only the checkpoints.
    """
    return wanted if wanted >= earliest else max((n for n in checkpoints if n <= wanted), default=0)
