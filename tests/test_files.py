import errno
import os

import pytest

from llmlab import LLMLabError
from llmlab.files import check_not_input, read_text, replacing


@pytest.mark.parametrize(
    ("failure", "seen"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), LLMLabError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_write_leaves_the_original_and_no_litter(tmp_path, failure, seen):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"original")

    def write():
        with replacing(path) as file:
            file.write(b"half")
            raise failure

    with pytest.raises(seen):
        write()
    assert path.read_bytes() == b"original"
    assert list(tmp_path.iterdir()) == [path]


def test_a_missing_folder_is_named(tmp_path):
    with (
        pytest.raises(LLMLabError, match=r"nowhere is not a folder"),
        replacing(tmp_path / "nowhere/x"),
    ):
        pass


def test_the_input_is_recognised_under_another_name(tmp_path):
    (tmp_path / "a").touch()
    (tmp_path / "b").symlink_to("a")
    with pytest.raises(LLMLabError, match="also the input"):
        check_not_input(tmp_path / "b", [tmp_path / "a"])


def test_text_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "t").write_bytes("\ufeffé\r\nb".encode())
    assert read_text(tmp_path / "t") == "é\nb"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_text_that_is_not_utf8_says_so(tmp_path, encoding):
    (tmp_path / "t").write_bytes("café".encode(encoding))
    with pytest.raises(LLMLabError, match="not UTF-8"):
        read_text(tmp_path / "t")
