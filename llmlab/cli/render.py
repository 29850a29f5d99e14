"""`llmlab render`"""

import argparse
from dataclasses import asdict
from typing import Any

from llmlab.cli import options
from llmlab.cli.terminal import show, show_json, tell
from llmlab.engine.prompt import Prompt
from llmlab.files import as_path
from llmlab.templates.messages import read_conversation
from llmlab.views import listing, words
from llmlab.views.visible import visible_text


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_template(parser)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("-p", "--prompt", metavar="TEXT", help="one message from the user")
    source("--messages", metavar="FILE", help="JSON, JSON Lines, ShareGPT, or a request with tools")
    parser.add_argument(
        "--no-generation-prompt", action="store_true", help="do not open the assistant's turn"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--tokens", action="store_true", help="list the tokens, each with its origin")
    form.add_argument("--ids", action="store_true", help="print the ids alone, as a list")
    options.add_json(form)


def main(args: argparse.Namespace) -> None:
    if args.messages is None:
        messages, tools = [{"role": "user", "content": options.typed(args.prompt, args)}], None
    else:
        messages, tools = read_conversation(as_path(args.messages))
    prompt = options.load_model(args).prompt(
        [*options.system_message(args), *messages],
        not args.no_generation_prompt,
        **{"tools": tools, **options.prompt_settings(args)},
    )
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


def _report(prompt: Prompt) -> dict[str, Any]:
    return {
        "text": prompt.text,
        "ids": prompt.ids,
        "spans": [asdict(span) for span in prompt.spans],
        "family": prompt.chat and prompt.chat.template.family,
        "stop_ids": sorted(prompt.stops.ids),
        "stop_strings": prompt.stops.words,
    }
