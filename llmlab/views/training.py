"""A data set: its lengths against the limit, its rows by finding, and one row with its mask."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from llmlab.arrays import Floats
from llmlab.doctor.training.dataset import DataSet, TrainingRow
from llmlab.views.page import fill, page
from llmlab.views.report import SIGNS

BINS, MOST_ROWS, MOST_TOKENS = 40, 20, 600
LOSS_BANDS = (
    ("rare", 4, "4 or more"),
    ("unsure", 2, "2"),
    ("likely", 0.5, "0.5"),
    ("sure", 0, "0"),
)


def dataset_view(data: DataSet) -> Markup:
    cards = fill("report", report=None, findings=data.findings, opened={0}, live=False, signs=SIGNS)
    return lengths_view(data) + (
        cards if data.findings else fill("status", line="No fault was found.")
    )


def lengths_view(data: DataSet) -> Markup:
    """A histogram. The limit is drawn if some row comes near it, and then is the edge of a bin."""
    lengths = data.lengths[data.lengths > 0]
    longest = int(lengths.max(initial=1))
    limit = data.limit if data.limit and data.limit < 2 * longest else None
    step = max(longest, limit or 0) / BINS
    step = limit / max(int(limit / step), 1) if limit else step
    bins = (
        np.minimum(np.ceil(lengths / step - 1e-9).astype(int), BINS + 1) - 1
    )  # the last takes the rest
    counts = np.bincount(bins, minlength=BINS + 1).tolist()
    over = int(np.count_nonzero(lengths > data.limit)) if data.limit else 0
    return fill(
        "dataset", data=data, counts=counts, step=step, limit=limit, over=over, longest=longest
    )


def rows_view(data: DataSet, rows: Sequence[int], picked: int | None) -> Markup:
    at = page("rows", len(rows), MOST_ROWS)
    return fill("dataset_rows", data=data, lengths=data.lengths, rows=rows, at=at, picked=picked)


def row_view(row: TrainingRow, losses: Sequence[Floats] = ()) -> Markup:
    """`losses` has those of the row, and then those of any rejected reply."""
    sides = {"Chosen": row, "Rejected": row.rejected} if row.rejected else {"": row}
    strips = [
        fill(
            "training_row",
            side=side,
            row=each,
            at=page(f"tokens{side}", len(each.tokens), MOST_TOKENS),
            losses=own,
            mean=None if own is None else _mean_loss(each, own),
            bands=LOSS_BANDS,
            band=_band,
        )
        for (side, each), own in zip(sides.items(), [*losses, None, None], strict=False)
    ]
    cards = fill("report", report=None, findings=row.findings, opened={0}, live=False, signs=SIGNS)
    return Markup().join(strips) + cards


def _mean_loss(row: TrainingRow, losses: Floats) -> float | None:
    counted = losses[np.array(row.mask, bool) & ~np.isnan(losses)]
    return float(counted.mean()) if len(counted) else None


def _band(loss: float) -> str:
    return next((name for name, floor, _ in LOSS_BANDS if loss >= floor), "")
