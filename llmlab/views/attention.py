"""Attention weights: every head of a layer at a glance, and one head token by token."""

import numpy as np
from markupsafe import Markup

from llmlab.arrays import Floats
from llmlab.interpret.activations import Activations
from llmlab.views.page import fill

GRID = 28  # tokens along each side of the labelled table
STRIP = 400  # tokens up to the chosen one
THUMBNAIL = 96  # pixels


def activations_view(activations: Activations) -> Markup:
    if layers := activations.layers_with("attention"):
        return attention_view(
            activations, layers[0], head=0, query=len(activations.prompt.tokens) - 1
        )
    facts = [(name, " × ".join(map(str, array.shape))) for name, array in activations.items()]
    more = [("…", f"and {len(facts) - 40:,} more")] * (len(facts) > 40)
    return fill("facts", title="Activations", facts=facts[:40] + more)


def attention_view(
    activations: Activations, layer: int, head: int, query: int, without_first: bool = False
) -> Markup:
    """`without_first` leaves out the first token, where heads park what they have no use for."""
    from llmlab.views import figures  # matplotlib is slow to import

    weights, tokens = activations[f"blk.{layer}.attention"], activations.prompt.tokens

    def shades(rows: Floats) -> Floats:
        if not without_first:
            return rows
        rest = np.concatenate([0 * rows[..., :1], rows[..., 1:]], axis=-1)
        return rest / np.maximum(rest.sum(axis=-1, keepdims=True), 1e-30)

    row, end = shades(weights[head, query]), min(len(tokens), max(query + 1, GRID))
    near = sorted({0, *range(max(0, end - GRID), end)})  # the first token takes most of the weight
    around = range(max(0, query - STRIP), min(len(tokens), query + STRIP // 4))
    shares = activations.get(f"blk.{layer}.experts")
    return fill(
        "attention",
        tokens=tokens,
        layer=layer,
        head=head,
        query=query,
        thumbnails=[figures.heat_map(_shrunk(shades(each))) for each in weights],
        row=row.tolist(),
        strip=sorted({0, *around}),
        without_first=without_first,
        top=[int(i) for i in np.argsort(-row)[:5] if row[i] > 0],
        near=near,
        grid=shades(weights[head, near])[:, near].tolist(),
        experts=[]
        if shares is None
        else [(e, float(shares[query, e])) for e in np.flatnonzero(shares[query])],
    )


def _shrunk(weights: Floats) -> Floats:
    """Each pixel keeps the largest weight that it covers, so that thin lines stay visible."""
    edges = np.arange(0, len(weights), -(-len(weights) // THUMBNAIL))
    return np.maximum.reduceat(np.maximum.reduceat(weights, edges, axis=0), edges, axis=1)
