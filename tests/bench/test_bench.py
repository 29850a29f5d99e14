import json

import pytest

import llmlab
from llmlab.bench import load, measure, redraws, speed, stages, synthetic, training
from llmlab.cli import main
from llmlab.cli.bench import PARTS
from tests import peers


def test_a_ratio_is_how_many_times_better_we_are():
    assert measure.Result("a", 0.5, "peer", 2.0).row() == ("a", "0.5 s", "2 s", "peer", "4x")
    assert measure.Result("a", 30, "peer", 20, "tok/s").ratio == 1.5
    assert measure.race("a", list, "peer", None).ratio is None


@pytest.fixture
def small(monkeypatch, tmp_path):
    monkeypatch.setenv("LLMLAB_CACHE", str(tmp_path))
    shape = {"layers": 2, "width": 256, "hidden": 512, "heads": 4, "kv_heads": 2, "vocabulary": 300}
    monkeypatch.setattr(synthetic, "LLAMA_2_7B", shape)
    monkeypatch.setattr(load, "REQUESTS", 20)
    monkeypatch.setattr(load, "MAX_TOKENS", 8)
    monkeypatch.setattr(load, "QUESTIONS", ["{}?"])
    monkeypatch.setattr(speed, "TURNS", 1)
    monkeypatch.setattr(stages, "MEGABYTE", 2000)
    monkeypatch.setattr(stages, "VOCABULARY", 3000)


@pytest.mark.slow
def test_every_part_runs_beside_its_peer(small, tmp_path, capsys):
    peers.module("llama_cpp")
    path = synthetic.write_llama(tmp_path / "m.gguf", "Q4_K_M", synthetic.LLAMA_2_7B)
    assert main(["bench", str(path), "--json", *(f"--only={part}" for part in PARTS[:4])]) == 0
    report = json.loads(capsys.readouterr().out)
    units = [result["unit"] for result in report["results"] if result["ratio"]]
    assert units == [*["tok/s"] * 5, "MiB", *["s"] * 7, "ms", "ms", "s"]
    assert "GB/s" in report["machine"]


@pytest.mark.thorough
def test_the_load_test_runs_beside_llama_server(smol, small, tmp_path, capsys):
    peers.program("llama-server")
    plot = tmp_path / "load.png"
    assert main(["bench", str(smol.file.path), "--json", "--only=load", f"--plot={plot}"]) == 0
    report = json.loads(capsys.readouterr().out)
    done, *others = report["results"]
    assert (done["ours"], done["theirs"]) == (8, 8)
    assert [r["unit"] for r in others if r["ratio"]] == ["s", "s", *["tok/s"] * 3, "MiB"]
    assert max(reading["kv_cache_usage_ratio"] for reading in report["metrics"]) > 0
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_large_benchmark_runs_with_no_peer_and_leaves_no_file(small, tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "find_spec", lambda name: None)
    results = [(r.unit, r.theirs) for r in speed.large("numpy") if r.ours > 0]
    assert results == [("tok/s", None), ("tok/s", None), ("MiB", None), ("s", None)]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_every_widget_is_timed(model, monkeypatch):
    monkeypatch.setattr(redraws, "LONG", 600)
    assert sum(result.ours > 0 for result in redraws.run(model)) == 17


def test_a_schema_is_timed_beside_free_text(smol, monkeypatch):
    monkeypatch.setattr(speed, "TURNS", 1)
    monkeypatch.setattr(speed, "GENERATE", speed.Work("generate 4", 4, 0))
    [result] = speed.under_a_schema("auto")
    assert (result.peer, result.ratio > 0) == ("no schema", True)


def test_checking_examples_is_timed_with_its_memory(smol, monkeypatch):
    monkeypatch.setattr(training, "ROWS", 20)
    monkeypatch.setattr(training, "SAMPLED", 2)
    assert [(r.unit, r.ratio > 0) for r in training.time_examples()] == [("s", True), ("MiB", True)]


@pytest.mark.thorough
def test_drafts_run_beside_llama_server(smol, command, monkeypatch):
    peers.program("llama-server")
    monkeypatch.setattr("llmlab.bench.drafting.TOKENS", 8)
    monkeypatch.setattr("llmlab.bench.drafting.TURNS", 1)
    results = json.loads(command("bench", "--only", "draft", "--json")[1])["results"]
    assert [each["peer"] for each in results if each["ratio"]] == ["llama-server", "no draft"] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("write", [synthetic.write_hybrid, synthetic.write_experts])
def test_the_other_families_give_llama_cpps_logits(tmp_path, write):
    path, ids = write(tmp_path / "m.gguf"), [5, 9, 300, 7]
    ours = llmlab.load(path, kernels="numba").logits(ids)
    # On quantized weights llama.cpp rounds its activations, so it gets the same weights as floats.
    floats = llmlab.quantize_model(path, tmp_path / "f32.gguf", "F32", allow_requantize=True)
    assert peers.normalised_error(peers.llama_logits(floats, ids), ours) < 1e-5
