import os
import re
import subprocess
import sys

import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError
from llmlab.sources.locate import choose
from tests import peers, tiny, web

HEADER = 600_000


@pytest.fixture
def big(server):
    """A header that takes three requests, and several times as many bytes of weights."""
    metadata, arrays = tiny.llama(layers=30)
    return tiny.write(server.folder / "my model.gguf", metadata | {"filler": "x" * HEADER}, arrays)


@pytest.mark.slow
@pytest.mark.parametrize("path", ["/my%20model.gguf", "/moved/my%20model.gguf?download=true"])
def test_only_the_header_is_fetched_until_the_weights_are_used(server, big, path):
    model = llmlab.load(server.url + path)
    assert model.prompt([{"role": "user", "content": "hello"}]).ids
    assert llmlab.explore(model).value.file_bytes == big.stat().st_size > 6 * HEADER
    assert HEADER < server.sent < 2 * HEADER
    assert np.array_equal(model.logits([5, 6]), llmlab.load(big).logits([5, 6]))
    server.sent = 0
    llmlab.load(server.url + path).logits([5])
    assert server.sent < 2 * HEADER


@pytest.mark.slow
def test_a_server_that_ignores_ranges_still_works(server, big, cache):
    server.ranges = False
    llmlab.load(f"{server.url}/{big.name}").logits([5])
    model = llmlab.load(f"{server.url}/{big.name}")
    assert np.array_equal(model.logits([5]), llmlab.load(big).logits([5]))
    assert len(list(cache.glob("*/*.gguf"))) == 1


@pytest.mark.slow
def test_a_download_that_broke_off_goes_on_from_there(server, big):
    model = llmlab.load(f"{server.url}/{big.name}")
    server.cut_after = 3_000_000
    with pytest.raises(LLMLabError, match="try again"):
        model.logits([5])
    server.cut_after, server.sent = None, 0
    assert np.array_equal(model.logits([5]), llmlab.load(big).logits([5]))
    assert server.sent == big.stat().st_size - 3_000_000


@pytest.mark.slow
def test_a_file_that_changed_is_not_mixed_with_its_old_header(server, big):
    model = llmlab.load(f"{server.url}/{big.name}")
    big.write_bytes(big.read_bytes()[:-4] + bytes(4))
    with pytest.raises(LLMLabError, match="changed on the server"):
        model.logits([5])


@pytest.mark.slow
def test_a_split_model_opens_from_any_shards_url(server, model):
    first, second, _ = tiny.split(model.file, server.folder)
    assert np.array_equal(llmlab.load(f"{server.url}/{second.name}").logits([5]), model.logits([5]))
    first.unlink()
    with pytest.raises(LLMLabError, match=f"missing: {first.name}"):
        llmlab.load(f"{server.url}/{second.name}")


@pytest.mark.parametrize(
    ("content", "words"), [(None, "404"), (b"<html>", "HTML"), (b"GGUF\3\0\0\0", "incomplete")]
)
def test_a_bad_answer_is_named_without_the_urls_secrets(server, content, words):
    if content:
        (server.folder / "a.gguf").write_bytes(content)
    with pytest.raises(LLMLabError, match=words) as caught:
        llmlab.load(server.url.replace("//", "//me:secret@") + "/a.gguf?token=secret")
    assert "secret" not in str(caught.value)


def test_a_server_that_is_down_is_named():
    with pytest.raises(LLMLabError, match=r"Could not fetch http://127\.0\.0\.1"):
        llmlab.load(f"http://127.0.0.1:{peers.free_port()}/a.gguf")


FILES = [
    "README.md", "m-BF16.gguf", "m-F16.gguf", "m.q4_k_m.gguf", "m-Q4_K_S.gguf", "m-IQ4_XS.gguf",
    "mmproj-F16.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf",
]  # fmt: skip


@pytest.mark.parametrize(
    ("tag", "index"),
    [
        ("", 3),
        ("Q4_K_M", 3),
        ("f16", 2),
        ("Q8_0", 7),
        ("mmproj-F16.gguf", 6),
        ("m-Q8_0-00002-of-00002.gguf", 8),
    ],
)
def test_a_tag_chooses_one_file(tag, index):
    assert choose("org/repo", FILES, tag, lambda name: name != FILES[6]) == FILES[index]


@pytest.mark.parametrize(("files", "tag"), [(FILES, "Q4_K"), (FILES[:3], "")])
def test_a_tag_that_does_not_choose_lists_the_choices(files, tag):
    with pytest.raises(LLMLabError, match=r"m-BF16.gguf, m-F16.gguf"):
        choose("org/repo", files, tag, lambda name: True)


@pytest.mark.slow
def test_a_gguf_repository_is_read_by_header_then_downloaded_then_used_offline(server, big, cache):
    big = big.rename(big.with_name("m-Q4_K_M.gguf"))

    def llmlab_with(endpoint, *arguments):
        env = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(cache), "HF_TOKEN": ""}
        env["HF_HUB_CACHE"] = str(cache / "hub")
        done = subprocess.run(
            [sys.executable, "-m", "llmlab", *arguments], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert llmlab_with(server.url, "inspect", "hf:org/repo", "--key", "llama.block_count") == "30\n"
    assert server.sent < 2 * HEADER
    run = ["run", "-m", "hf:org/repo:q4_k_m", "-p", "hello", "-n", "9", "--temp", "0"]
    assert llmlab_with(server.url, *run) == llmlab_with(
        f"http://127.0.0.1:{peers.free_port()}", *run
    )


@pytest.mark.parametrize("login", ["me:se/cret", "me:se#cret", "me:secret"])
def test_no_password_reaches_a_message(server, login):
    url = server.url.replace("//", f"//{login}@") + "/a.gguf?token=secret"
    for call in (lambda: llmlab.load(f" {url}"), lambda: llmlab.convert(url, "out.gguf")):
        with pytest.raises(LLMLabError, match=r"127\.0\.0\.1") as caught:
            call()
        assert not re.search("cret|:se|'se", str(caught.value))


@pytest.mark.slow
def test_without_a_stamp_the_cache_is_not_trusted(server, big):
    server.stamps = False
    llmlab.load(f"{server.url}/{big.name}").logits([5])
    big.write_bytes(big.read_bytes()[:-400] + bytes(400))
    assert np.array_equal(
        llmlab.load(f"{server.url}/{big.name}").logits([5]), llmlab.load(big).logits([5])
    )


def misbehave(server, most=None, total=None, content_range=None):
    """Have the server send at most `most` bytes of a range, and describe them in its own way."""

    class Handler(web.Handler):
        def answer(self, status, body, headers):
            if status == 206:
                start, size = re.match(r"bytes (\d+)-\d+/(\d+)", headers["Content-Range"]).groups()
                body = body[:most]
                usual = f"bytes {start}-{int(start) + max(len(body), 1) - 1}/{total or size}"
                headers["Content-Range"] = usual if content_range is None else content_range
            super().answer(status, body, headers)

    server.RequestHandlerClass = Handler


@pytest.mark.slow
@pytest.mark.parametrize(("most", "total"), [(200_000, None), (None, "*"), (200_000, "*")])
def test_short_ranges_and_ranges_with_no_total_are_put_together(server, big, most, total):
    misbehave(server, most, total)
    model = llmlab.load(f"{server.url}/{big.name}")
    assert (model.file.parts[0].size, model.file.parts[0].missing_bytes) == (big.stat().st_size, 0)
    assert np.array_equal(model.logits([5]), llmlab.load(big).logits([5]))


@pytest.mark.slow
@pytest.mark.parametrize("total", [None, "*"])
def test_ten_bytes_at_a_time_still_tell_a_whole_file_from_one_cut_short(server, total):
    path = tiny.write(server.folder / "a.gguf", {"general.name": "x" * 50}, {"a": np.ones(2)})
    misbehave(server, 10, total)
    assert llmlab.load(f"{server.url}/a.gguf").name == "x" * 50
    path.write_bytes(path.read_bytes()[:75])
    with pytest.raises(LLMLabError, match="incomplete"):
        llmlab.load(f"{server.url}/a.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"most": 0}, "server stopped sending"),
        ({"most": 10, "content_range": ""}, "server does not send the part"),
        ({"content_range": "bytes 5-9/99999"}, "server does not send the part"),
    ],
)
def test_a_server_that_gets_ranges_wrong_is_blamed_and_not_the_file(server, big, how, words):
    misbehave(server, **how)
    with pytest.raises(LLMLabError, match=words):
        llmlab.load(f"{server.url}/{big.name}")


@pytest.mark.slow
def test_a_download_that_gets_no_further_ends(server, big):
    model = llmlab.load(f"{server.url}/{big.name}")
    misbehave(server, most=0)
    with pytest.raises(LLMLabError, match="broke off"):
        model.logits([5])
