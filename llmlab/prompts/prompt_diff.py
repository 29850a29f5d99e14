"""Two prompts, lined up token by token."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from llmlab.cache.reuse import common_prefix
from llmlab.phrases import count, printable
from llmlab.prompts.prompt import Prompt
from llmlab.tokenizer.token import Token

MOST_TOKENS = 4000  # lining up is quadratic at worst, so a longer difference is given as one


@dataclass(frozen=True)
class Stretch:
    same: bool
    left: tuple[Token, ...]
    right: tuple[Token, ...]


@dataclass(frozen=True)
class Diff:
    """What `llmlab.diff` gives. The stretches, in order, cover both prompts."""

    left: Prompt = field(repr=False)
    right: Prompt = field(repr=False)
    stretches: tuple[Stretch, ...] = field(repr=False)
    shared: int  # tokens at the start, which is all that a cache could reuse
    names: tuple[str, str] = field(default=("Left", "Right"), repr=False)

    @property
    def first(self) -> tuple[Token | None, Token | None] | None:
        """The two tokens at position `shared`, with None for a side that has ended. None if equal."""
        left, right = (next(iter(p.tokens[self.shared :]), None) for p in (self.left, self.right))
        return (left, right) if left or right else None

    def __str__(self) -> str:
        lines = [
            f"They part after {count(self.shared, 'token')}." if self.first else "They are equal."
        ]
        for name, token in zip(self.names, self.first or (), strict=False):
            lines.append(f"{name} has {token.text!r}." if token else f"{name} has ended.")
        return printable("\n".join([*lines, *dict.fromkeys(self.left.notes + self.right.notes)]))


def diff_prompts(left: Prompt, right: Prompt) -> Diff:
    """By each token's piece and not its id, so that the two may be of different vocabularies."""
    return line_up(left, right, lambda token: (token.piece, token.special), ("Left", "Right"))


def line_up(
    left: Prompt, right: Prompt, key: Callable[[Token], Hashable], names: tuple[str, str]
) -> Diff:
    a, b = (list(map(key, prompt.tokens)) for prompt in (left, right))
    head = common_prefix(a, b)
    tail = common_prefix(a[head:][::-1], b[head:][::-1])
    x, y = a[head : len(a) - tail], b[head : len(b) - tail]
    middle = [("replace", 0, len(x), 0, len(y))]
    if max(len(x), len(y)) <= MOST_TOKENS:
        middle = list(SequenceMatcher(None, x, y, autojunk=len(y) > 1000).get_opcodes())
    edges = [
        ("equal", -head, 0, -head, 0),
        *middle,
        ("equal", len(x), len(x) + tail, len(y), len(y) + tail),
    ]
    stretches = (
        Stretch(
            kind == "equal", left.tokens[head + i : head + j], right.tokens[head + k : head + m]
        )
        for kind, i, j, k, m in edges
        if i < j or k < m
    )
    return Diff(left, right, tuple(stretches), head, names)
