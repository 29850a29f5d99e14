"""What quantization does: one block, the cost of each format, and two models on one text."""

import numpy as np
from markupsafe import Markup

from llmlab.experiments.comparison import Comparison
from llmlab.experiments.perplexity import Perplexity
from llmlab.phrases import count, percent
from llmlab.quant.anatomy import Block
from llmlab.quant.comparison import FormatCosts
from llmlab.views.listing import Facts
from llmlab.views.page import fill

WIDTH, HALF_HEIGHT = 820, 80  # of a block's chart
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
PAGE = 600  # tokens of a comparison
KL_BANDS = (  # a style, the least KL divergence that gets it, and its label
    ("rare", 0.3, "0.3 or more"),
    ("unsure", 0.1, "0.1 to 0.3"),
    ("likely", 0.01, "0.01 to 0.1"),
    ("", 0, "under 0.01"),
)


def block_view(block: Block, weight: int = 0) -> Markup:
    """One quantized block, with the weight at index `weight` followed from its bits to its value."""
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


def perplexity_sentence(result: Perplexity) -> str:
    return (
        f"Perplexity {result.value:.4f} ± {result.uncertainty:.4f}, over "
        f"{count(result.scored, 'token')} in {count(result.chunks, 'chunk')} of {result.n_ctx:,}."
    )


def comparison_facts(both: Comparison) -> Facts:
    before, after = both.perplexities
    return [
        ("Reference", both.names[0]),
        ("Other", both.names[1]),
        (
            "Perplexity",
            f"{before:.4f} for the reference, {after:.4f} for the other ({after / before - 1:+.2%})",
        ),
        ("Mean KL", f"{both.mean_kl:.3g}"),
        ("Same top token", f"{percent(both.agreement)} of {count(len(both.places), 'place')}"),
    ]


def worst_place(both: Comparison) -> int:
    return max(range(len(both.places)), key=lambda index: both.places[index].kl)


def comparison_view(both: Comparison, picked: int | None = None) -> Markup:
    """The text coloured by KL divergence, around the token `picked`: by default, the worst."""
    picked = worst_place(both) if picked is None else picked
    shown = range(len(both.places))[picked // PAGE * PAGE :][:PAGE]
    facts = fill(
        "facts",
        title=f"Two models on {'chats' if both.replies else 'one text'}",
        facts=comparison_facts(both),
    )
    return facts + fill(
        "comparison",
        both=both,
        ends={reply.places[-1] for reply in both.replies},
        shown=shown,
        picked=picked,
        bands=KL_BANDS,
        band=_band,
    )


def _band(kl: float) -> str:
    return next((name for name, floor, _ in KL_BANDS if kl >= floor), "rare")
