"""`llmlab chat`"""

import argparse
import io
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from llmlab import phrases
from llmlab.cli import generation, options
from llmlab.cli.terminal import show, tell
from llmlab.context import Context
from llmlab.errors import InputError, warn
from llmlab.parsing.parser import Delta
from llmlab.prompts.prompt import Prompt, drop_oldest_turns
from llmlab.records.run import Run
from llmlab.stopping import StopKind
from llmlab.templates.messages import MessageLike
from llmlab.views import words

HELP = "/clear forgets the conversation, and /exit or Ctrl-D leaves. End a line with \\ to go on."


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, runs=True)
    options.add_template(parser)
    options.add_images(parser)
    parser.add_argument("-p", "--prompt", metavar="TEXT", help="the first message")
    parser.add_argument(
        "-v",
        "--verbose",
        action="store_true",
        help="say why each reply stopped, and what it reused",
    )
    generation.add_reasoning_format(parser)
    generation.add_flags(parser)


def main(args: argparse.Namespace) -> None:
    model = options.load_model(args)
    context = generation.context(model, args)
    generation.tell_unused(model, args)
    history, images = options.system_message(args), args.image
    if sys.stdin.isatty():
        tell(f"{model.name}. Ctrl-C interrupts a reply. {HELP}")
    for text in _typed_messages(args):
        if text.strip() == "/clear":
            history = options.system_message(args)
            continue
        try:
            history = _turn(context, [*history, options.user_message(text, images)], args)
            images = []
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            tell(f"error: {error}")  # one message that is too long need not end the conversation


def _turn(
    context: Context, messages: list[MessageLike], args: argparse.Namespace
) -> list[MessageLike]:
    def to_prompt(messages: Sequence[MessageLike]) -> Prompt:
        return context.model.prompt(messages, **options.prompt_settings(args))

    reply_room = min(args.n_predict or context.n_ctx, context.n_ctx // 4)
    messages, dropped = drop_oldest_turns(messages, to_prompt, context.n_ctx - reply_room)
    prompt = to_prompt(messages)
    choice = "auto" if prompt.variables.get("tools") else "none"
    stream = context.stream(prompt, tool_choice=choice, **generation.settings(args))
    if dropped:
        tell(f"[The context is full, so {phrases.count(dropped, 'old turn')} had to go.]")
    parser, printer, read = stream.parser(args.reasoning_format != "none"), _Printer(), 0
    try:
        for step in stream:
            read += len(step.text)
            printer.show(parser.feed(step.text))
    except KeyboardInterrupt:
        stream.cancel()
    run = stream.result()
    printer.show(parser.feed(run.text[read:]))
    printer.show(parser.finish(), is_last=True)
    for problem in parser.reply.problems:
        warn(problem.message)
    _remark(run, args)
    return [*messages, parser.reply.message]


class _Printer:
    """Prints a reply as it comes. A thought goes to stderr, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self._is_thinking = False

    def show(self, delta: Delta, is_last: bool = False) -> None:
        if delta.reasoning:
            tell("[Thinking]\n" * (not self._is_thinking) + delta.reasoning, end="")
            self._is_thinking = True
        if self._is_thinking and (delta.content or is_last):
            tell("\n[End of thinking]")
            self._is_thinking = False
        calls = [json.dumps(call.as_openai(), ensure_ascii=False) for call in delta.tool_calls]
        show("\n".join(filter(None, [delta.content, *calls])), end="\n" * is_last)


def _remark(run: Run, args: argparse.Namespace) -> None:
    verbose, stop = args.verbose, run.stop
    is_known = stop.token_id in run.require_model().stop_ids
    is_asked = stop.word in generation.settings(args)["stop"]
    if (stop.kind == StopKind.EOS and not is_known) or (
        stop.kind == StopKind.WORD and not is_asked
    ):
        warn("Only the template ended that reply. llama.cpp would go on: see `llmlab doctor`.")
    if verbose or run.shifts or run.stop.kind not in (StopKind.EOS, StopKind.WORD):
        more = f" {words.cache_story(run.cache)}{words.draft_story(run)}" if verbose else ""
        tell(f"[{run.why_stopped}{more}]")


def _typed_messages(args: argparse.Namespace) -> Iterator[str]:
    """One message a line, from a terminal or a pipe."""
    if args.prompt is not None:
        yield options.typed(args.prompt, args)
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` its arrow keys)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    lines: list[str] = []
    while True:
        try:
            line = _read_line("… " if lines else "> ")
        except KeyboardInterrupt:  # at a terminal it drops the half-typed message, as a shell does
            if not sys.stdin.isatty():
                raise
            tell(f"\n{HELP}")
            lines = []
            continue
        if line is None or line.strip() == "/exit":
            break
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield from filter(str.strip, ["\n".join(lines)])
            lines = []
    yield from filter(str.strip, ["\n".join(lines)])


def _read_line(prompt: str) -> str | None:
    try:
        return input(prompt if sys.stdin.isatty() and sys.stdout.isatty() else "")
    except EOFError:
        return None
    except UnicodeDecodeError:
        raise InputError("The input is not UTF-8. Convert it to UTF-8.") from None
