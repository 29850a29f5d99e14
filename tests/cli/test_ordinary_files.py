"""Files as editors, Windows and `cat` leave them."""

import codecs
import json
import subprocess
import sys
from pathlib import Path

import pytest

from llmlab import LLMLabError
from llmlab.doctor.checks.training import MOST_EXAMPLES, read_examples
from llmlab.files import read_text

EXAMPLES = [{"text": f"café {n}"} for n in range(300)]
BOM = codecs.BOM_UTF8


def line(value, **options):
    return json.dumps(value, ensure_ascii=False, **options).encode()


@pytest.mark.parametrize(
    "between",
    [b"\n", b"\n\n", b"\r\n \t\r\n\r\n", b"\n" + BOM, BOM, b"\n" + BOM + b"\n" + BOM, b"\r"],
    ids=["plain", "blank", "windows", "marks", "marks alone", "empty files", "returns"],
)
@pytest.mark.parametrize("count", [150, 300])
def test_every_example_that_will_be_checked_is_read(tmp_path, between, count):
    (path := tmp_path / "a.jsonl").write_bytes(BOM + between.join(map(line, EXAMPLES[:count])))
    enough = MOST_EXAMPLES + 1  # one more shows that there are more
    assert read_examples(path)[:enough] == EXAMPLES[:count][:enough]


def test_the_rest_of_a_long_file_is_not_read(tmp_path):
    (path := tmp_path / "a.JSONL").write_bytes(b"\n\n".join([*map(line, EXAMPLES), b"\xff{"]))
    assert read_examples(path) == EXAMPLES[: MOST_EXAMPLES + 1]


@pytest.mark.parametrize("values", [EXAMPLES, [EXAMPLES]], ids=["one after another", "a list"])
def test_indented_json_is_not_cut_in_the_middle_of_a_value(tmp_path, values):
    (path := tmp_path / "a.jsonl").write_bytes(b"\n".join(line(v, indent=2) for v in values))
    assert read_examples(path) == EXAMPLES


@pytest.mark.slow
def test_a_fault_at_the_end_of_a_file_with_blank_lines_is_found(command, tiny_path, tmp_path):
    chat = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "hi"}]
    examples = [{"messages": chat}] * 149 + [{"messages": chat, "text": "hello hi"}]
    (path := tmp_path / "a.jsonl").write_bytes(b"\n\n".join(map(line, examples)))
    assert "examples[149]" in command("doctor", tiny_path, "--examples", path)[1]


def test_joined_messages_keep_a_mark_that_is_part_of_their_text(command, tiny_path, tmp_path):
    messages = [{"role": "system", "content": "a\ufeffb"}, {"role": "user", "content": "hello"}]
    (joined := tmp_path / "a.jsonl").write_bytes(
        b"".join(BOM + line(m) + b"\r\n" for m in messages)
    )
    (clean := tmp_path / "a.json").write_bytes(line(messages))
    got, wanted = (command("render", "-m", tiny_path, "--messages", p) for p in (joined, clean))
    assert got == wanted
    assert "a\ufeffb" in got[1]


def test_a_line_that_is_not_json_is_named_by_its_number_in_the_file(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b'\n{"text": "a"}\r\n\r\n{"text": b}\n')
    with pytest.raises(LLMLabError, match="line 4 column 10"):
        read_examples(path)


@pytest.mark.parametrize("start", [b"", BOM])
@pytest.mark.parametrize("lines_before", [0, 3, 5000])
def test_the_offset_of_a_byte_that_is_not_utf8_counts_from_the_start(tmp_path, start, lines_before):
    data = start + "é and more\r\n".encode() * lines_before + b"caf\xe9 au lait"
    (path := tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(LLMLabError, match=rf"see byte {data.index(0xE9)}\)"):
        read_text(path)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no full disk to write to")
@pytest.mark.parametrize(
    "words", [["inspect"], ["run", "-p", "a", "-n", "9", "--kernels", "numpy"]]
)
def test_output_to_a_full_disk_is_one_sentence(tiny_path, words):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "llmlab", *words, "-m", tiny_path]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert done.stderr == "error: Cannot write the output: No space left on device.\n"
