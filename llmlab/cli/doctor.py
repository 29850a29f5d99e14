"""`llmlab doctor`"""

import argparse
from pathlib import Path
from typing import Any

from llmlab.cli import intake, options
from llmlab.cli.terminal import refuse_arguments, show, show_json, tell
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
from llmlab.traffic.session import Session, replay
from llmlab.views.bug_report import bug_report
from llmlab.views.page import check_page, write_page
from llmlab.views.report import report_json
from llmlab.views.traffic import session_json


def configure(parser: argparse.ArgumentParser) -> None:
    help = (
        "whatever you have, in any order: a model, a template, a Modelfile, a request, a reply, a log, "
        "a data set, an adapter or a saved run"
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help=help)
    parser.add_argument("-m", "--model", help=options.SOURCES)
    parser.set_defaults(rest=[])  # files that come after a flag
    options.add_loading(parser, runs=True)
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
    add("--log", metavar="FILE", type=as_path, help="a log of requests, to replay")
    options.add_server_flags(parser)
    add("--report", metavar="OUT", type=as_path, help="write one HTML page, for a bug report")
    add("--redact", action="store_true", help="leave the text of your messages out of that page")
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
    options.add_force(parser, "--fix, --fix-template or --report")
    options.add_verdict(parser)
    options.add_json(parser)


@asked_from("flags")
def main(args: argparse.Namespace) -> int:
    """Exit with 1 on an error, or with --strict on a warning too. With --fix, the copy is judged."""
    if flags := [word for word in args.rest if word.startswith("-")]:
        refuse_arguments(args.parser, flags)
    intake.sort_out([*filter(None, [args.model]), *args.files, *args.rest], args)
    args.model = None
    _check_flags(args)
    _check_outputs(args)
    if not (args.source or args.saved_run):
        tell("No model was named, so this is about the default one.")
    model, report, session = _examine(args)
    if not args.json:
        show(f"{report}\n\nThe log: {session}" if session else str(report))
    if args.report:
        page = bug_report(report, model, session, args.redact)
        write_page(args.report, page, args.force)
        holds = "Your messages are left out" if args.redact else "It may quote your messages"
        tell(f"Wrote {args.report}. {holds}{'' if args.redact else ': --redact leaves them out'}.")
    if args.fix_template:
        _write_template(report, args)
    repair = (
        report.repair(args.fix, overwrite=args.force, progress=not args.json) if args.fix else None
    )
    if args.json:
        mended = repair and {"path": str(repair.path), "changes": repair.changes}
        after = {"repair": mended | report_json(repair.report)} if repair and mended else {}
        log = {"log": session_json(session)} if session else {}
        show_json(report_json(report) | log | after)
    elif repair:
        show(f"\n{repair}")
    last = repair.report if repair else report
    if session and (session.codes or session.unread if args.strict else session.has_errors):
        return 1
    return int(bool(last.codes) if args.strict else last.has_errors)


def _examine(args: argparse.Namespace) -> tuple[Model | None, Report, Session | None]:
    try:
        model = None if args.saved_run and not args.source else _load_subject(args)
        report = _diagnose(model, args)
    except (MisfitError, DamagedFileError) as error:
        if args.fix and not isinstance(error, MisfitError):
            raise
        return None, unreadable(args.source or "The model", error), None
    for output in filter(None, [args.report, args.fix_template]):
        check_not_input(output, model.file.inputs if model else ())
    if not (args.log and model):
        return model, report, None
    codes = options.ignored_codes(args)
    return (
        model,
        report,
        replay(args.log, model, args.server or "", engine=args.engine, ignore=codes),
    )


def _write_template(report: Report, args: argparse.Namespace) -> None:
    if report.examples is None or not (source := report.examples.mended_template):
        raise InputError(
            "Nothing was written. The template has {% generation %}, or could not be mended."
        )
    with replacing(args.fix_template, args.force) as file:
        file.write(source.encode())
    tell(f"Wrote {args.fix_template}.")


def _check_flags(args: argparse.Namespace) -> None:
    check_ignorable(options.ignored_codes(args))
    if args.parse_special:
        tell(
            "--parse-special has no effect: the doctor always reads control tokens, as engines do."
        )
    if args.fix_template and not args.examples:
        raise InputError("--fix-template needs --examples.")
    if args.redact and not args.report:
        raise InputError("--redact is for the page that --report FILE.html writes. Add that.")
    if args.server and not args.log:
        raise InputError("--server is for replaying a log. Name one, or leave it out.")
    if args.log and (args.ctx_size or args.stop or args.system_prompt):
        raise InputError(
            "A log has its own settings, so leave out -c, --stop and -sys. Give the server's as "
            '--server="-c 4096".'
        )
    if args.force and not (args.fix or args.fix_template or args.report):
        tell("--force has no effect without --fix, --fix-template or --report.")
    if sum(each is not None for each in (args.messages, args.prompt, args.saved_run)) > 1:
        raise InputError("Give one of a request, a raw prompt and a saved run.")
    own: tuple[object, ...] = (
        args.run,
        args.examples,
        args.ctx_size,
        args.system_prompt,
        args.chat_template_kwargs,
    )
    own += (args.reply, args.log, args.template, args.reply_marker)
    own += (args.assistant_only_loss is not None,)
    of_a_model = args.override_kv or args.lora or args.mmproj or args.control_vector
    if args.saved_run and (any(own) or (of_a_model and not args.source)):
        raise InputError(
            "--saved-run has its own settings. Leave out --run, --reply, --log, --examples, -c, -sys and the "
            "template flags, and give --override-kv, --lora and the like only with its model."
        )


def _check_outputs(args: argparse.Namespace) -> None:
    """Refuse an output that is an input. In other tools, `--fix FILE` names the file to be mended."""
    if args.fix and not args.source:
        raise InputError("Name the model first, and the copy after --fix: doctor MODEL --fix OUT")
    files = (args.messages, args.examples, args.saved_run, args.reply, args.log, args.template)
    taken = [as_path(args.source)] if args.source else []
    taken += [file for file in files if isinstance(file, Path)]
    for output in filter(None, [args.fix, args.fix_template, args.report]):
        check_not_input(output, taken)
        if output.resolve() in map(Path.resolve, taken):
            raise InputError(f"{output} is named twice. Give each output a file of its own.")
        (check_page if output is args.report else check_output)(output, args.force)
        taken.append(output)


def _diagnose(model: Model | None, args: argparse.Namespace) -> Report:
    common: dict[str, Any] = {
        "stop": [options.typed(word, args) for word in args.stop],
        "engine": args.engine,
        "ignore": options.ignored_codes(args),
    }
    if args.saved_run or model is None:
        return diagnose(Run.load(args.saved_run, model), **common)
    given = read_conversation(args.messages) if args.messages else []
    if isinstance(given, dict):
        common["request"] = options.request_body(args, given)
    else:
        common["messages"] = [*options.system_message(args), *given] or None
        common["variables"] = options.prompt_settings(args)
        del common["variables"]["parse_special"]  # the doctor always asks what llama.cpp would read
    return diagnose(
        model,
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
    if not (name := args.source) or intake.kind_of(name) is not intake.Kind.TEMPLATE:
        return options.load_model(args)
    others = (
        args.template,
        args.override_kv,
        args.lora,
        args.mmproj,
        args.control_vector,
        args.log,
        args.saved_run,
    )
    if args.fix or any(others):
        raise InputError(f"{name} is a template. The rest of what you gave will need a model too.")
    sources = read_sources(as_path(name))  # which need not even parse
    stand_in = StandIn(stand_in_file(sources, name=name))
    is_go = looks_like_go(sources["default"]) and args.engine in (None, OLLAMA)
    return stand_in.with_template(sources["default"]) if is_go else stand_in
