"""One quantized block, and what each format costs."""

import numpy as np
from markupsafe import Markup

from llmlab.quant.anatomy import Block
from llmlab.quant.comparison import FormatCosts
from llmlab.views.page import fill

WIDTH, HALF_HEIGHT = 820, 80  # of the chart's plotting area
MEANINGS = {
    "value": "the weight itself",
    "scale": "the size of one step, for the whole block",
    "scales": "each group's scale",
    "offset": "the weight that level 0 stands for",
    "depth": "how far below zero the levels start, for the whole block",
    "multipliers": "small whole numbers that multiply the block's scale (and depth) for each group",
    "levels": "each weight's level, or its low bits",
    "high_bits": "the top bits of numbers that are in another field",
    "indices": "places in the format's table of levels or vectors",
    "signs": "one bit for each weight's sign",
    "groups": "for each group, its multiplier, its signs and some or all of its indices",
    "indices_and_signs": "for every 8 weights, a place in the codebook and 7 signs",
    "signs_and_multipliers": "for each group, 28 signs and a multiplier of the block's scale",
    **dict.fromkeys(["first", "second", "last"], "levels as digits in base 3, several to a byte"),
    **dict.fromkeys(["sum", "sums"], "sums of levels, which speed up a dot product"),
}


def block_view(block: Block, weight: int = 0) -> Markup:
    """`weight` is the one to follow, from its bits to its value."""
    scaled, after, before = block.scaled, np.nan_to_num(block.after), block.before
    top = float(np.abs(after if before is None else [before, after]).max()) or 1.0
    groups = 1 if scaled.scales is None else scaled.scales.size
    moved = None if before is None or not before.any() else np.linalg.norm(after - before)
    return fill(
        "block",
        block=block,
        meanings=MEANINGS,
        weight=weight,
        level_bits=(bits := block.level_bits(weight)),
        lit=[*bits, *block.multiplier_bits(weight)],
        owners=block.nibble_owners(),
        stored=block.stored_number(weight),
        multipliers=block.multipliers,
        numbers={
            name: float(np.frombuffer(data, "<f2")[0])
            for name, data in block.fields.items()
            if block.format.layout[name] == "<f2"
        },
        levels=scaled.levels.reshape(groups, -1).tolist(),
        scales=None if scaled.scales is None else scaled.scales[0].tolist(),
        offsets=None if scaled.offsets is None else (scaled.offsets[0] + 0).tolist(),
        error=None if moved is None or before is None else float(moved / np.linalg.norm(before)),
        top=top,
        xs=((np.arange(len(after)) + 0.5) * WIDTH / len(after)).round(1).tolist(),
        after=(after / top * -HALF_HEIGHT).astype(float).round(1).tolist(),
        before=None
        if before is None
        else (before / top * -HALF_HEIGHT).astype(float).round(1).tolist(),
        borders=[WIDTH * group / groups for group in range(1, groups)],
    )


def costs_view(costs: FormatCosts) -> Markup:
    from llmlab.views import figures  # matplotlib is slow to import

    picture = figures.as_image(figures.error_against_bits(costs), "Error against bits a weight")
    return picture + fill("costs", costs=costs)
