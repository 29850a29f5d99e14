"""Where there is a browser, `tests/browser/test_course.py` makes these checks instead."""

import re

import nbformat
import pytest

from tests.lessons.checks import check_exercises, check_text
from tests.lessons.claims import CLAIMS
from tests.lessons.running import FOLDER, Lesson


def test_every_notebook_has_its_claims_and_a_test_in_the_browser():
    names = sorted(path.name for path in FOLDER.glob("*.ipynb"))
    source = (FOLDER.parent / "tests/browser/test_course.py").read_text()
    assert (len(CLAIMS), [name for name in names if name not in source]) == (len(names), [])


@pytest.mark.without_browser
@pytest.mark.parametrize("number", range(len(CLAIMS)), ids=[each.__name__ for each in CLAIMS])
def test_a_lesson(smol, number):
    with Lesson(number) as lesson:
        check_text(lesson)
        check_exercises(lesson)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_lesson_says_what_it_needs_and_is_on_the_tours_map(path):
    first = nbformat.read(path, 4).cells[0].source
    [paths] = re.findall(
        r"\*\*Path:\*\* (.+)\. \*\*Takes\*\* about \d+ minutes\. \*\*Needs\*\* ", first
    )
    tour = nbformat.read(FOLDER / "00-tour.ipynb", 4).cells[-1].source
    table = [line.strip("|").split("|") for line in tour.splitlines() if line.startswith("|")]
    mapped = [
        re.search(r"\*\*(.+)\*\*", column[0])[1].lower()
        for column in zip(*table, strict=True)
        if path.name in "".join(column) or "tour" in path.name
    ]
    assert paths.split("; ") == mapped
