"""The process in which templates run. `supervisor.py` starts it, and says why.

Each request arrives pickled on stdin, and each answer leaves as a line of JSON. The tasks
are few: `check` compiles a template and lists its variables, `render` runs it, and `trace` finds origins.
"""

import faulthandler
import json
import pickle
import signal
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import groupby
from typing import Any

import jinja2
from jinja2 import meta, nodes

from llmlab.templates.environment import (
    GENERATION,
    MAX_TEXT,
    OLLAMA,
    REASONING,
    TRANSFORMERS,
    TooLarge,
    in_dialect,
    make_environment,
)
from llmlab.templates.go import ollama as go
from llmlab.templates.go.syntax import GoError
from llmlab.templates.traced import joined, runs_of, tag_input
from llmlab.templates.tracing import compile_traced
from llmlab.templates.undefined import lost_inputs, noting_undefined

AS_BOOLEAN, AS_DATA = "as a boolean", "as data"
_EXISTENCE_TESTS = ("defined", "undefined", "none")
_generated: list[int] = []  # the length of each {% generation %} block since the last chunk of text


def main(max_memory: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the user's program
    with suppress(ImportError, ValueError, OSError):  # not every system has this memory limit
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (max_memory, max_memory))
    tasks: dict[str, Any] = {
        task.__name__: task for task in (check, check_go, render, render_many, trace)
    }
    with suppress(EOFError):
        while True:
            name, arguments, seconds = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(30 * seconds + 5, exit=True)  # if the supervisor dies
            try:
                answer = json.dumps({"value": tasks[name](*arguments)})
            except Exception as error:  # a template is a program, and can fail in any way
                answer = json.dumps(_failure(error))
            faulthandler.cancel_dump_traceback_later()
            print(answer, flush=True)


@lru_cache(maxsize=128)
def check(source: str) -> tuple[list[str], list[str]]:
    """Compile a template. Gives the variables that it reads, and those of them that are switches."""
    _compiled(source, TRANSFORMERS, False)
    tree = make_environment().parse(source)
    switches = _find_switches(tree)  # first, since Jinja's own search changes the tree
    names = meta.find_undeclared_variables(tree)
    return sorted(names), sorted(names & switches)


def check_go(source: str) -> tuple[list[str], bool]:
    """Parse a Go template. Gives the variables that it reads, and whether Ollama lets it think."""
    return go.variables_of(source), go.can_think(source)


def render(source: str, dialect: str, inputs: dict[str, Any], now: datetime) -> str:
    if dialect == OLLAMA:
        return go.render(source, _untagged(inputs), now)
    return "".join(_chunks(_compiled(source, dialect, False), dialect, _untagged(inputs), now))


def render_many(
    source: str, dialect: str, many: list[dict[str, Any]], now: datetime
) -> list[dict[str, Any]]:
    """Render for each of the inputs. Gives a failure, or the text and its {% generation %} ranges."""

    def one(inputs: dict[str, Any]) -> dict[str, Any]:
        try:
            if dialect == OLLAMA:
                return {"value": (render(source, dialect, inputs, now), [])}
            ranges: list[tuple[int, int]] = []
            chunks = _chunks(_compiled(source, dialect, False), dialect, inputs, now, ranges)
            return {"value": ("".join(chunks), ranges)}
        except Exception as error:
            return _failure(error)

    return list(map(one, many))


def trace(
    source: str, dialect: str, inputs: dict[str, Any], now: datetime
) -> tuple[str, list[Any], list[str]]:
    """Render with origins. Gives the text, its runs of (length, origin), and warnings of lost inputs."""
    # bos_token and the like count as the template's own text, so they get no path.
    inputs = {
        k: tag_input(value, None if k.endswith("_token") else k) for k, value in inputs.items()
    }
    with noting_undefined() as lookups:
        if dialect == OLLAMA:
            text = go.render(source, inputs, now)
        else:
            text = joined(_chunks(_compiled(source, dialect, True), dialect, inputs, now))
    groups = groupby(runs_of(text), key=lambda run: run[1])
    runs = [(sum(length for length, _ in same), origin) for origin, same in groups]
    printed = {origin.path for _, origin in runs if origin.path}
    return text, runs, lost_inputs(lookups, inputs, printed, source)


@lru_cache(maxsize=128)
def _compiled(source: str, dialect: str, traced: bool) -> jinja2.Template:
    if traced:
        return compile_traced(source, dialect)
    environment = make_environment(dialect=dialect)
    environment.filters[GENERATION] = _note_generated
    return environment.from_string(in_dialect(environment.parse(source), environment, source))


def _note_generated(text: str) -> str:
    _generated.append(len(text))
    return text


def _untagged(value: Any) -> Any:
    if isinstance(value, dict):
        return {_untagged(key): _untagged(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_untagged, value))
    return str.__str__(value) if isinstance(value, str) else value


def _chunks(
    template: jinja2.Template,
    dialect: str,
    inputs: dict[str, Any],
    now: datetime,
    generated: list[tuple[int, int]] | None = None,
) -> list[str]:
    """As in transformers, a range in `generated` starts after what has been printed so far.

    So a {% generation %} within a macro or a {% set %} is placed too early, here as there.
    """
    messages = inputs["messages"]
    _generated.clear()
    if dialect == TRANSFORMERS:
        messages = list(map(_with_both_names_for_reasoning, messages))
    chunks, size = [], 0
    for chunk in template.generate(
        inputs, messages=messages, strftime_now=lambda f: now.strftime(f)
    ):
        chunks.append(chunk)
        if generated is not None and _generated:
            generated += [(size, size + length) for length in _generated]
            _generated.clear()
        if (size := size + len(chunk)) > MAX_TEXT:
            raise TooLarge(size)
    return chunks


def _with_both_names_for_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    given = [message[name] for name in REASONING if name in message]
    return {"thinking": given[0], **message, "reasoning_content": given[0]} if given else message


def _failure(error: Exception) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__)
    line = next((frame.lineno for frame in frames[::-1] if frame.filename == "<template>"), None)
    if isinstance(error, GoError):
        kind = "syntax" if error.is_syntax else "failed"
        return {"kind": kind, "message": str(error), "line": error.line}
    if isinstance(error, jinja2.TemplateSyntaxError):
        return {"kind": "syntax", "message": error.message, "line": error.lineno}
    if isinstance(error, RecursionError | SyntaxError):  # Python's own limits on nesting
        return {"kind": "failed", "message": "it is nested too deeply", "line": line}
    kind = "memory" if isinstance(error, MemoryError) else "failed"
    return {"kind": kind, "message": str(error)[:2000], "line": line}


def _find_switches(tree: nodes.Template) -> set[str]:
    """A template's switches: the variables that it only ever takes as true or false."""
    uses: dict[str, set[str]] = defaultdict(set)
    for name, use in _uses(tree, None):
        uses[name].add(use)

    def ends_in(name: str, seen: set[str]) -> set[str]:
        """How `name` is used in the end, following it through the variables that it is copied to."""
        seen.add(name)
        copies = uses.get(name, set()) - {AS_BOOLEAN, AS_DATA} - seen
        own = uses.get(name, set()) & {AS_BOOLEAN, AS_DATA}
        return own.union(*(ends_in(copy, seen) for copy in copies))

    return {name for name in uses if ends_in(name, set()) == {AS_BOOLEAN}} - _own_names(tree)


def _own_names(tree: nodes.Template) -> set[str]:
    """The template's local variables: it sets them before it reads them, and not from themselves."""
    first: dict[str, nodes.Name] = {}
    for name in tree.find_all(nodes.Name):
        first.setdefault(name.name, name)
    return {
        each.target.name
        for each in tree.find_all(nodes.Assign)
        if isinstance(each.target, nodes.Name)
        and first[each.target.name] is each.target
        and sum(name.name == each.target.name for name in each.find_all(nodes.Name)) == 1
    }


def _uses(node: nodes.Node, use: str | None) -> Iterator[tuple[str, str]]:
    """Each name under `node` with its use, given the `use` that is made of `node`'s own value."""
    if name := _name_of(node):
        if use:
            yield name, use
        if isinstance(node, nodes.Name):
            return
    for field in node.fields:
        for child in node.iter_child_nodes(only=(field,)):
            yield from _uses(child, _use_of(node, field, use))


def _use_of(node: nodes.Node, field: str, use: str | None) -> str | None:
    """What `node` does with the value in one of its fields. None says nothing either way."""
    match node, field:
        case (nodes.Not(), _) | (_, "test"):
            return AS_BOOLEAN
        case (nodes.And() | nodes.Or() | nodes.CondExpr(), _):
            return use
        case (nodes.Filter(name="default" | "d"), "node"):
            return use
        case (nodes.Assign(target=target), "node"):
            return _name_of(target) or AS_DATA
        case (nodes.Assign(), "target"):
            return None
        case (nodes.Test(name=test), "node") if test in _EXISTENCE_TESTS:
            return None
        case (nodes.Test(name="true" | "false" | "boolean"), "node"):
            return AS_BOOLEAN
        case (nodes.Test(args=[nodes.Const(value=bool())]), "node"):
            return AS_BOOLEAN
        case (nodes.Compare(ops=[nodes.Operand(expr=nodes.Const(value=bool()))]), "expr"):
            return AS_BOOLEAN
    return AS_DATA


def _name_of(node: nodes.Node) -> str | None:
    """The name of a variable or of a namespace's field. None for any other node."""
    match node:
        case nodes.Name(name=name):
            return name
        case (
            nodes.NSRef(name=name, attr=attr) | nodes.Getattr(node=nodes.Name(name=name), attr=attr)
        ):
            return f"{name}.{attr}"
    return None


if __name__ == "__main__":
    main(int(sys.argv[1]))
