"""Scores, accuracies and their statistics, against lm-evaluation-harness and scipy."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import llmlab
from llmlab import Format, LLMLabError, LLMLabWarning
from llmlab.bench.scoring import Harness, task
from llmlab.errors import gathering_warnings
from llmlab.experiments.evaluation import asking, statistics
from llmlab.experiments.evaluation.items import read_items
from llmlab.experiments.evaluation.progress import Done
from llmlab.experiments.workers import Recipe
from llmlab.kernels.numpy.activations import log_softmax
from llmlab.views.static import static_html
from tests import peers
from tests.records.test_saved import SAMPLES

ITEMS = [
    {"prompt": f"the {word} is", "choices": ["a cat", "on", "the other thing"], "answer": n % 3}
    for n, word in enumerate(["one", "two", "hat", "sun", "tree", "sea", "end"])
]
SHOTS = [{"prompt": f"a {word}", "answer": word} for word in ("b", "c", "d")]
FORMATS = {"plain": Format(), "labelled": Format(labels=("Q", "A")), "chat": "own"}


def evaluate(model, items=ITEMS, formats=FORMATS, **options):
    return llmlab.evaluate(model, items, formats, progress=False, **options)


def scores(result):
    return np.array([answer["scores"] for answer in result.answers])


@pytest.fixture(scope="module")
def result(model):
    return evaluate(model)


@pytest.fixture(scope="module")
def harness():
    peers.module("lm_eval")
    return Harness()


def test_a_score_is_the_sum_of_the_logits_log_probabilities(model):
    prompt, endings = [1, 40, 41], [[50], [51, 52, 53], [51, 60]]
    rows = [log_softmax(model.logits(prompt + ids))[len(prompt) - 1 :] for ids in endings]
    summed = [
        sum(row[n, id] for n, id in enumerate(ids)) for row, ids in zip(rows, endings, strict=True)
    ]
    assert model.score(prompt, endings) == pytest.approx(summed, abs=1e-4)


@pytest.mark.parametrize("endings", ["Paris", [], [""], ["a", [1]], [3]])
def test_bad_continuations(model, endings):
    with pytest.raises(LLMLabError, match="ontinuations"):
        model.score("a", endings)


@pytest.mark.slow
def test_each_score_and_the_accuracy_are_lm_evals(smol, harness, record_property):
    items, shots = task(3)
    theirs, accuracies = harness(items, shots)
    ours = evaluate(smol, items, None, shots=shots)
    gap = max(
        np.abs(np.subtract(a["scores"], b)).max() for a, b in zip(ours.answers, theirs, strict=True)
    )
    record_property("largest difference", float(gap))
    assert gap < 1e-3
    assert ours.rows[0]["accuracy"] == pytest.approx(accuracies["acc"])
    by_length = evaluate(smol, items, None, shots=shots, by_length=True, resume=ours)
    assert by_length.rows[0]["accuracy"] == pytest.approx(accuracies["acc_norm"])


@pytest.mark.slow
def test_a_continuation_that_fuses_is_scored_as_lm_eval_does(smol, harness):
    instance = peers.module("lm_eval.api.instance").Instance
    for prompt, ending in [
        ("The answer is ", "Paris"),
        ("It is unbeliev", "ably good"),
        ("He was walk", "ing home"),
    ]:
        [(theirs, _)] = harness.model.loglikelihood(
            [instance("loglikelihood", {}, (prompt, ending), 0)]
        )
        with gathering_warnings() as warned:
            assert smol.score(prompt, [ending])[0] == pytest.approx(theirs, abs=1e-3)
        is_fused = (
            smol.tokenizer.encode(prompt + ending)[: len(ids := smol.tokenizer.encode(prompt))]
            != ids
        )
        assert bool(warned) == is_fused


def test_the_statistics_are_scipys():
    stats = peers.module("scipy.stats")
    for right, n in [(0, 10), (7, 10), (500, 1000), (3, 3)]:
        theirs = stats.binomtest(right, n).proportion_ci(method="wilson")
        assert statistics.interval(right, n) == pytest.approx(tuple(theirs), abs=1e-9)
        assert statistics.paired_p(right, n - right) == pytest.approx(
            stats.binomtest(right, n).pvalue
        )
    assert statistics.corrected([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_chance_gives_the_gap_that_equal_formats_really_have():
    marks = np.random.default_rng(0).random((300, 6, 200)) < 0.5
    real = np.ptp(marks.mean(axis=2), axis=1).mean()
    assert statistics.spread_by_chance(marks[0]) == pytest.approx(real, rel=0.1)


def test_a_line_break_that_ends_a_chat_is_not_scored(model):
    chat = [{"role": "user", "content": "Hi"}]
    assert model.score(chat, ["a"]) == pytest.approx(
        model.score(chat, [model.tokenizer.encode("a")])
    )


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"choices": ["[0, 1]", "[1, 0]"], "answer": "[0, 1]"}, ("[0, 1]",)),
        ({"answer": "[1, 2]"}, ("[1, 2]",)),
        ({"answer": '["a", "b"]'}, ("a", "b")),
        ({"answer": 4.0}, ("4",)),
        ({"choices": ["x", "y"], "answer": "B"}, ("y",)),
    ],
)
def test_what_an_answer_means(row, answers):
    assert read_items("items", [{"prompt": "a", **row}])[0][0].answers == answers


def test_what_had_no_effect_or_was_in_doubt_is_named(model):
    items = [
        {"prompt": "a"},
        {"prompt": "b", "context": "c", "choices": ["1", "2", "3"], "answer": 2},
    ]
    with pytest.warns(LLMLabWarning):
        made = evaluate(model, items, Format().vary(order=[0, 1]))
    for words in ("items[0] is left out", "not read: context", "number from 0", "the same prompts"):
        assert words in " ".join(made.notes)
    assert made.answers[0]["item"] == 1


def test_a_match_that_fails_loses_only_its_own_item(model):
    items = [{"prompt": "a", "answer": n} for n in (0, 1, 2)]
    with pytest.warns(LLMLabWarning):
        made = evaluate(
            model, items, None, max_tokens=1, match=lambda _, row: [True, 0.5][row["answer"]]
        )
    assert [answer["correct"] for answer in made.answers] == [True, None, None]


def test_nothing_is_resumed_or_run_under_other_parts(model, result):
    hooked = evaluate(model, hooks=llmlab.heads_off([(0, 0)]), resume=result)
    assert (scores(hooked) != scores(result)).all()
    assert "blk.0.heads" in hooked.rows[0]["changes"]
    random = np.random.default_rng(0)
    recipe = Recipe.of(model.with_weights(lambda _, w: w * random.random()))
    with pytest.raises(LLMLabError, match="other weights"):
        recipe.follow()


def test_the_rows_are_each_items_own_scores(model, result):
    alone = [model.score(item["prompt"], [f" {c}" for c in item["choices"]]) for item in ITEMS]
    assert scores(result)[: len(ITEMS)] == pytest.approx(np.array(alone), abs=1e-4)
    right = np.argmax(alone, axis=1) == [item["answer"] for item in ITEMS]
    table = pd.DataFrame(result.rows)
    assert (list(table["format"]), table["accuracy"][0]) == (list(FORMATS), right.mean())
    assert len(evaluate(model, formats=None).rows) == 1
    assert "noise" in str(result.compare("plain", "chat"))


def test_what_a_format_writes(model):
    format = Format(system="Sum.", shots=2, labels=("q", "a"), case="upper", separator=" - ")
    made = evaluate(model, ITEMS[:1], [format, *Format("x").vary(order=[1, 4])], shots=SHOTS)
    assert (
        made.prompt(0, 0).text == "Sum.\n\nQ - a b\nA - b\n\nQ - a c\nA - c\n\nQ - the one is\nA -"
    )
    assert made.prompt("x, order=1", 0).text != made.prompt("x, order=4", 0).text
    assert len({each.name for each in Format().vary()}) == 12


def test_generated_answers_and_the_three_ways_to_match(model):
    said = llmlab.Context(model).complete("a b", max_tokens=5, temperature=0).text
    items = [{"prompt": "a b", "answer": said}, {"prompt": "a c", "answer": "no"}]
    for match, marks in [
        (None, [1, 0]),
        ("()", [0, 0]),
        (lambda _, item: item["answer"] == "no", [0, 1]),
    ]:
        with pytest.warns(LLMLabWarning, match="cut off"):
            assert evaluate(model, items, None, match=match, max_tokens=5).correct.tolist() == [
                marks
            ]


def test_files_give_the_same_and_a_bad_row_is_named(model, result, tmp_path):
    pd.DataFrame(ITEMS).to_csv(table := tmp_path / "a.csv", sep=";", encoding="utf-8-sig")
    assert evaluate(model, table).correct.tolist() == result.correct.tolist()
    (lines := tmp_path / "a.jsonl").write_text(
        "\n".join([*map(json.dumps, ITEMS), '{"prompt": "a"}'])
    )
    with pytest.warns(LLMLabWarning, match="Line 8 of the items is left out"):
        assert evaluate(model, lines).correct.tolist() == result.correct.tolist()


@pytest.mark.parametrize("in_a_file", [False, True])
def test_it_goes_on_after_an_interrupt(model, result, monkeypatch, tmp_path, in_a_file):
    ask, calls = asking.Asker.__call__, []

    def interrupted(self, items):
        calls.append(self.format.name)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return ask(self, items)

    monkeypatch.setattr(asking.Asker, "__call__", interrupted)
    path = tmp_path / "progress.jsonl" if in_a_file else None
    with pytest.warns(LLMLabWarning):
        part = evaluate(model, resume=path)
    assert [row["n"] for row in part.rows] == [7, 0, 0]
    assert scores(evaluate(model, resume=path or part)) == pytest.approx(scores(result))
    assert calls == ["plain", "labelled", "labelled", "chat"]


def test_a_stored_progress_file_opens_and_no_other_file_is_written_to(model, tmp_path):
    done = Done(SAMPLES / "progress-v1.jsonl")
    assert [(each.scores, each.text) for each in done.values()] == [
        ((-1.5, -2.25), None),
        ((), "Paris"),
    ]
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(LLMLabError, match="is there already"):
        evaluate(model, resume=notes)


def test_several_models_on_an_executor(model, result):
    with ThreadPoolExecutor(2) as pool:
        both = evaluate({"a": model, "b": model.with_weights("Q4_0")}, executor=pool)
    assert scores(both)[:21] == pytest.approx(scores(result), abs=1e-4)
    assert both.names[3] == "b: plain"
    assert both.rows[0]["model_hash"] != both.rows[3]["model_hash"]


@pytest.mark.slow
def test_on_dask_and_on_llama_server(model, tiny_path, result):
    distributed = peers.module("distributed")
    with distributed.Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        assert scores(evaluate(model, executor=client)) == pytest.approx(scores(result), abs=1e-4)
    with peers.llama_server(tiny_path) as url:
        theirs = evaluate(llmlab.connect(url, model), ITEMS[:2], None)
    assert scores(theirs) == pytest.approx(scores(result)[:2], abs=0.05)


def test_tables_and_plots_keep_text_as_text(model, tmp_path):
    made = evaluate(model, formats={"=1+1": Format(), "<b>a|b_$x$": Format(system="a")})
    [first, _] = csv.DictReader(made.save(tmp_path / "a.csv").read_text().splitlines())
    assert (first["format"], first["numpy"]) == ("'=1+1", np.__version__)
    assert r"\<b\>a\|b\_" in made.save(tmp_path / "a.md").read_text()
    latex = made.save(tmp_path / "a.tex").read_text()
    assert r"b\_\$x\$" in latex
    assert first["model_hash"] in latex
    assert "<b>a|" not in static_html(made)
    with pytest.raises(LLMLabError, match="is there already"):
        made.save(tmp_path / "a.md")
    axes = Figure().subplots()
    llmlab.plot(made, ax=axes).savefig(tmp_path / "a.pdf")
    assert sorted(axes.lines[0].get_xdata()) == sorted(row["accuracy"] for row in made.rows)


def test_the_command(command, tiny_path, result, tmp_path):
    (items := tmp_path / "a.json").write_text(json.dumps(ITEMS))
    (formats := tmp_path / "f.json").write_text('{"plain": {}, "labelled": {"labels": ["Q", "A"]}}')
    code, out, _ = command(
        "evaluate", items, tiny_path, "--formats", formats, "--json", "-o", tmp_path / "a.svg"
    )
    assert code == 0
    assert [row["accuracy"] for row in json.loads(out)["rows"]] == [
        r["accuracy"] for r in result.rows[:2]
    ]
    assert "<svg" in (tmp_path / "a.svg").read_text()


def test_a_sweep_over_models_and_cache_types(model):
    rows = llmlab.sweep(
        {"a": model, "b": model.with_weights("Q8_0")},
        ["Hi"],
        settings={"cache_type": ["F32", "Q8_0"]},
        max_tokens=2,
        progress=False,
    )
    assert [(row["model"], row["cache_type"], row["error"]) for row in rows] == [
        (name, type, None) for name in "ab" for type in ("F32", "Q8_0")
    ]
