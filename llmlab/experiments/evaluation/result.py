"""The result of an evaluation: each format's accuracy, and what can be concluded from them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from llmlab.checks import check_count, check_names
from llmlab.errors import InputError
from llmlab.experiments.evaluation.items import Item
from llmlab.experiments.evaluation.progress import Done
from llmlab.experiments.evaluation.statistics import (
    LEVEL,
    corrected,
    interval,
    paired_p,
    spread_by_chance,
)
from llmlab.files import PathLike
from llmlab.phrases import count, percent, printable
from llmlab.prompts.prompt import Prompt
from llmlab.tables import write_table

Row = dict[str, Any]


@dataclass(frozen=True)
class Difference:
    """Two formats, on the items that both answered."""

    names: tuple[str, str]
    n: int
    wins: tuple[int, ...] = field(repr=False)  # the items that only the first got right
    losses: tuple[int, ...] = field(repr=False)
    p: float  # by McNemar's exact test
    p_corrected: float  # by Holm's method, for all the pairs that could have been compared

    @property
    def is_noise(self) -> bool:
        return self.p_corrected >= LEVEL

    def __str__(self) -> str:
        wins, losses = len(self.wins), len(self.losses)
        ahead, behind = self.names if wins >= losses else self.names[::-1]
        if not self.n:
            return f"“{ahead}” and “{behind}” have no answered item in common."
        lead = f"“{ahead}” leads “{behind}” by {100 * abs(wins - losses) / self.n:.1f} points"
        lead = f"“{ahead}” and “{behind}” are level" if wins == losses else lead
        counts = (
            f"of {count(self.n, 'item')}, only the first is right on {max(wins, losses):,}, and only "
            f"the second on {min(wins, losses):,}"
        )
        is_raised = self.p_corrected > self.p
        many = f", or {self.p_corrected:.2g} allowing for the number of pairs" if is_raised else ""
        verdict = "That could well be noise" if self.is_noise else "That is more than noise"
        return f"{lead}: {counts}. {verdict} (p = {self.p:.2g}{many})."


@dataclass(frozen=True)
class Spread:
    """The gap between the best format and the worst, on the items that all answered."""

    gap: float
    by_chance: float  # the mean gap, if the format did not matter
    p: float  # the least of any two rows, once corrected

    @property
    def is_noise(self) -> bool:
        return self.p >= LEVEL

    def __str__(self) -> str:
        verdict = "No two differ" if self.is_noise else "Some two differ"
        return (
            f"The best and the worst are {100 * self.gap:.1f} points apart. Chance alone would give about "
            f"{100 * self.by_chance:.1f}. {verdict} by more than noise (p = {self.p:.2g})."
        )


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `llmlab.evaluate` gives. `rows` and `answers` are lists of dicts, ready for pandas."""

    conditions: Sequence[Row] = field(repr=False)  # what tells the rows apart
    items: Sequence[Item] = field(repr=False)
    answers: list[Row] = field(repr=False)  # for each row in turn, one for each item
    notes: tuple[str, ...] = field(repr=False)
    made_with: Mapping[str, Any] = field(repr=False)
    done: Done = field(repr=False)
    _prompt: Callable[[int, int], Prompt] = field(repr=False)
    _inputs: tuple[Path, ...] = field(repr=False)

    def __repr__(self) -> str:
        return (
            f"<Evaluation of {count(len(self.rows), 'format')} on {count(len(self.items), 'item')}>"
        )

    def __str__(self) -> str:
        width = max(map(len, self.names))
        lines = [
            f"{name:{width}}  {percent(row['accuracy']):>6}  ({percent(row['low'])} to "
            f"{percent(row['high'])}, n = {row['n']:,})"
            for name, row in zip(self.names, self.rows, strict=True)
        ]
        return printable("\n".join([*lines, *self.verdicts, *self.notes]))

    @cached_property
    def correct(self) -> np.ndarray:
        """[rows, items]: 1 or 0, or NaN where there is no answer."""
        marks = [math.nan if each["correct"] is None else each["correct"] for each in self.answers]
        return np.array(marks, float).reshape(len(self.conditions), -1)

    @cached_property
    def rows(self) -> list[Row]:
        """For each format and model: the accuracy, its 95% interval from `low` to `high`, and `n`."""
        rows = []
        for condition, marks in zip(self.conditions, self.correct, strict=True):
            right, n = int(np.nansum(marks)), int(np.isfinite(marks).sum())
            low, high = interval(right, n)
            figures = {"accuracy": right / n if n else math.nan, "low": low, "high": high, "n": n}
            rows.append(
                {
                    "format": condition["format"],
                    **figures,
                    "unanswered": len(marks) - n,
                    **condition,
                }
            )
        return rows

    @cached_property
    def names(self) -> list[str]:
        """Each row's format, with its model if there are several."""
        parts = [
            key for key in ("model", "format") if len({each[key] for each in self.conditions}) > 1
        ]
        return [": ".join(each[key] for key in parts or ["format"]) for each in self.conditions]

    @property
    def ranking(self) -> list[int]:
        """The rows' indices, the best first."""
        return np.argsort([-row["accuracy"] for row in self.rows], kind="stable").tolist()

    @property
    def flips(self) -> list[int]:
        """The items that are right in some rows, and wrong in others."""
        return np.flatnonzero(
            (self.correct == 1).any(axis=0) & (self.correct == 0).any(axis=0)
        ).tolist()

    @cached_property
    def spread(self) -> Spread:
        """How far accuracy moves from row to row, and how far it would by chance."""
        marks = self.correct[:, np.isfinite(self.correct).all(axis=0)].astype(bool)
        if not marks.size:
            return Spread(math.nan, math.nan, 1.0)
        return Spread(
            float(np.ptp(marks.mean(axis=1))),
            spread_by_chance(marks),
            min(self._corrected.values(), default=1.0),
        )

    @property
    def verdicts(self) -> list[str]:
        """What can be concluded, in sentences."""
        if len(self.rows) < 2:
            return []
        if len(self.rows) == 2:
            return [str(self.compare(*self.ranking))]
        if math.isnan(self.spread.gap):
            return ["No item has an answer in every row, so the spread is unknown."]
        return [str(self.spread), f"{len(self.flips):,} of {count(len(self.items), 'item')} flip."]

    def compare(self, first: int | str, second: int | str) -> Difference:
        """A paired test of two rows, each given by its name or its index."""
        a, b = self._index(first), self._index(second)
        if a == b:
            raise InputError("Give two different rows to compare.")
        wins, losses = (
            tuple(np.flatnonzero(self.correct[x] > self.correct[y]).tolist())
            for x, y in ((a, b), (b, a))
        )
        n, p = (
            int(np.isfinite(self.correct[[a, b]]).all(axis=0).sum()),
            paired_p(len(wins), len(losses)),
        )
        return Difference(
            (self.names[a], self.names[b]),
            n,
            wins,
            losses,
            p,
            self._corrected[min(a, b), max(a, b)],
        )

    def prompt(self, row: int | str, item: int) -> Prompt:
        """The prompt that one of `items` had in one row."""
        check_count("item", item, high=len(self.items) - 1)
        return self._prompt(self._index(row), item)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the rows as a .csv, .md or .tex file, with what they were made with."""
        remarks = [*self.verdicts, *self.notes]
        return write_table(path, self.rows, self.made_with, remarks, overwrite, self._inputs)

    @cached_property
    def _corrected(self) -> dict[tuple[int, int], float]:
        marks, pairs = self.correct, list(combinations(range(len(self.rows)), 2))
        ps = [
            paired_p(int((marks[a] > marks[b]).sum()), int((marks[b] > marks[a]).sum()))
            for a, b in pairs
        ]
        return dict(zip(pairs, corrected(ps), strict=True))

    def _index(self, row: int | str) -> int:
        if isinstance(row, str):
            check_names("row", [row], self.names)
            return self.names.index(row)
        check_count("A row's index", row, high=len(self.rows) - 1)
        return int(row)
