"""`llmlab doctor`"""

import argparse
from pathlib import Path
from typing import Any

from llmlab.cli import options
from llmlab.cli.terminal import show, show_json, tell
from llmlab.doctor.diagnosis import check_ignorable, diagnose, unreadable
from llmlab.doctor.exam import StandIn
from llmlab.doctor.finding import asked_from
from llmlab.doctor.report import Report
from llmlab.errors import DamagedFileError, InputError, MisfitError
from llmlab.files import as_path, check_not_input, check_output, read_text, replacing
from llmlab.model import Model
from llmlab.prompts.diff import stand_in_file
from llmlab.records.run import Run
from llmlab.templates.environment import OLLAMA
from llmlab.templates.loading import read_sources
from llmlab.templates.messages import read_conversation
from llmlab.templates.template import looks_like_go
from llmlab.views.report import report_json


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, runs=True)
    options.add_template(parser)
    options.add_engine(parser)
    sent = parser.add_mutually_exclusive_group().add_argument
    sent(
        "--messages", metavar="FILE", type=as_path, help="a conversation or a request that you send"
    )
    sent("-p", "--prompt", metavar="TEXT", help="a raw prompt that you send")
    sent(
        "--saved-run",
        metavar="FILE",
        type=as_path,
        help="diagnose this run, with or without its model",
    )
    add = parser.add_argument
    add(
        "-r",
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="a stop string that you use",
    )
    add(
        "--reply",
        metavar="FILE",
        type=as_path,
        help="what came back: raw text, or a server's response",
    )
    add("-c", "--ctx-size", type=int, metavar="N", help="the context that you serve or train with")
    add("--run", action="store_true", help="also generate a few short replies, and diagnose those")
    add(
        "--fix",
        metavar="OUT",
        type=as_path,
        help="write a repaired copy, or for Ollama a Modelfile",
    )
    add = parser.add_argument_group("fine-tuning").add_argument
    add(
        "--examples", metavar="FILE", type=as_path, help="as JSON, JSON Lines, CSV, Parquet or text"
    )
    help = "whether the trainer masks by the template's {%% generation %%}"
    add("--assistant-only-loss", action=argparse.BooleanOptionalAction, help=help)
    add("--reply-marker", metavar="TEXT", help="or the text after which its loss starts")
    help = "write the template with {%% generation %%} added"
    add("--fix-template", metavar="OUT", type=as_path, help=help)
    options.add_force(parser, "--fix or --fix-template")
    options.add_verdict(parser)
    options.add_json(parser)


@asked_from("flags")
def main(args: argparse.Namespace) -> int:
    """Exit with 1 on an error, or with --strict on a warning too. With --fix, the copy is judged."""
    _check_flags(args)
    if args.fix:
        _check_output(args)
    if not (args.source or args.model or args.saved_run):
        tell("No model was named, so this is about the default one.")
    try:
        report = _diagnose(args)
    except MisfitError as error:
        report = unreadable(args.source or args.model or "The model", error)
    except DamagedFileError as error:
        if args.fix:
            raise
        report = unreadable(args.source or args.model or "The model", error)
    if not args.json:
        show(str(report))
    if args.fix_template:
        _write_template(report, args)
    repair = (
        report.repair(args.fix, overwrite=args.force, progress=not args.json) if args.fix else None
    )
    if args.json:
        mended = repair and {"path": str(repair.path), "changes": repair.changes}
        after = {"repair": mended | report_json(repair.report)} if repair and mended else {}
        show_json(report_json(report) | after)
    elif repair:
        show(f"\n{repair}")
    last = repair.report if repair else report
    return int(bool(last.codes) if args.strict else last.has_errors)


def _write_template(report: Report, args: argparse.Namespace) -> None:
    if report.examples is None or not (source := report.examples.mended_template):
        raise InputError(
            "Nothing was written. The template has {% generation %}, or could not be mended."
        )
    check_not_input(args.fix_template, report.examples.model.file.inputs)
    with replacing(args.fix_template, args.force) as file:
        file.write(source.encode())
    tell(f"Wrote {args.fix_template}.")


def _check_flags(args: argparse.Namespace) -> None:
    check_ignorable(options.ignored_codes(args))
    if args.parse_special:
        tell(
            "--parse-special has no effect: the doctor always reads control tokens, as engines do."
        )
    if args.fix_template:
        if not args.examples:
            raise InputError("--fix-template needs --examples.")
        named = (args.source or args.model, args.examples, args.template, args.messages, args.reply)
        check_not_input(
            args.fix_template, [as_path(name) for name in named if isinstance(name, str | Path)]
        )
        check_output(args.fix_template, args.force)
    elif args.force and not args.fix:
        tell("--force has no effect without --fix.")
    has_model = args.source or args.model
    own: tuple[object, ...] = (
        args.run,
        args.examples,
        args.ctx_size,
        args.system_prompt,
        args.chat_template_kwargs,
    )
    own += (args.reply, args.template, args.reply_marker, args.assistant_only_loss)
    if args.saved_run and (any(own) or (args.override_kv and not has_model)):
        raise InputError(
            "--saved-run has its own settings. Leave out --run, --reply, --examples, -c, -sys and the "
            "template flags, and give --override-kv only with its model."
        )


def _check_output(args: argparse.Namespace) -> None:
    """Refuse a --fix that names an input. In other tools, `--fix FILE` names the file to be mended."""
    if not (args.source or args.model):
        raise InputError("Name the model first, and the copy after --fix: doctor MODEL --fix OUT")
    template = None if isinstance(args.template, str) else args.template
    inputs = (as_path(args.source or args.model), args.messages, args.examples, args.saved_run)
    check_not_input(args.fix, filter(None, (*inputs, args.reply, template)))
    check_output(args.fix, args.force)


def _diagnose(args: argparse.Namespace) -> Report:
    common: dict[str, Any] = {
        "stop": [options.typed(word, args) for word in args.stop],
        "engine": args.engine,
        "ignore": options.ignored_codes(args),
    }
    if args.saved_run:
        model = options.load_model(args) if args.source or args.model else None
        return diagnose(Run.load(args.saved_run, model), **common)
    given = read_conversation(args.messages) if args.messages else []
    if isinstance(given, dict):
        common["request"] = options.request_body(args, given)
    else:
        common["messages"] = [*options.system_message(args), *given] or None
        common["variables"] = options.prompt_settings(args)
        del common["variables"]["parse_special"]  # the doctor always asks what llama.cpp would read
    return diagnose(
        _load_subject(args),
        prompt=None if args.prompt is None else options.typed(args.prompt, args),
        examples=args.examples,
        assistant_only_loss=args.assistant_only_loss,
        reply_marker=args.reply_marker and options.typed(args.reply_marker, args),
        reply=read_text(args.reply).removesuffix("\n") if args.reply else None,
        n_ctx=args.ctx_size or None,
        generate=args.run,
        **common,
    )


def _load_subject(args: argparse.Namespace) -> Model:
    if not options.is_template_file(name := args.source or args.model):
        return options.load_model(args)
    if args.template or args.override_kv or args.fix or args.lora:
        raise InputError(
            f"{name} is a template. --chat-template, --override-kv, --lora and --fix need a model."
        )
    sources = read_sources(as_path(name))  # which need not even parse
    stand_in = StandIn(stand_in_file(sources, name=name))
    is_go = looks_like_go(sources["default"]) and args.engine in (None, OLLAMA)
    return stand_in.with_template(sources["default"]) if is_go else stand_in
