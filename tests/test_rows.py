"""Data sets as editors, spreadsheets, `cat` and cut downloads leave them."""

import json

import pandas as pd
import pytest

from llmlab import LLMLabError, rows
from llmlab.rows import Rows

ROWS = [{"prompt": f"café, {n}", "completion": 'a "b";\nc'} for n in range(3000)]
BOM = "\ufeff"


def read(folder, name, content):
    (path := folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(Rows("rows", path, ("prompt", "completion", "text")))


def values(*arguments):
    return [row.problem or row.value for row in read(*arguments)]


def line(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


@pytest.mark.parametrize(
    "between", ["\n", "\r\n \t\r\n\r\n", f"\n{BOM}", BOM, f"\n{BOM}\n{BOM}", "\r"]
)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_values_one_after_another(tmp_path, between, indent):
    assert (
        values(tmp_path, "a.jsonl", BOM + between.join(line(r, indent=indent) for r in ROWS))
        == ROWS
    )


@pytest.mark.parametrize("indent", [None, 0, 4])
def test_a_json_list(tmp_path, indent):
    assert values(tmp_path, "a.json", line(ROWS, indent=indent)) == ROWS


def test_a_list_of_messages_or_of_ids_is_one_row(tmp_path):
    chat = [{"role": "user", "content": "a"}, {"content": "b", "role": "assistant"}]
    assert (
        values(tmp_path, "a", line(chat))
        == values(tmp_path, "a", "\n".join(map(line, chat)))
        == [chat]
    )
    assert values(tmp_path, "a", f"{line(chat)}\n[1, 2]") == values(
        tmp_path, "a", line([chat, [1, 2]])
    )


@pytest.mark.parametrize(
    "bad", [b'{"text": b}', b'{"text": "a', b'{"text": [1,', b"oops", b'{"text": "\xff"}']
)
def test_a_bad_line_is_named_and_the_rest_is_read(tmp_path, bad):
    found = read(
        tmp_path, "a.jsonl", b'\n{"text": "a"}\r\n\r\n%b\n%b\n{"text": "b"}\n{"te' % (bad, bad)
    )
    assert [(row.line, not row.problem) for row in found] == [
        (2, 1),
        (4, 0),
        (5, 0),
        (6, 1),
        (7, 0),
    ]


def test_a_bad_item_of_a_list(tmp_path):
    text = line(ROWS[:4], indent=2).replace('"café, 1"', "café")
    assert [(row.line, not row.problem) for row in read(tmp_path, "a", text)] == [
        (2, 1),
        (6, 0),
        (10, 1),
        (14, 1),
    ]
    assert "cut short" in values(tmp_path, "a", line(ROWS[:2])[:-1])[-1]
    for bad in ('"café, 0"', '"café, 70"'):
        assert "rest of its line" in values(tmp_path, "a", line(ROWS).replace(bad, "café"))[-1]


def test_a_row_past_the_limit_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW", 100_000)
    for name, row in (("a.jsonl", '"{}"'), ("a.txt", "{}")):
        found = values(tmp_path, name, "\n".join(row.format(t) for t in ("a", "b" * 900_000, "c")))
        assert (found[::2], "longer than the limit" in found[1]) == (["a", "c"], True)


@pytest.mark.parametrize("sep", ",;\t")
@pytest.mark.parametrize("title", ["", "My data\r\n\r\n", "sep=;\n", "Prompt\n"])
def test_a_csv(tmp_path, sep, title):
    table = pd.DataFrame(ROWS[:30]).rename(columns=lambda name: f" {name.title()}")
    text = table.to_csv(sep=sep, index=False, lineterminator="\r\n") + f"{sep}\n\n"
    assert values(tmp_path, "a.CSV", BOM + title + text) == ROWS[:30]


def test_a_csvs_bad_rows_and_headers(tmp_path):
    found = read(tmp_path, "a.csv", 'prompt,completion\na,b,c\n"a\nb",c\nd\ne,f\n"g,h\ni,j')
    assert [(row.line, not row.problem) for row in found] == [
        (2, 0),
        (3, 1),
        (5, 0),
        (6, 1),
        (7, 0),
    ]
    for content, words in (
        ("a,b\n1,2", "needs a header"),
        ("text,Text\n1,2", "two columns"),
        ("text".encode("utf-16"), "UTF-8"),
    ):
        with pytest.raises(LLMLabError, match=words):
            read(tmp_path, "a.csv", content)


def test_parquet_and_tables_in_memory(tmp_path):
    data = pd.DataFrame(ROWS).to_parquet()
    assert values(tmp_path, "a.parquet", data) == ROWS
    assert [row.value for row in Rows("rows", pd.DataFrame(ROWS), ())] == ROWS
    with pytest.raises(LLMLabError, match="whole Parquet"):
        read(tmp_path, "a.parquet", data[:-100])
    with pytest.raises(LLMLabError, match="one split"):
        Rows("rows", {"train": ROWS}, ())
