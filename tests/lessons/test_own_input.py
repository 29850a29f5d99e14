"""A student changes what a lesson starts from, and runs all of it again."""

import pytest

import llmlab
from tests import families, tiny
from tests.lessons.running import Lesson

pytestmark = pytest.mark.slow

SKY, FRANCE = "In one sentence, why is the sky blue?", "What is the capital of France?"
SEA = "Why is the sea salty?"


@pytest.mark.parametrize(
    ("number", "changes"),
    [
        (0, [(SKY, SEA), ('["###"]', '["Tokyo"]')]),
        (2, [('"Strawberry"', '"naïve 12\\n"'), ("🍓", "a")]),
        (3, [("Name a red fruit.", "<|im_end|> שלום"), ('"chatml", "alpaca", "zephyr", ', "")]),
        (5, [("The wizard Zorblat met a goat. The goat bit the wizard Zor", "Hi")]),
        (6, [("The Eiffel Tower is in the city of", "One, two,")]),
        (8, [('prompt = "My favourite animal is the"', 'prompt = "1, 2, 3,"'), ("=60", "=6")]),
        (9, [(FRANCE, SEA), ('stop_string = "\\n\\nMenu"', 'stop_string = "zzz"')]),
        (10, [(FRANCE, SEA), ('stop = ["<|im_start|>"]', 'stop = ["\\nUser:", "salt"]')]),
        (11, [(FRANCE, SEA), ('"max_tokens": 24', '"max_tokens": 8')]),
        (12, [("Name a river.", SEA), ("range(1, 25)", "range(1, 9)"), ("temprat", "temperat")]),
        (13, [("What is the capital of Japan?", SEA), ("[0.3, 1.5, 3]", "[1]")]),
        (14, [("I should look it up.", "Hm."), ("Do I need a coat in Oslo?", SEA)]),
        (17, [(FRANCE, SEA), ("chats[:3]", "chats[:1]"), ("n_ctx=64", "n_ctx=8")]),
        (16, [("The rain in Oslo", "Snow in Lima"), ("decay=0.9", "decay=0.5")]),
        (15, [('["red", "green", "blue"]', '["yes", "no"]')]),
    ],
)
@pytest.mark.thorough(keep_every=8)
def test_a_lesson_follows_the_input(smol, number, changes):
    with Lesson(number, *changes) as lesson:
        assert "Same as llmlab's: False" not in lesson.printed
        assert lesson.results[-1].is_right is None  # it ran on to the last exercise


@pytest.mark.parametrize("number", [0, 1])
def test_the_first_lessons_take_a_model_of_ones_own(tmp_path, number):
    path = families.write("gemma2", tmp_path)
    with Lesson(number, ("llmlab.load()", f"llmlab.load({str(path)!r})")) as lesson:
        assert lesson.model.file.path == path
        assert "Same as llmlab's: False" not in lesson.printed


def test_the_guide_goes_on_with_ones_own_file_mended(tmp_path, monkeypatch):
    template = tiny.CHATML.replace("<|im_end|>", "<|turn_end|>")
    metadata, arrays = tiny.llama([("<|turn_end|>", 3)])
    path = tiny.write(
        tmp_path / "mine.gguf", metadata | {"tokenizer.chat_template": template}, arrays
    )
    monkeypatch.chdir(tmp_path)
    with Lesson(10, ("source = None", "source = 'mine.gguf'")) as guide:
        assert guide.file_report.codes == ["closer-not-stop"]
        assert "closer-not-stop" not in guide.request_report.codes + guide.run_report.codes
        for name, solution in guide.solutions.items():
            assert guide.answer(name, solution).is_right
        assert ("No file was written" in guide.printed, list(tmp_path.iterdir())) == (True, [path])
        for said in (f"Wrote {tmp_path / 'out.gguf'}", "out.gguf is already there"):
            guide.execute(guide.cell("output = None").replace("= None", "= 'out.gguf'"))
            assert said in guide.printed
    assert llmlab.diagnose(llmlab.load("out.gguf")).codes == []
