"""What each layer would predict."""

from markupsafe import Markup

from llmlab.interpret.activations import LogitLens
from llmlab.views.page import fill

COLUMNS = 10


def lens_view(lens: LogitLens, picked: tuple[int, int] | None = None) -> Markup:
    """`picked` is a layer and a position. The table shows the positions around it."""
    layer, position = picked or (lens.layers[-1], lens.positions[-1])
    end = max(lens.positions.index(position) + 1 + COLUMNS // 2, COLUMNS)
    columns = lens.positions[:end][-COLUMNS:]
    return fill(
        "lens",
        lens=lens,
        tokens=lens.prompt.tokens,
        columns=columns,
        layer=layer,
        position=position,
    )
