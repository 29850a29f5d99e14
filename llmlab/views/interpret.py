"""Views of the inside of a model: attention weights, recurrent states, the logit lens, the mask and RoPE."""

from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from llmlab.arrays import Floats
from llmlab.cache.memory import KVMemory, StateMemory, kind_of
from llmlab.interpret.activations import Activations, LogitLens
from llmlab.interpret.geometry import Geometry
from llmlab.kernels.numpy.attention import Scoring, causal_mask
from llmlab.views.page import fill

GRID = 28  # tokens along each side of the labelled attention table
STRIP = 400  # tokens shown before the query
THUMBNAIL = 96  # pixels
LENS_COLUMNS = 10
MASK_TOKENS = 16
STILL = 1e-20  # radians a position: a pair this slow is one that the model leaves alone
DIALS = 8  # about how many of RoPE's pairs are drawn


def activations_view(activations: Activations) -> Markup:
    if layers := mixing_layers(activations):
        return layer_view(activations, layers[0], head=0, query=len(activations.prompt.tokens) - 1)
    facts = [(name, " × ".join(map(str, array.shape))) for name, array in activations.items()]
    more = [("…", f"and {len(facts) - 40:,} more")] * (len(facts) > 40)
    return fill("facts", title="Activations", facts=facts[:40] + more)


def mixing_layers(activations: Activations) -> list[int]:
    """The layers that `layer_view` can show."""
    return sorted(activations.layers_with("attention") + activations.layers_with("state"))


def layer_view(
    activations: Activations, layer: int, head: int, query: int, without_first: bool = False
) -> Markup:
    if f"blk.{layer}.state" in activations:
        return state_view(activations, layer, head, query)
    return attention_view(activations, layer, head, query, without_first)


def state_view(activations: Activations, layer: int, head: int, query: int) -> Markup:
    """A recurrent layer: each head's state after the prompt, and how much of a token is left at `query`."""
    from llmlab.views import figures

    state, tokens = np.abs(activations[f"blk.{layer}.state"]), activations.prompt.tokens
    assert activations.decoder is not None
    decay, memory = activations.get(f"blk.{layer}.decay"), activations.decoder.memory[layer]
    assert isinstance(memory, StateMemory)
    left, half_lives, reach = np.zeros(len(tokens)), [], 0
    if not memory.matrix[0]:  # a convolution alone
        reach = memory.recent[0]
        left[max(0, query - reach) : query + 1] = 1
    elif decay is not None:
        left[: query + 1] = np.append(np.cumprod(decay[query:0:-1, head])[::-1], 1)
        loss = -np.log(np.maximum(decay, 1e-30)).mean(
            axis=0, dtype=np.float64
        )  # [heads], for one token
        half_lives = (np.log(2) / np.maximum(loss, 1e-9)).tolist()
    return fill(
        "state",
        tokens=tokens,
        layer=layer,
        head=head,
        query=query,
        shape=state.shape[1:],
        thumbnails=[figures.heat_map(_shrunk(each / max(each.max(), 1e-30))) for each in state],
        half_lives=half_lives,
        reach=reach,
        left=left.tolist(),
        strip=range(max(0, query - STRIP), min(len(tokens), query + STRIP // 4)),
        experts=_experts(activations, layer, query),
    )


def _experts(activations: Activations, layer: int, token: int) -> list[tuple[int, float]]:
    shares = activations.get(f"blk.{layer}.experts")
    return (
        []
        if shares is None
        else [(int(e), float(shares[token, e])) for e in np.flatnonzero(shares[token])]
    )


def attention_view(
    activations: Activations, layer: int, head: int, query: int, without_first: bool = False
) -> Markup:
    """Every head of a layer as a thumbnail, and one head's weights for the token `query`.

    `without_first` leaves out the first token, which is an attention sink.
    """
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
    scoring = (
        activations.decoder.attention_layers[layer].scoring if activations.decoder else Scoring(1)
    )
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
        experts=_experts(activations, layer, query),
        window=scoring.window,
        is_causal=not np.triu(weights[head], 1).any(),
        sink=max(0.0, 1 - float(weights[head, query].sum())) if scoring.sinks else None,
    )


def _shrunk(weights: Floats) -> Floats:
    """Max-pool the weights down to a thumbnail, so that thin lines stay visible."""
    rows, columns = (np.arange(0, size, -(-size // THUMBNAIL)) for size in weights.shape)
    return np.maximum.reduceat(np.maximum.reduceat(weights, rows, axis=0), columns, axis=1)


def lens_view(lens: LogitLens, picked: tuple[int, int] | None = None) -> Markup:
    """A table of what each layer would predict, around `picked`: a layer and a position."""
    layer, position = picked or (lens.layers[-1], lens.positions[-1])
    end = max(lens.positions.index(position) + 1 + LENS_COLUMNS // 2, LENS_COLUMNS)
    columns = lens.positions[:end][-LENS_COLUMNS:]
    return fill(
        "lens",
        lens=lens,
        tokens=lens.prompt.tokens,
        columns=columns,
        layer=layer,
        position=position,
    )


class Dial(NamedTuple):
    features: tuple[int, int]
    degrees: float
    period: float  # positions for a whole turn


def geometry_view(
    geometry: Geometry, layer: int = 0, position: int = 5, window: int | None = None
) -> Markup:
    """The causal mask, RoPE's angles and the shared KV heads. `window` is a sliding window to draw."""
    if not isinstance(memory := geometry.memory[layer], KVMemory):
        return fill(
            "no_attention", layer=layer, memory=memory, kinds=list(map(kind_of, geometry.memory))
        )
    group = geometry.heads // memory.kv_heads
    return fill(
        "geometry",
        geometry=geometry,
        layer=layer,
        position=position,
        window=window,
        mask=causal_mask(MASK_TOKENS, MASK_TOKENS, window).tolist(),
        dials=_dials(geometry, layer, position),
        groups=[range(kv * group, (kv + 1) * group) for kv in range(memory.kv_heads)],
        memory=memory,
        turned=2 * int((geometry.frequencies[layer] > STILL).sum()),
    )


def _dials(geometry: Geometry, layer: int, position: int) -> list[Dial]:
    frequencies = geometry.frequencies[layer]
    count = len(frequencies)
    return [
        Dial(
            (2 * pair, 2 * pair + 1) if geometry.pairing == "neighbours" else (pair, pair + count),
            float(np.degrees(position * frequencies[pair])),
            float(2 * np.pi / frequencies[pair]),
        )
        for pair in range(0, count, max(1, int((frequencies > STILL).sum()) // DIALS))
        if frequencies[pair] > STILL
    ]
