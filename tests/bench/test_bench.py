from llmlab.bench import measure, reading


def test_a_ratio_is_how_many_times_faster_we_are():
    assert measure.Result("a", 0.5, "peer", 2.0).row() == (
        "a",
        "0.500 s",
        "2.000 s",
        "peer",
        "4.00x",
    )
    assert measure.race("a", list, "peer", None).ratio is None


def test_each_measurement_runs(model, monkeypatch):
    monkeypatch.setattr(reading, "MEGABYTE", 2000)
    results = list(reading.run(model))
    assert [result.peer for result in results] == ["gguf"] + ["llama.cpp"] * 4
    assert results[0].peer_seconds is not None
