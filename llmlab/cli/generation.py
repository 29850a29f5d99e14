"""The flags of the commands that generate, spelled as in llama.cpp."""

import argparse
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llmlab.cache.checkpoints import OWN_RULE
from llmlab.cli.options import add_cache_type, cache_type, count_or_none, typed
from llmlab.cli.terminal import tell
from llmlab.context import Context
from llmlab.engine.drafting import LOOKUP
from llmlab.errors import FileError, InputError
from llmlab.files import as_path, read_text
from llmlab.model import Model, load
from llmlab.parsing.parser import REASONING_FORMATS
from llmlab.sampling.chain import Sampling
from llmlab.sampling.settings import SETTINGS
from llmlab.views.words import unused_story


def add_flags(parser: argparse.ArgumentParser, n_ctx: int | None = 2048) -> None:
    _add_stopping(parser.add_argument_group("stopping").add_argument)
    cache = parser.add_argument_group("cache")
    _add_context(cache.add_argument, n_ctx)
    add_cache_type(cache)
    cache.add_argument(
        "-ctxcp",
        "--ctx-checkpoints",
        type=int,
        default=OWN_RULE.most,
        metavar="N",
        help=f"for each slot of a recurrent or windowed model (default: {OWN_RULE.most})",
    )
    _add_draft(parser.add_argument_group("speculative decoding").add_argument)
    sampling = parser.add_argument_group("sampling", "A model's file may set other defaults.")
    _add_sampling(sampling.add_argument)
    _add_constraints(parser.add_argument_group("constraints"))


def context(model: Model, args: argparse.Namespace) -> Context:
    return Context(
        model,
        args.ctx_size or model.trained_length,
        cache_type=cache_type(args),
        checkpoints=args.ctx_checkpoints,
        draft=draft(args),
    )


def draft(args: argparse.Namespace) -> Model | str | None:
    if args.cfg_negative_prompt and (args.model_draft or args.spec_type == "ngram-simple"):
        tell("A draft is not used while --cfg-negative-prompt guides the reply.")
    if args.spec_type in ("none", "ngram-simple"):
        if args.model_draft is not None:
            raise InputError(f"Give either -md or --spec-type {args.spec_type}, not both.")
        return LOOKUP if args.spec_type == "ngram-simple" else None
    if args.model_draft in (LOOKUP, "") or (
        args.spec_type == "draft-simple" and not args.model_draft
    ):
        raise InputError(
            "Name the draft model with -md MODEL. To guess from the prompt, give --spec-type "
            "ngram-simple."
        )
    return load(args.model_draft, kernels=args.kernels) if args.model_draft else None


def settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in (*SETTINGS, "context_shift", "n_keep")}
    given |= {"max_tokens": args.n_predict, "stop": [typed(w, args) for w in args.reverse_prompt]}
    if breakers := args.dry_sequence_breakers:
        given["dry_sequence_breakers"] = [typed(b, args) for b in breakers if b != "none"]
    if args.cfg_negative_prompt:
        given["cfg_negative_prompt"] = typed(args.cfg_negative_prompt, args)
    given |= {name: getattr(args, name) for name in ("grammar", "json_schema", "reasoning_budget")}
    return {name: value for name, value in given.items() if value is not None}


def tell_unused(model: Model, args: argparse.Namespace) -> None:
    given = {name: value for name, value in settings(args).items() if name in SETTINGS}
    if story := unused_story(replace(model.sampling, **given)):
        tell(story)


# fmt: off
def _add_stopping(add: Callable[..., object]) -> None:
    add("-n", "--n-predict", "--predict", type=count_or_none, metavar="N",
        help="the most tokens to generate (default: -1, no limit)")
    add("-r", "--reverse-prompt", "--stop", action="append", default=[], metavar="TEXT",
        help="stop at this text; may be repeated; write -r=--- for text that starts with -")
    add("--ignore-eos", action="store_true", default=None, help="ban every stop token")


def _add_context(add: Callable[..., object], n_ctx: int | None) -> None:
    add("-c", "--ctx-size", type=int, default=n_ctx, metavar="N",
        help=f"tokens for prompt and reply (default: {n_ctx or '4096 a slot'}; 0 is the model's most)")
    add("--context-shift", action=argparse.BooleanOptionalAction, default=False,
        help="when the context is full, forget its middle and go on")
    add("--keep", dest="n_keep", type=int, metavar="N",
        help="leading tokens that a shift keeps (default: 0; -1 is the whole prompt)")


def _add_draft(add: Callable[..., object]) -> None:
    add("-md", "--model-draft", "--spec-draft-model", metavar="MODEL",
        help="a smaller model that guesses ahead")
    add("--spec-type", choices=("none", "ngram-simple", "draft-simple"),
        help="ngram-simple guesses from the prompt; draft-simple goes with -md")


def _add_sampling(add: Callable[..., object]) -> None:
    add("-s", "--seed", type=count_or_none, metavar="N", help="(default: random)")
    add("--samplers", "--sampling-seq", "--sampler-seq", metavar="ORDER",
        help="names with ; between them, or letters (default: edskfypmxt)")
    for name, spec in SETTINGS.items():
        if type(default := getattr(Sampling, name)) in (int, float):
            add(*(spec.flags or "--" + name.replace("_", "-")).split(), dest=name, type=type(default),
                metavar="N", help=f"{spec.meaning} (default: {default:g})")
    add("--cfg-negative-prompt", metavar="TEXT", help="raw text for --cfg-scale to steer away from")
    add("--dry-sequence-breaker", dest="dry_sequence_breakers", action="append", metavar="TEXT",
        help="replaces the default breakers; may be repeated; none leaves none")
    add("-l", "--logit-bias", type=_bias, action="append", metavar="ID±N",
        help="as in 15043+1.5 or 15043-inf; may be repeated")


def _add_constraints(group: argparse._ArgumentGroup) -> None:
    one = group.add_mutually_exclusive_group().add_argument
    one("--grammar", metavar="GBNF", help="a grammar that the reply must fit")
    one("--grammar-file", dest="grammar", type=_text_of, metavar="FILE", help="the same, from a file")
    one("-j", "--json-schema", metavar="JSON", help="a schema that it must fit; {} is any object")
    one("-jf", "--json-schema-file", dest="json_schema", type=_text_of, metavar="FILE",
        help="the same, from a file")
    group.add_argument("--reasoning-budget", type=count_or_none, metavar="N",
        help="close a thought after this many tokens (default: -1, no limit)")


def add_reasoning_format(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--reasoning-format", choices=REASONING_FORMATS, default="deepseek",
        help="none leaves a thought in the answer; the others take it out (default: deepseek)")
# fmt: on


def _text_of(name: str) -> str:
    try:
        return read_text(as_path(name))
    except FileError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _bias(text: str) -> tuple[int, float]:
    if parts := re.fullmatch(r"(\d+)([+-].+)", text):
        with suppress(ValueError):
            return int(parts[1]), float(parts[2])
    raise argparse.ArgumentTypeError(f"{text!r} is not an id and an amount, as in 15043-2.5")
