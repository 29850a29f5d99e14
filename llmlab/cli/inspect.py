"""`llmlab inspect`"""

import argparse
from collections.abc import Sequence
from dataclasses import asdict

from llmlab.checks import check_names
from llmlab.cli import options
from llmlab.cli.terminal import show, show_json, tell
from llmlab.gguf import GGUFFile
from llmlab.gguf.file import regions
from llmlab.models.overview import overview
from llmlab.views import listing, words


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("--metadata", action="store_true", help="list the keys")
    add("--tensors", action="store_true", help="list the tensors")
    add("--map", action="store_true", help="list where each part of the file lies")
    add(
        "--search",
        default="",
        metavar="TEXT",
        help="list the keys, values and tensors that have this",
    )
    add("--key", help="print one key's whole value, and nothing else")
    add("-c", "--ctx-size", type=int, metavar="N", help="size the KV cache for N positions")
    add("--cache-type", default="F16", metavar="TYPE", help="and for this type (default: F16)")
    options.add_json(parser)


def main(args: argparse.Namespace) -> None:
    file = options.load_model(args).file
    if args.key is not None:
        lists = (args.metadata, args.tensors, args.map, args.search, args.ctx_size)
        if any(lists) or args.cache_type != "F16":
            tell(
                "--key prints one value alone, so the flags for lists and the cache have no effect."
            )
        check_names("key", [args.key], file.metadata)
        value = file.metadata[args.key]
        return show(value) if isinstance(value, str) and not args.json else show_json(value)
    if args.search and not (args.metadata or args.tensors):
        args.metadata = args.tensors = True
    return _as_json(file, args) if args.json else _as_text(file, args)


def _as_text(file: GGUFFile, args: argparse.Namespace) -> None:
    facts = overview(file, args.ctx_size or None, args.cache_type)
    show(listing.table([("Name", facts.name), *listing.overview_facts(facts)]))
    if args.metadata:
        keys = listing.key_rows(file, args.search)
        _section("Metadata", [(row.key, row.type, row.brief) for row in keys])
    if args.tensors and file.parts:
        tensors = listing.tensor_rows(file, args.search)
        _section(
            "Tensors", [(t.name, t.type, listing.shape(t), words.size(t.nbytes)) for t in tensors]
        )
    for part in file.parts if args.map else ():
        rows = [(r.name, f"{r.start:,}", words.size(r.size)) for r in regions(part)]
        _section(f"Where each part starts in {part.location}", rows)


def _as_json(file: GGUFFile, args: argparse.Namespace) -> None:
    report = asdict(overview(file, args.ctx_size or None, args.cache_type))
    if args.metadata:
        report["metadata"] = {
            r.key: file.metadata[r.key] for r in listing.key_rows(file, args.search)
        }
    if args.tensors:
        report["tensors"] = [
            {
                "name": t.name,
                "type": t.type,
                "shape": t.shape,
                "offset": t.offset,
                "bytes": t.nbytes,
            }
            for t in listing.tensor_rows(file, args.search)
        ]
    if args.map:
        report["map"] = {
            str(part.location): list(map(asdict, regions(part))) for part in file.parts
        }
    show_json(report)


def _section(title: str, rows: Sequence[Sequence[str]]) -> None:
    show(f"\n{title}\n{listing.table(rows) or '(none)'}")
