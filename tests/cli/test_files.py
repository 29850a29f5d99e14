"""The commands that look at a file or copy it."""

import json
import re

import pytest

import llmlab
from tests import tiny


def test_inspect_gives_the_facts_and_searches(command, tiny_path):
    code, out, _ = command("inspect", tiny_path, "-c", 4096, "--search", "HELL")
    assert code == 0
    assert "1 MiB for 4,096 positions in F16" in out
    assert '[261] "hell", [262] "hello"' in out
    assert "llama.block_count" not in out


def test_inspect_prints_json(command, model):
    report = json.loads(
        command("inspect", "-m", model.file.path, "--json", "--tensors", "--metadata", "--map")[1]
    )
    assert report["parameters"] == 2 * 267 * 64 + 64 + 2 * (2 * 64 + 2 * 64 * 96 + 3 * 64 * 96)
    assert report["bits_per_weight"] == 32
    assert report["tensors"][0]["shape"] == [267, 64]
    assert report["metadata"] == model.file.metadata


def test_inspect_prints_one_value_and_suggests_a_key(command, tiny_path):
    assert (
        command("inspect", tiny_path, "--key", "tokenizer.chat_template")[1] == tiny.CHATML + "\n"
    )
    assert "mean general.name" in command("inspect", tiny_path, "--key", "general.nam")[2]


def test_inspect_says_that_a_download_is_incomplete(command, tiny_path, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(tiny_path.read_bytes()[:-1000])
    assert "1,000 bytes are missing" in command("inspect", tmp_path / "cut.gguf")[1]


@pytest.mark.parametrize(
    "flags",
    [["--metadata", "--tensors", "--map"], ["--key", "general.name"], ["--json", "--metadata"]],
)
def test_inspect_shows_escapes_as_text(command, tmp_path, flags):
    odd = "\x1b[2J\x9b\udcff"
    path = tiny.write(
        tmp_path / "a.gguf",
        {"general.name": odd, odd: [odd], "n": float("nan")},
        {odd: tiny.np.ones(2)},
    )
    out = command("inspect", path, *flags)[1]
    assert "[2J" in out
    assert not set(odd) - set("[2J") & set(out)


def test_tokenize(command, tiny_path):
    def tokenize(*flags):
        return command("tokenize", "-m", tiny_path, "-p", r"hello w\n<|im_end|>", *flags)[1]

    assert tokenize() == "    262  hello\n    263  ·w\n     13  ↵\n      2  <|im_end|>  (special)\n"
    assert tokenize("--ids") == "[262, 263, 13, 2]\n"
    assert len(json.loads(tokenize("--ids", "--no-parse-special"))) == 13
    assert "1  he ll o\n" in tokenize("--merges")
    assert json.loads(tokenize("--json"))[1] == {
        "id": 263, "text": " w", "start": 5, "end": 7, "bytes": [32, 119], "type": "normal",
    }  # fmt: skip


def test_quantize_and_copy(command, tiny_path, tmp_path):
    code, out, err = command("quantize", tiny_path, tmp_path / "q.gguf", "q4_k_m")
    assert (code, out) == (0, f"{tmp_path / 'q.gguf'}\n")
    assert "Q5_0" in err
    command(
        "quantize",
        tmp_path / "q.gguf",
        tmp_path / "c.gguf",
        "COPY",
        "--override-kv",
        "general.name=str:new",
    )
    assert llmlab.load(tmp_path / "c.gguf").name == "new"
    assert "Did you mean Q4_K_M" in command("quantize", tiny_path, tmp_path / "x", "Q4_KM")[2]


def test_search_puts_the_closest_tokens_first_and_knows_how_a_space_is_spelled(command, smol):
    assert re.search(
        r'\] +\[\d+\] "cat", .* and \d+ more',
        command("inspect", "--search", "cat")[1],
        re.IGNORECASE,
    )
    assert '[7042] " Paris"' in command("inspect", "--search", " Paris")[1]
