import os
import re

import nbformat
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


def test_the_students_copy_has_every_exercise_and_no_solution(command, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    assert command("lessons", tmp_path / "mine")[0] == 0
    assert command("lessons", tmp_path / "theirs", "--no-solutions")[0] == 0
    paths = sorted((tmp_path / "mine").iterdir())
    assert len(paths) == 20
    for path in paths:
        mine, theirs = (nbformat.read(each, 4) for each in (path, tmp_path / "theirs" / path.name))
        nbformat.validate(theirs)
        before, after = ("\n".join(cell.source for cell in each.cells) for each in (mine, theirs))
        assert ("Solution" in before, "Solution" in after, "</details>" in after) == (
            True,
            False,
            False,
        )
        for kept in (r"\*\*\d\.\*\* .*", r"\w+ = \.\.\..*", r"(?m)^## .*"):
            assert re.findall(kept, before) == re.findall(kept, after) != []
    code, _, err = command("lessons", tmp_path / "mine", "--no-solutions")
    assert (code, "may have solutions" in err) == (1, True)
