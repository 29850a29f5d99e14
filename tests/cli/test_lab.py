import os

import pytest


@pytest.fixture
def lab(command, tmp_path, monkeypatch):
    """Run `llmlab lab`, and give the command line that it would hand over to."""
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("PATH", os.environ["PATH"])
    monkeypatch.setattr(os, "execv", lambda _, arguments: started.append(arguments))
    return lambda *arguments: command("lab", *arguments) and started[-1]


def test_edits_are_kept_and_a_deleted_notebook_comes_back(lab, tmp_path):
    tour = tmp_path / "llmlab-notebooks/00-tour.ipynb"
    lab()
    original = tour.read_bytes()
    tour.write_text("my work")
    lab()
    assert tour.read_text() == "my work"
    tour.unlink()
    lab()
    assert tour.read_bytes() == original


def test_further_arguments_go_to_jupyter(lab, tmp_path):
    arguments = lab("--port", "9000", "--dir", "my work", "--debug")
    assert arguments[1:4] == ["-m", "jupyterlab", f"--ServerApp.root_dir={tmp_path / 'my work'}"]
    assert arguments[-3:] == ["--port", "9000", "--debug"]
