"""`llmlab perplexity`"""

import argparse
from dataclasses import asdict
from typing import Any

from llmlab.cli import options
from llmlab.cli.terminal import show, show_json
from llmlab.experiments.comparison import compare
from llmlab.experiments.perplexity import perplexity
from llmlab.model import load
from llmlab.views import listing
from llmlab.views.quantization import comparison_facts, perplexity_sentence


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, runs=True)
    options.add_prompt(parser)
    add = parser.add_argument
    add(
        "-c", "--ctx-size", type=int, default=512, metavar="N", help="tokens a chunk (default: 512)"
    )
    add("--chunks", type=options.count_or_none, metavar="N", help="use only the first N chunks")
    add("--reference", metavar="MODEL", help="compare with this model, on every token")
    options.add_cache_type(parser)
    options.add_json(parser)


def main(args: argparse.Namespace) -> None:
    text, model = options.prompt_text(args), options.load_model(args)
    how: dict[str, Any] = {"cache_type": options.cache_type(args), "progress": True}
    if args.reference is None:
        result = perplexity(model, text, n_ctx=args.ctx_size, chunks=args.chunks, **how)
        return show_json(asdict(result)) if args.json else show(perplexity_sentence(result))
    reference = load(args.reference, kernels=args.kernels, memory_budget=args.memory_budget)
    if args.chunks is not None:
        tokens = model.tokenizer.tokenize(text, parse_special=False)[
            : args.chunks * args.ctx_size + 1
        ]
        text = text[: max((token.end or 0 for token in tokens), default=0)]
    both = compare(reference, model, text, n_ctx=args.ctx_size, **how)
    if args.json:
        names = ("names", "perplexities", "mean_kl", "agreement")
        return show_json(
            {name: getattr(both, name) for name in names} | {"scored": len(both.places)}
        )
    return show(listing.table(comparison_facts(both)))
