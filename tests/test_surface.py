"""What a release's docs show keeps working: its names, their arguments, and its flags.

`samples/surface.txt` lists them. Take a line out only with an upgrade step in the changelog.
"""

import argparse
import importlib
import inspect
import re
from pathlib import Path

import pytest

import llmlab
from tests.server.talk import HELLO, served

LINES = (Path(__file__).parent / "samples/surface.txt").read_text().splitlines()


def things(model, server, folder):
    """One of each kind of object, reached as a user reaches it, whatever its class is called."""
    context = llmlab.Context(model)
    prompt = model.prompt(HELLO)
    run, report = (
        context.complete(prompt, max_tokens=2, seed=0),
        llmlab.diagnose(model, prompt="a " * 9, n_ctx=4),
    )
    return {
        "llmlab": llmlab, "gguf": llmlab.gguf, "quant": llmlab.quant, "model": model,
        "tokenizer": model.tokenizer, "token": prompt.tokens[0], "template": model.template,
        "prompt": prompt, "span": prompt.spans[0], "context": context, "slot": context.slots[0],
        "stream": context.stream("a", max_tokens=1), "run": run, "step": run.steps[0],
        "alternative": run.steps[0].choice, "stop": run.stop, "cache": run.cache,
        "trace": run.trace(), "sampling": run.sampling, "report": report,
        "repair": report.repair(folder / "fixed.gguf"),
        "finding": report.findings[0], "file": model.file, "tensor": model.file.tensors["output.weight"],
        "diff": llmlab.diff(prompt, prompt), "activations": model.activations("a"),
        "geometry": model.geometry, "size": model.kv_size(), "server": server,
        "remote": llmlab.connect(server.url),
    }  # fmt: skip


def arguments(function):
    """Their names in order, with * before those that must be named."""
    listed = inspect.signature(function).parameters.values()
    marks = {inspect.Parameter.KEYWORD_ONLY: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return [
        marks.get(each.kind, "") + (each.name * (each.kind != each.VAR_KEYWORD)) for each in listed
    ]


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"llmlab.cli.{command}").configure(parser)
    return {flag for action in parser._actions for flag in action.option_strings}


@pytest.mark.slow
def test_every_name_is_there_and_takes_its_arguments(model, tmp_path):
    names = [re.fullmatch(r"(\w+)\.(\w+)(?:\((.*)\))?", line) for line in LINES if "." in line]
    assert len(names) > 150
    with served(model) as (server, _):
        found = things(model, server, tmp_path)
        for holder, name, released in (each.groups() for each in names):
            member = getattr(found[holder], name)
            if released:
                then, now = released.split(", "), arguments(member)
                in_order = [each for each in then if each[0] != "*"]
                assert now[: len(in_order)] == in_order, (holder, name)
                assert {n.lstrip("*") for n in then} <= {n.lstrip("*") for n in now}, (holder, name)


@pytest.mark.parametrize(
    "line", [line for line in LINES if ":" in line], ids=lambda s: s.split(":")[0]
)
def test_every_flag_is_there(line):
    command, _, released = line.partition(":")
    assert set(released.split()) <= flags(command)
