"""`llmlab run`"""

import argparse

from llmlab.cli import generation, options
from llmlab.cli.terminal import show, tell
from llmlab.errors import InputError
from llmlab.files import as_path, check_not_input, check_output
from llmlab.records.documents import is_run
from llmlab.records.slot_file import is_slot
from llmlab.stopping import StopKind
from llmlab.views import words


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, runs=True)
    options.add_prompt(parser)
    options.add_images(parser)
    parser.add_argument(
        "--chat", action="store_true", help="send the text as a user's message, not as raw text"
    )
    parser.add_argument(
        "--prompt-cache", type=as_path, metavar="FILE", help="keep the KV cache here between runs"
    )
    parser.add_argument("--save-run", type=as_path, metavar="FILE", help="write the run as JSON")
    options.add_force(parser, "--save-run")
    generation.add_flags(parser)


def main(args: argparse.Namespace) -> None:
    text, model = options.prompt_text(args), options.load_model(args)
    args.chat |= bool(args.image)
    if args.force and not args.save_run:
        tell("--force has no effect without --save-run.")
    if args.save_run:
        prompt_files = [as_path(args.file)] if args.file else []
        check_not_input(
            args.save_run, [*model.file.inputs, *prompt_files, *map(as_path, args.image)]
        )
        check_output(args.save_run, args.force, is_run)
        if args.prompt_cache and args.prompt_cache.resolve() == args.save_run.resolve():
            raise InputError("--save-run and --prompt-cache need a file each.")
    if args.prompt_cache:
        check_output(args.prompt_cache, False, is_slot)
    context = generation.context(model, args)
    if args.prompt_cache and args.prompt_cache.exists():
        context.restore_slot(args.prompt_cache)
    stream = context.stream(
        model.prompt([options.user_message(text, args.image)]) if args.chat else text,
        **generation.settings(args),
    )
    for step in stream:
        show(step.text, end="")
    show("")
    run = stream.result()
    assert run.sampling is not None
    tell(
        f"{run.why_stopped} Seed {run.sampling.seed}, {run.seconds:.1f} s.{words.draft_story(run)}"
    )
    if unused := words.unused_story(run.sampling):
        tell(unused)
    if run.stop.kind == StopKind.EOS and not run.text.strip() and not args.chat:
        tell("The model took the text as finished. To ask it a question, add --chat.")
    if args.save_run:
        run.save(args.save_run, overwrite=args.force)
    if args.prompt_cache:
        tell(words.cache_story(run.cache))
        if context.slots[0].ids:  # a context shift may have left nothing to reuse
            context.save_slot(args.prompt_cache)
