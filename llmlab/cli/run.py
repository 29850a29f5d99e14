"""`llmlab run`"""

import argparse

from llmlab.cli import options
from llmlab.cli.terminal import show, tell
from llmlab.engine.context import Context
from llmlab.stopping.rules import StopKind
from llmlab.views import words


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, runs=True)
    options.add_prompt(parser)
    parser.add_argument(
        "--chat", action="store_true", help="send the text as a user's message, not as raw text"
    )
    options.add_generation(parser)


def main(args: argparse.Namespace) -> None:
    text, model = options.prompt_text(args), options.load_model(args)
    stream = Context(model, args.ctx_size or model.trained_length).stream(
        model.prompt([{"role": "user", "content": text}]) if args.chat else text,
        **options.generation_settings(args),
    )
    for step in stream:
        show(step.text, end="")
    show("")
    run = stream.result()
    tell(f"{words.why_stopped(run)} Seed {run.sampling.seed}, {run.seconds:.1f} s.")
    if run.stop.kind == StopKind.EOS and not run.text.strip() and not args.chat:
        tell("The model took the text as finished. To ask it a question, add --chat.")
