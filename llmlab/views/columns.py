"""What each column of a sweep is, and which are worth showing.

All of it is read off the rows, since they may have been filtered, joined or given more columns.
"""

from collections.abc import Sequence
from itertools import takewhile
from numbers import Real

import numpy as np

from llmlab.experiments.sweep import RESULTS, Row

REPEATS = ("conversation", "question", "seed")  # a mean over these is what a sweep is for


def axes(rows: Sequence[Row]) -> list[str]:
    """The columns that say which cell of the grid a row is. They come before its results."""
    if "text" not in rows[0]:
        return []
    return list(takewhile(lambda name: name != "text", rows[0]))


def measures(rows: Sequence[Row]) -> list[str]:
    """The results that are numbers."""
    names = [name for name in rows[0] if name not in axes(rows)]
    return [name for name in names if any(isinstance(row[name], Real | np.bool_) for row in rows)]


def labels(rows: Sequence[Row]) -> list[str]:
    """The columns that rows can be grouped by: the axes, and those that tell joined sweeps apart."""
    numbers, names = measures(rows), [name for name in rows[0] if name not in RESULTS]
    if not _is_fixed_by(rows, "question", ["conversation"]):
        return [name for name in names if name not in numbers]
    return [name for name in names if name not in (*numbers, "question")]


def varying(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    return [name for name in names if any(row[name] != rows[0][name] for row in rows)]


def conditions(rows: Sequence[Row], x: str | None = None) -> list[str]:
    """What varies beside `x` and the repeats. A mean over one of these would mix unlike things."""
    names = axes(rows) or labels(rows)
    names += [name for name in ("model", "settings") if name in rows[0] and name not in names]
    found = [name for name in varying(rows, names) if name not in (x, *REPEATS)]
    # A column of the user's own counts if it tells apart rows that are otherwise the same cell.
    others = [name for name in labels(rows) if name not in (x, *names, *REPEATS)]
    return found + [name for name in others if not _is_fixed_by(rows, name, names)]


def usual_x(rows: Sequence[Row], by: Sequence[str] = ()) -> str:
    """A setting if one varies, or else the format, the model, the conversation or the seed."""
    named = sorted(conditions(rows), key=lambda name: name in ("format", "model", "settings"))
    names = [*named, *varying(rows, labels(rows)), *labels(rows), *rows[0]]
    return next((name for name in names if name not in by), names[0])


def usual_measure(rows: Sequence[Row]) -> str:
    return "score" if "score" in measures(rows) else "tokens"


def _is_fixed_by(rows: Sequence[Row], name: str, others: Sequence[str]) -> bool:
    keys = [repr([row.get(other) for other in others]) for row in rows]
    return len(set(keys)) == len(set(zip(keys, (repr(row.get(name)) for row in rows), strict=True)))
