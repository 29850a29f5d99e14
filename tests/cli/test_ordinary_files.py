"""Files as editors, Windows and `cat` leave them."""

import codecs
import json
import subprocess
import sys
from pathlib import Path

import pytest

from llmlab import LLMLabError
from llmlab.files import read_text

BOM = codecs.BOM_UTF8


def line(value, **options):
    return json.dumps(value, ensure_ascii=False, **options).encode()


def test_joined_messages_keep_a_mark_that_is_part_of_their_text(command, tiny_path, tmp_path):
    messages = [{"role": "system", "content": "a\ufeffb"}, {"role": "user", "content": "hello"}]
    (joined := tmp_path / "a.jsonl").write_bytes(
        b"".join(BOM + line(m) + b"\r\n" for m in messages)
    )
    (clean := tmp_path / "a.json").write_bytes(line(messages))
    got, wanted = (command("render", "-m", tiny_path, "--messages", p) for p in (joined, clean))
    assert got == wanted
    assert "a\ufeffb" in got[1]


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
