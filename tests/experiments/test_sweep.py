import io
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pandas as pd
import pytest

import llmlab
from llmlab.views.static import static_html
from tests import peers
from tests.server.talk import HELLO, served

GRID = {
    "conversations": {"greeting": HELLO, "text": "world"},
    "formats": [None, "alpaca", "{{ raise_exception('no') }}"],
    "settings": {"temperature": [0, 2], "top_k": [5]},
    "seeds": [1, 2],
    "max_tokens": 6,
    "progress": False,
}


@pytest.fixture(scope="module")
def changed(tiny_path):
    """So that a worker that loaded the bare file would give other rows."""
    overrides = {"llama.rope.freq_base": 50.0}
    return llmlab.load(tiny_path, overrides=overrides, template="llama3", kernels="numpy")


@pytest.fixture(scope="module")
def serial(changed):
    return llmlab.sweep(changed, **GRID)


@pytest.mark.slow
def test_each_row_is_its_run_or_its_error(changed, serial):
    table = pd.DataFrame(serial)
    assert list(table)[:7] == [
        "format",
        "conversation",
        "temperature",
        "top_k",
        "seed",
        "text",
        "stop",
    ]
    assert table.groupby("format").error.count().to_dict() == {
        "own": 0,
        "alpaca": 0,
        "template 2": 8,
    }
    assert serial[-1]["error"].endswith("line 1: no")
    [row] = table.query(
        "format == 'alpaca' and conversation == 'greeting' and temperature == 2 and seed == 2"
    ).itertuples()
    run = llmlab.Context(changed.with_template("alpaca")).chat(
        HELLO, temperature=2, top_k=5, seed=2, max_tokens=6
    )
    assert (row.text, row.stop, row.tokens, row.prompt_tokens) == (
        run.text,
        run.stop.kind,
        len(run.ids),
        len(run.prompt.ids),
    )


def which_model(run):
    return {"process": os.getpid(), "weights": id(run.prompt.model.decoder)}


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_rows_and_loads_once_a_worker(changed, serial):
    distributed = peers.module("distributed")
    options = {
        "n_workers": 2,
        "threads_per_worker": 2,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        assert llmlab.sweep(changed, **GRID, executor=client.get_executor()) == serial
        rows = llmlab.sweep(changed, **GRID, executor=client, score=which_model)
    loads = {(row["process"], row["weights"]) for row in rows if not row["error"]}
    assert len(loads) == len(dict(loads)) <= 2
    assert os.getpid() not in dict(loads)


@pytest.mark.slow
def test_threads_and_processes_and_a_score_that_cannot_travel(changed, serial):
    with (
        ThreadPoolExecutor(3) as threads,
        ProcessPoolExecutor(1, get_context("spawn")) as processes,
    ):
        for executor in (threads, processes):
            assert llmlab.sweep(changed, **GRID, executor=executor) == serial
        [row] = llmlab.sweep(changed, "a", executor=processes, score=lambda run: 1, progress=False)
    assert "pickle" in row["error"]


@pytest.mark.slow
def test_a_server_can_be_swept(model):
    grid = GRID | {"formats": [None, "alpaca"], "progress": False, "template_stops": False}
    with served(model) as (server, _):
        remote = llmlab.sweep(llmlab.connect(server.url, model), **grid)
    assert [row["text"] for row in remote] == [row["text"] for row in llmlab.sweep(model, **grid)]


def test_ctrl_c_keeps_the_rows_so_far_and_a_failed_score_keeps_its_text(model):
    def score(run):
        if run.sampling.seed == 2:
            raise KeyboardInterrupt
        return 1 / run.sampling.seed

    with pytest.warns(llmlab.LLMLabWarning, match="interrupted"):
        rows = llmlab.sweep(model, HELLO, seeds=range(4), score=score, max_tokens=1, progress=False)
    assert [(row["score"], row["tokens"], (row["error"] or "")[:4]) for row in rows] == [
        (None, 1, "Zero"), (1, 1, ""), (None, None, "It w"), (None, None, "It w"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"settings": {"temprature": [1]}}, "temperature"),
        ({"seed": 1}, "seeds="),
        ({"seeds": 3}, "seeds="),
        ({"settings": {"top_k": [1]}, "top_k": 2}, "twice"),
        ({"seeds": []}, "0 cells"),
        ({"seeds": range(10**5 + 1)}, "100,001 cells"),
        ({"settings": [5]}, "settings"),
        ({"executor": 4}, "executor"),
        ({"score": "tokens"}, "score"),
    ],
)
def test_a_wrong_grid_is_refused_before_anything_runs(model, passes, arguments, said):
    with pytest.raises(llmlab.LLMLabError, match=said):
        llmlab.sweep(model, "a", **arguments)
    assert not passes


@pytest.mark.slow
def test_the_plot_has_each_groups_means(serial):
    [axes] = llmlab.plot(serial, "mean_logprob").axes
    means = pd.DataFrame(serial).groupby(["format", "temperature"]).mean_logprob.mean()
    assert (axes.get_xlabel(), len(axes.lines)) == ("temperature", 2)
    for line in axes.lines:
        assert list(line.get_ydata()) == pytest.approx(list(means[line.get_label().strip()]))
    with pytest.raises(llmlab.LLMLabError, match="Did you mean tokens"):
        llmlab.plot(serial, "token")


@pytest.mark.slow
def test_names_stay_text_and_rows_that_all_failed_still_show(model):
    rows = llmlab.sweep(model, {r"$\nope{$<b>": "a", "_b": "b"}, max_tokens=1, progress=False)
    llmlab.plot(rows, x="format", by="conversation").savefig(io.BytesIO())
    assert "&lt;b&gt;" in static_html(rows)
    failed = llmlab.sweep(model, "a", formats="nope", progress=False)
    assert "1 failed" in llmlab.explore(failed).pane.html


def test_no_column_replaces_another_and_a_templates_inputs_can_vary(model):
    grid = {"stop": ["a", "b"], "variables": [{"mood": ""}, {"mood": "glad"}]}
    options = {"formats": "{{ mood }}x", "max_tokens": 0, "progress": False}
    rows = llmlab.sweep(model, HELLO[0], settings=grid, score=lambda run: {"error": 0.5}, **options)
    columns = ("stop_strings", "prompt_tokens", "stop", "error", "score_error")
    assert [tuple(map(row.get, columns)) for row in rows[1:3]] == [
        ("a", 5, "limit", None, 0.5), ("b", 1, "limit", None, 0.5),
    ]  # fmt: skip
    assert llmlab.explore(rows[1:]).value == rows[1]
    assert llmlab.plot(pd.DataFrame(rows), "prompt_tokens").axes[0].get_xlabel() == "stop_strings"


def test_a_data_frame_with_gaps_plots_as_its_rows_do(model):
    grid = [{"top_k": 1}, {"top_k": 5}, {}]
    rows = llmlab.sweep(model, "a", settings=grid, seeds=[1, 2], max_tokens=1, progress=False)
    for table in (rows, pd.DataFrame(rows)):
        [axes] = llmlab.plot(table).axes
        assert (len(axes.get_xticks()), len(axes.collections[0].get_offsets())) == (3, 6)
    assert llmlab.plot(rows[:2]).axes[0].get_xlabel() == "seed"
    assert llmlab.plot([{"a": [1], "tokens": 2}], x="a").axes[0].lines[0].get_ydata() == [2]
    assert "none" in static_html(rows[:0])


def test_a_billion_seeds_are_refused_before_they_are_listed(model):
    with pytest.raises(llmlab.LLMLabError, match="100,000"):
        llmlab.sweep(model, ["Hi"], seeds=range(10**9))
