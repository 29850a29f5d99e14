"""`llmlab render`"""

import argparse
from dataclasses import asdict
from typing import Any

from llmlab.cli import options
from llmlab.cli.terminal import show, show_json, tell
from llmlab.errors import InputError
from llmlab.files import as_path
from llmlab.prompts.prompt import Prompt
from llmlab.templates.messages import read_conversation
from llmlab.views import listing, words
from llmlab.views.words import visible_text


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_template(parser)
    options.add_engine(parser)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("-p", "--prompt", metavar="TEXT", help="one message from the user")
    source("--messages", metavar="FILE", help="JSON, JSON Lines, ShareGPT, or a whole request")
    parser.add_argument(
        "--no-generation-prompt", action="store_true", help="do not open the assistant's turn"
    )
    options.add_images(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--tokens", action="store_true", help="list the tokens, each with its origin")
    form.add_argument("--ids", action="store_true", help="print the ids alone, as a list")
    options.add_json(form)


def main(args: argparse.Namespace) -> None:
    prompt = _prompt(args)
    if args.json:
        show_json(_report(prompt))
    elif args.ids:
        show(str(prompt.ids))
    elif args.tokens:
        show(listing.table([(t.id, visible_text(t.piece), words.origin(t)) for t in prompt.tokens]))
    else:
        show(prompt.text, end="")  # exactly the prompt: a last newline matters
    for spelling in prompt.spellings[:5]:
        tell(words.spelling_story(spelling))


def _prompt(args: argparse.Namespace) -> Prompt:
    if args.image and args.messages:
        raise InputError("--image goes with -p. In --messages, an image is a part of a message.")
    given: Any = (
        [options.user_message(options.typed(args.prompt, args), args.image)]
        if args.messages is None
        else read_conversation(as_path(args.messages))
    )
    model, opens = options.load_model(args), not args.no_generation_prompt
    if isinstance(given, list) and not args.engine:
        messages = [*options.system_message(args), *given]
        return model.prompt(messages, opens, **options.prompt_settings(args))
    body = options.request_body(args, given if isinstance(given, dict) else {"messages": given})
    body |= {} if opens else {"add_generation_prompt": False}
    return model.request(body, args.engine, parse_special=args.parse_special)


def _report(prompt: Prompt) -> dict[str, Any]:
    return {
        "text": prompt.text,
        "ids": prompt.ids,
        "spans": [asdict(span) for span in prompt.spans],
        "family": prompt.chat and prompt.chat.template.family,
        "stop_ids": sorted(prompt.stops.ids),
        "stop_strings": prompt.stops.words,
        "notes": prompt.notes,
    }
