"""Which columns of a sweep are worth showing."""

from collections.abc import Sequence
from numbers import Real

import numpy as np

from llmlab.experiments.sweep import Row


def measures(rows: Sequence[Row]) -> list[str]:
    """The results that are numbers."""
    names = [name for name in rows[0] if name not in getattr(rows, "axes", ())]
    return [name for name in names if any(isinstance(row[name], Real | np.bool_) for row in rows)]


def varying(rows: Sequence[Row], names: Sequence[str]) -> list[str]:
    return [name for name in names if any(row[name] != rows[0][name] for row in rows)]


def usual_axes(rows: Sequence[Row], by: str | None = None) -> tuple[str, str | None]:
    """Settings go along the bottom if they vary, and then formats, and then conversations."""
    columns = list(rows[0])
    settings = columns[2 : columns.index("seed")] if "seed" in columns else []
    usual = [
        name for name in (*settings, "format", "conversation") if name in columns and name != by
    ]
    seed = [name for name in columns if name == "seed" != by]
    x, *others = varying(rows, usual) or varying(rows, seed) or usual or columns
    return x, by or next(iter(varying(rows, others)), None)


def usual_measure(rows: Sequence[Row]) -> str:
    return "score" if "score" in measures(rows) else "tokens"
