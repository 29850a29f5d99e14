from llmlab.bench import doctor, large, measure, reading, sampling, synthetic


def test_a_ratio_is_how_many_times_faster_we_are():
    assert measure.Result("a", 0.5, "peer", 2.0).row() == (
        "a",
        "0.500 s",
        "2.000 s",
        "peer",
        "4x",
    )
    assert measure.race("a", list, "peer", None).ratio is None


def test_each_measurement_runs(model, monkeypatch):
    monkeypatch.setattr(reading, "MEGABYTE", 2000)
    results = list(reading.run(model))
    assert [result.peer for result in results] == ["gguf"] + ["llama.cpp"] * 4
    assert results[0].theirs is not None


def test_the_large_benchmark_runs_on_a_small_shape(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMLAB_CACHE", str(tmp_path))
    shape = {"layers": 2, "width": 256, "hidden": 512, "heads": 4, "vocabulary": 300}
    monkeypatch.setattr(synthetic, "LLAMA_2_7B", shape)
    assert [result.unit for result in large.run() if result.ours > 0] == ["s", "s", "GiB"]
    assert not list(tmp_path.iterdir())


def test_the_sampling_benchmark_runs(monkeypatch):
    monkeypatch.setattr(sampling, "VOCABULARY", 3000)
    monkeypatch.setattr(sampling, "STEPS", 3)
    assert [result.unit for result in sampling.run() if result.ours > 0] == ["ms", "ms"]


def test_the_doctors_benchmark_runs(monkeypatch):
    monkeypatch.setattr(doctor, "VOCABULARY", 400)
    [result] = doctor.run()
    assert result.ratio is not None
