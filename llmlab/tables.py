"""Writing rows as CSV, Markdown or LaTeX. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llmlab.errors import InputError
from llmlab.files import PathLike, as_path, check_not_input, replacing
from llmlab.phrases import printable

SUFFIXES = (".csv", ".md", ".tex")
ALWAYS = 5  # the first columns stay in the table: the name, and the figures
Rows = Sequence[Mapping[str, Any]]
_IN_LATEX = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum"}
_IN_LATEX |= {"<": "textless", ">": "textgreater", "|": "textbar"}


def write_table(
    path: PathLike,
    rows: Rows,
    made_with: Mapping[str, Any],
    remarks: Sequence[str],
    overwrite: bool,
    inputs: Iterable[Path],
) -> Path:
    """A CSV has `made_with` as more columns. The others list it under the table, with the `remarks`."""
    if (suffix := (path := as_path(path)).suffix.lower()) not in SUFFIXES:
        raise InputError(f"Give a name that ends in {', '.join(SUFFIXES)}, and not {path.name!r}.")
    check_not_input(path, inputs)
    if suffix == ".csv":
        text = _csv([{**row, **made_with, "remarks": " ".join(remarks)} for row in rows])
    else:  # on a page, a column that says the same in every row goes underneath
        same = {n: v for n, v in list(rows[0].items())[ALWAYS:] if all(row[n] == v for row in rows)}
        facts = [
            f"{name}: {value}" for name, value in {**same, **made_with}.items() if value is not None
        ]
        table = [list(columns := [name for name in rows[0] if name not in same])]
        table += [[_cell(row[name]) for name in columns] for row in rows]
        text = (_markdown if suffix == ".md" else _latex)(table, [*remarks, *facts])
    with replacing(path, overwrite) as file:
        file.write(text.encode(errors="backslashreplace"))
    return path


def _cell(value: Any) -> str:
    return f"{value:.3f}" if isinstance(value, float) else "" if value is None else str(value)


def _on_one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def _csv(rows: Rows) -> str:
    def safe(value: Any) -> Any:  # a spreadsheet would run such a cell as a formula
        return (
            f"'{value}"
            if isinstance(value, str) and re.match(r"\s*[=+\-@]\s*\S|[\t\r]", value)
            else value
        )

    writer = csv.writer(text := io.StringIO())
    writer.writerows([list(rows[0]), *(list(map(safe, row.values())) for row in rows)])
    return text.getvalue()


def _markdown(table: list[list[str]], below: list[str]) -> str:
    def safe(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", _on_one_line(text))

    lines = [f"| {' | '.join(map(safe, row))} |" for row in table]
    lines.insert(1, "|---" * len(table[0]) + "|")
    return "\n".join([*lines, "", *(f"- {safe(line)}" for line in below), ""])


def _latex(table: list[list[str]], below: list[str]) -> str:
    def safe(text: str) -> str:
        text = re.sub(
            r"[\\~^<>|&%$#_{}]",
            lambda c: f"\\{_IN_LATEX[c[0]]}{{}}" if c[0] in _IN_LATEX else f"\\{c[0]}",
            _on_one_line(text),
        )
        # The line break before it would take either of these for its own argument.
        return "{}" + text if text.startswith(("[", "*")) else text

    head, *body = (" & ".join(map(safe, row)) + r" \\" for row in table)
    start = r"\begin{tabular}{" + "l" * len(table[0]) + "}"
    lines = [start, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*lines, *(f"% {_on_one_line(line)}" for line in below), ""])
