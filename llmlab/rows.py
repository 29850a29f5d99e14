"""Reading a data set one row at a time, from JSON, JSON Lines, CSV, Parquet, text or any iterable.

A row that cannot be read has a `problem`, and the rows after it are still read.
"""

import ast
import csv
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from importlib.util import find_spec
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from llmlab.checks import some_of
from llmlab.errors import FileError, InputError, UnsupportedError
from llmlab.files import as_path, first_bytes, reporting
from llmlab.phrases import how_to_install

MAX_ROW = 32 * 2**20  # characters
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # what Python puts in place of such a byte
_TOO_LONG = f"It is longer than the limit of {MAX_ROW:,} characters"
# Files that were joined with `cat` may each have a byte-order mark.
_GAP = re.compile(r"[\s\ufeff,]*")
_LIST_START = re.compile(r"\[\s*")
_MESSAGE_START = re.compile(r'\d|\{\s*"(role|from|content|value)"')
_OF_A_MESSAGE = (("role", "content"), ("from", "value"))


class Row(NamedTuple):
    value: Any
    line: int | None = None  # where it starts in its file
    problem: str | None = None
    size: int = 1  # its share of `Rows.total`


class Rows:
    """The rows of a file or an iterable. `columns` are the names by which a CSV's header is known."""

    def __init__(
        self, what: str, source: Any, columns: Collection[str], is_json: bool = False
    ) -> None:
        self.path = as_path(source) if isinstance(source, str | os.PathLike) else None
        if hasattr(source, "to_dict") and hasattr(source, "columns"):  # pandas would give the names
            source = source.astype(object).where(source.notna(), None).to_dict("records")
        elif hasattr(source, "iloc"):  # a pandas Series, whose index may be in any order
            source = source.tolist()
        elif isinstance(source, Mapping) and _is_batch(source):
            source = [
                dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True)
            ]
        if self.path and self.path.is_dir():
            raise FileError(
                f"{self.path} is a folder. Name one file, or in Python give datasets.load_from_disk(folder)."
            )
        if not self.path and (isinstance(source, Mapping | bytes) or not _is_iterable(source)):
            splits = isinstance(source, Mapping) and "train" in source
            advice = ' Give one split, such as data["train"].' * splits
            raise InputError(f"{what} must be a list of rows, or a file's name.{advice}")
        self._source, self._columns = source, columns
        self._is_json = is_json  # whatever the file's name
        self.can_repeat = self.path.is_file() if self.path else not isinstance(source, Iterator)
        self.total, self.unit = len(source) if isinstance(source, Sized) else 0, "rows"
        self._is_parquet = bool(self.path) and first_bytes(as_path(source), 4) == b"PAR1"
        if self.path:
            with reporting("read", self.path):
                self.total, self.unit = self.path.stat().st_size, "B"
            if first_bytes(self.path, 2) in (b"\xff\xfe", b"\xfe\xff", b"\x1f\x8b", b"PK"):
                raise FileError(f"{self.path} is not UTF-8 text. Unpack it, or save it as UTF-8.")

    def __iter__(self) -> Iterator[Row]:
        rows = self._each()
        if self.path and (first := next(rows, None)):
            if is_message(first.value):  # one conversation, with a message on each line
                whole = [first, *islice(rows, 10_000)]
                is_chat = all(is_message(row.value) for row in whole)
                yield from [Row([row.value for row in whole], first.line)] if is_chat else whole
            else:
                yield first
        yield from rows

    def _each(self) -> Iterator[Row]:
        if not self.path:
            yield from map(Row, self._source)
            return
        if self._is_parquet:
            yield from _parquet(self.path, self.total)
            return
        suffix = "" if self._is_json else self.path.suffix.lower()
        with (
            reporting("read", self.path),
            self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file,
        ):
            if suffix in (".csv", ".tsv"):
                yield from _table(file, self._columns)
            else:
                yield from _lines(file) if suffix == ".txt" else _JSONReader(file)

    def __getitem__(self, index: int) -> Row:
        """A file is read again as far as that row."""
        if (
            not self.path
            and isinstance(self._source, Sized)
            and hasattr(self._source, "__getitem__")
        ):
            return Row(self._source[index])
        if row := next(islice(self, index, None), None):
            return row
        raise FileError("The data has changed since it was read. Read it again.")


def as_list(value: Any) -> Any:
    """A list from an array, or from a cell that holds one as JSON or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value.tolist() if hasattr(value, "tolist") else value


def is_message(value: object) -> bool:
    return isinstance(value, dict) and any({*pair} <= value.keys() for pair in _OF_A_MESSAGE)


def _is_batch(columns: Mapping[Any, Any]) -> bool:
    """Whether it is what a collator gives: input_ids and the rest, each as [rows, tokens]."""
    first = as_list(columns.get("input_ids"))
    is_table = isinstance(first, list) and bool(first) and isinstance(first[0], list)
    return is_table and all(isinstance(c, Sized) and len(c) == len(first) for c in columns.values())


def _is_iterable(source: object) -> bool:
    """PyTorch's data sets have only __getitem__."""
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def _checked(value: Any, line: int, text: str) -> Row:
    if _NOT_UTF8.search(text):
        return Row(None, line, "It is not UTF-8. Save the file as UTF-8", len(text))
    return Row(value, line, _TOO_LONG if len(text) > MAX_ROW else None, len(text))


def _lines(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(_bounded_lines(file), 1):
        if line.strip():
            yield _checked(line.removesuffix("\n"), number, line)


def _bounded_lines(file: TextIO) -> Iterator[str]:
    """Each line. Of one that is past the limit, the rest is skipped."""
    while line := file.readline(MAX_ROW + 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(2**20)
        yield line


class _JSONReader:
    """Reads JSON values that follow each other, or the items of a list, through a sliding buffer."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._line = file, "", 0, 1
        self._column = 0  # of the buffer's first character

    def __iter__(self) -> Iterator[Row]:
        is_in_list = False
        while self._skip_gap():
            first = self._text[self._at]
            if first == "[" and not is_in_list and not self._opens_one_row():
                is_in_list, self._at = True, self._at + 1
            elif first == "]" and is_in_list:
                is_in_list, self._at = False, self._at + 1
            else:
                row = self._row(is_in_list)
                is_in_list &= not (row.problem and not self._skip_gap())
                yield row
        if is_in_list:
            yield Row(None, self._line, "The list never closes, so the file is cut short", 0)

    def _opens_one_row(self) -> bool:
        """A list of messages or of ids is one row. Any other list holds the rows."""
        while True:
            start = _LIST_START.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._text.startswith("]", start):  # if that is the whole file, it has no rows
                return self._line > 1 or bool(self._text[start + 1 :].strip())
            try:
                first = json.JSONDecoder().raw_decode(self._text, start)[0]
                return isinstance(first, int) or is_message(first)
            except (ValueError, RecursionError) as error:
                if not (_is_cut(error) and len(self._text) <= MAX_ROW and self._read_more()):
                    return bool(_MESSAGE_START.match(self._text, start))

    def _row(self, is_in_list: bool) -> Row:
        line = self._line
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
                return _checked(value, line, self._take(end))
            except json.JSONDecodeError as error:
                problem = f"It is not valid JSON: {error.msg.removesuffix(' at').lower()}"
                is_cut = _is_cut(error)
            except (RecursionError, ValueError):
                problem, is_cut = "It is nested too deeply, or has a huge number", False
            if is_cut and len(self._text) - self._at > MAX_ROW:
                problem = _TOO_LONG
            elif is_cut and self._read_more():
                continue
            # The next row starts on the next line that is indented no further than this one,
            # and that does not merely close a bracket.
            indent = rf"[ \t\ufeff]{{0,{min(self._column_now(), 64)}}}"
            size = self._skip_to(re.compile(rf"\n(?={indent}[^\s}}\]])"))
            if self._line > line + 1:
                problem += f". Reading goes on at line {self._line:,}"
            elif is_in_list:
                problem += ". The rest of its line was not read"
            return Row(None, line, problem, size)

    def _skip_gap(self) -> bool:
        """Move to the next value, with enough of it at hand to see its kind. False at the end."""
        while True:
            self._take(_GAP.match(self._text, self._at).end())  # type: ignore[union-attr]
            if len(self._text) - self._at > 1000 or not self._read_more():
                return self._at < len(self._text)

    def _skip_to(self, pattern: re.Pattern[str]) -> int:
        skipped = 0
        while not (found := pattern.search(self._text, self._at)):
            skipped += len(self._take(max(self._at, len(self._text) - 100)))
            if not self._read_more():
                break
        return skipped + len(self._take(found.end() if found else len(self._text)))

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self._line += text.count("\n")
        return text

    def _column_now(self) -> int:
        newline = self._text.rfind("\n", 0, self._at)
        return self._column + self._at if newline < 0 else self._at - newline - 1

    def _read_more(self) -> bool:
        self._column, rest = self._column_now(), self._text[self._at :]
        more = self._file.read(max(2**16, len(rest)))  # doubling keeps a long row's time linear
        self._text, self._at = rest + more, 0
        return bool(more)


def _is_cut(error: Exception) -> bool:
    """Whether more of the text might make it valid JSON."""
    return isinstance(error, json.JSONDecodeError) and (
        error.pos > len(error.doc) - 16 or error.msg.startswith("Unterminated")
    )


def _table(file: TextIO, columns: Collection[str]) -> Iterator[Row]:
    """A CSV's rows as dicts. Its header is the early line that names the most known columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = _bounded_lines(file)
    start = list(islice(lines, 10))

    def names(number: int, delimiter: str) -> list[str]:
        return [
            cell.strip().lower()
            for cell in next(csv.reader([start[number][:9999]], delimiter=delimiter))
        ]

    # A line with an odd number of quotes opens a cell that goes on below.
    whole = len(list(takewhile(lambda line: line.count('"') % 2 == 0, start))) or len(start[:1])
    choices = [(number, delimiter) for number in range(whole) for delimiter in ",;\t"]
    choices = [choice for choice in choices if any(name in columns for name in names(*choice))]
    if not choices:
        raise FileError(
            f"{file.name} needs a header with some of the columns {some_of(list(columns), 20)}."
        )
    above, delimiter = max(choices, key=lambda c: len({*names(*c)}.intersection(columns)))
    header = names(above, delimiter)
    if twice := [name for name in columns if header.count(name) > 1]:
        raise FileError(f"{file.name} has two columns named {twice[0]}. Rename one.")
    reader = csv.reader(chain(start[above + 1 :], lines), delimiter=delimiter, strict=True)
    while True:
        line = above + reader.line_num + 2
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = above + reader.line_num + 1
            yield Row(None, line, f"It is not valid CSV ({error}), as far as line {last:,}")
            continue
        if any(cells[len(header) :]) or (
            0 < len(cells) < len(header) - header.count("") and "".join(cells).strip()
        ):
            problem = f"It has {len(cells)} cells, and the header has {len(header)}"
            yield Row(None, line, f"{problem}. Put quotes round any cell that holds {delimiter!r}")
        elif "".join(cells).strip():
            yield _checked(dict(zip(header, cells, strict=False)), line, delimiter.join(cells))


def _parquet(path: Path, size: int) -> Iterator[Row]:
    if not find_spec("pyarrow"):
        raise UnsupportedError(f'Parquet needs the extra "parquet". {how_to_install("parquet")}')
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20) as file:
            share = size // max(file.metadata.num_rows, 1)
            for batch in file.iter_batches(256):
                yield from (Row(value, size=share) for value in batch.to_pylist())
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise FileError(
            f"{path} is not a whole Parquet file ({error}). Download it again."
        ) from None
