"""Two models on one text: the figures, and the text coloured by where they disagree."""

from markupsafe import Markup

from llmlab.experiments.comparison import Comparison
from llmlab.experiments.perplexity import Perplexity
from llmlab.phrases import count, percent
from llmlab.views.listing import Facts
from llmlab.views.page import fill

PAGE = 600  # tokens
BANDS = (
    ("rare", 0.3, "0.3 or more"),
    ("unsure", 0.1, "0.1 to 0.3"),
    ("likely", 0.01, "0.01 to 0.1"),
    ("", 0, "under 0.01"),
)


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
        (
            "Same top token",
            f"{percent(both.agreement)} of {count(len(both.places), 'place')}",
        ),
    ]


def worst_place(both: Comparison) -> int:
    return max(range(len(both.places)), key=lambda index: both.places[index].kl)


def comparison_view(both: Comparison, picked: int | None = None) -> Markup:
    """The page of the text that has the place `picked`: by default, where they differ most."""
    picked = worst_place(both) if picked is None else picked
    shown = range(len(both.places))[picked // PAGE * PAGE :][:PAGE]
    facts = fill("facts", title="Two models on one text", facts=comparison_facts(both))
    return facts + fill(
        "comparison", both=both, shown=shown, picked=picked, bands=BANDS, band=_band
    )


def _band(kl: float) -> str:
    return next((name for name, floor, _ in BANDS if kl >= floor), "rare")
