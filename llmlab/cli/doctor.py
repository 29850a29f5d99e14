"""`llmlab doctor`"""

import argparse

from llmlab.cli import options
from llmlab.cli.terminal import show, show_json, tell
from llmlab.doctor.diagnosis import diagnose
from llmlab.doctor.examples import read_examples
from llmlab.doctor.report import Report
from llmlab.engine.run import Run
from llmlab.errors import InputError
from llmlab.files import as_path, check_not_input, check_output, read_text
from llmlab.stopping.strings import stop_strings
from llmlab.templates.messages import json_values, read_conversation
from llmlab.views.report import report_json


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, runs=True)
    options.add_template(parser)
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
    add("--examples", metavar="FILE", type=as_path, help="training examples, as JSON or JSON Lines")
    add("-c", "--ctx-size", type=int, metavar="N", help="the context that you serve with")
    add("--run", action="store_true", help="also generate a few short replies, and diagnose those")
    add("--fix", metavar="OUT", type=as_path, help="write a repaired copy")
    options.add_force(parser, "--fix")
    add("--strict", action="store_true", help="exit with 1 on a warning too")
    options.add_json(parser)


def main(args: argparse.Namespace) -> int:
    """With --fix, the exit code is about the copy."""
    if args.fix:
        _check_output(args)
    if not (args.source or args.model or args.saved_run):
        tell("No model was named, so this is about the default one.")
    report = _diagnose(args)
    if not args.json:
        show(str(report))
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
    if not (last.codes or last.runs or args.json):
        tell("Only the header was read. If it still runs on, --run also tries a few replies.")
    return int(bool(last.codes) if args.strict else last.has_errors)


def _check_output(args: argparse.Namespace) -> None:
    """Other tools take `--fix FILE` to mean that FILE is the patient."""
    if not (args.source or args.model):
        raise InputError("Name the model first, and the copy after --fix: doctor MODEL --fix OUT")
    template = None if isinstance(args.template, str) else args.template
    inputs = (as_path(args.source or args.model), args.messages, args.examples, args.saved_run)
    check_not_input(args.fix, filter(None, (*inputs, template)))
    check_output(args.fix, args.force)


def _diagnose(args: argparse.Namespace) -> Report:
    stop = [options.typed(word, args) for word in args.stop]
    if args.saved_run:
        if args.run or args.examples or args.ctx_size:
            raise InputError(
                "--saved-run has its own settings. Leave out --run, --examples and -c."
            )
        model = options.load_model(args) if args.source or args.model else None
        return diagnose(Run.load(args.saved_run, model), stop=stop)
    messages, tools = read_conversation(args.messages) if args.messages else ([], None)
    request = json_values(read_text(args.messages), args.messages)[0] if args.messages else None
    stop += stop_strings(request.get("stop")) if isinstance(request, dict) else ()
    variables = options.prompt_settings(args)
    del variables["parse_special"]  # the doctor always asks what llama.cpp would read
    return diagnose(
        options.load_model(args),
        [*options.system_message(args), *messages] or None,
        stop,
        prompt=None if args.prompt is None else options.typed(args.prompt, args),
        tools=tools,
        variables=variables,
        examples=read_examples(args.examples) if args.examples else (),
        n_ctx=args.ctx_size or None,
        generate=args.run,
    )
