"""A map of effects: a layer on each row, and a head or a position in each column."""

import numpy as np
from markupsafe import Markup

from llmlab.experiments.interventions import Effects
from llmlab.views.page import fill, page

MOST_COLUMNS = 24


def strongest(effects: Effects) -> tuple[int, int]:
    return divmod(int(np.nanargmax(np.abs(effects.values))), len(effects.columns))


def effects_view(effects: Effects, picked: tuple[int, int] | None = None) -> Markup:
    layer, column = picked or strongest(effects)
    return fill(
        "effects",
        effects=effects,
        rows=effects.values.tolist(),
        most=max(float(np.nanmax(np.abs(effects.values))), 1e-30),
        at=page("columns", len(effects.columns), MOST_COLUMNS, column),
        layer=layer,
        column=column,
    )
