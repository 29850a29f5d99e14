"""`llmlab tokenize`"""

import argparse

from llmlab import phrases
from llmlab.cli import options
from llmlab.cli.terminal import show, show_json, tell
from llmlab.views.prompt import history_lines
from llmlab.views.words import visible_text


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_prompt(parser)
    parser.add_argument("--no-bos", action="store_true", help="add no BOS or EOS")
    parser.add_argument(
        "--no-parse-special", action="store_true", help="read control tokens as text"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--ids", action="store_true", help="print the ids alone, as a list")
    form.add_argument("--merges", action="store_true", help="show how each token was merged")
    options.add_json(form)


def main(args: argparse.Namespace) -> None:
    text, tokenizer = options.prompt_text(args), options.load_model(args).tokenizer
    flags = (not args.no_bos, not args.no_parse_special)
    if args.ids:
        return show(str(tokenizer.encode(text, *flags)))
    tokens = tokenizer.tokenize(text, *flags)
    if args.json:
        fields = ("id", "text", "start", "end")
        return show_json(
            [
                {name: getattr(token, name) for name in fields}
                | {"bytes": list(token.piece), "type": token.type.name.lower()}
                for token in tokens
            ]
        )
    for token in tokens:
        show(f"{token.id:>7}  {visible_text(token.piece)}{'  (special)' * token.special}")
        if args.merges and (history := tokenizer.history(token)).merges:
            show("\n".join(history_lines(history)))
    return tell(
        f"{phrases.count(len(tokens), 'token')} for {phrases.count(len(text), 'character')}."
    )
