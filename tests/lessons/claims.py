"""What each lesson's text says will happen, checked on its variables after a run as shipped."""

import json

import numpy as np

import llmlab


def tour(it):
    assert it.prompt.text.startswith("<|im_start|>system")
    assert it.prompt.text.endswith("assistant\n")
    assert np.isclose(it.by_hand, it.first.probability, atol=1e-3)
    assert (it.run.stop.kind, it.run.steps[-1].token.text) == ("eos", "<|im_end|>")
    assert "<reponame>" in it.stop_tokens
    assert (it.runs_on.stop.kind, "### Instruction:" in it.runs_on.text) == ("limit", True)
    assert (it.stopped.stop.kind, it.stopped.text) == ("word", "Rome\n")
    assert (it.second.cache.cause, it.third.cache.cause) == ("extended", "edited")
    assert it.second.cache.reused == len(it.prompt.ids) + len(it.run.ids) - 1
    assert it.third.cache.reused < len(it.prompt.ids)


def gguf(it):
    file = it.model.file
    assert (it.magic, it.tensor_count) == (b"GGUF", len(file.tensors))
    assert (it.key_count, it.kind, file.metadata[it.key]) == (len(file.metadata), 8, it.value)
    header = next(iter(file.tensors.values())).offset
    vocabulary = [t for key in ("tokens", "merges") for t in file.metadata[f"tokenizer.ggml.{key}"]]
    assert 0.85 * header < sum(8 + len(text.encode()) for text in vocabulary) < header
    assert header < 0.01 * len(it.data)
    assert (it.layers, it.kv_heads, it.head_dim) == (30, 3, 64)
    assert (it.run.ids[-1], it.run.stop.kind) == (it.full_stop, "eos")
    assert round(5 * file.tensors["token_embd.weight"].size / file.parameters) == 1


def tokenizers(it):
    encode = it.tokenizer.encode
    assert [len(encode(text)) for text in (" strawberry", "2024", "<|im_end|>")] == [1, 4, 1]
    assert round(len(it.merges), -3) == 49_000
    for word in it.words:
        assert it.bpe(word) == [token.text for token in it.tokenizer.tokenize(word)]
    assert it.wrong.encode(it.text) != encode(it.text)
    assert len(it.pieces) > 1
    assert len(encode("<|im_end|>", parse_special=False)) > 1


def templates(it):
    assert it.model.template.family == "chatml"
    assert it.safe.text == it.naive.text
    assert sum(t.special for t in it.naive.tokens) == sum(t.special for t in it.safe.tokens) + 2
    scores = it.scores
    assert scores[0].name == max(scores, key=lambda score: score.frame_logprob).name == "chatml"
    assert all(score.stop_probability < 0.01 for score in scores[-2:])
    assert max(scores, key=lambda score: score.logprob).name != "chatml"
    assert it.stops.words == ("### Instruction:",)
    assert it.added.rewrite.span.path == "messages[2].content"


def quantization(it):
    assert (it.stored.size, it.packed.size) == (18, 144)
    assert np.array_equal(it.nibbles - 8, it.levels)
    assert it.error(8) < it.error(32) < it.error(256) < it.error(it.weights.size)
    costs = it.costs
    assert 1.8 < costs["Q4_0"].error / costs["Q5_0"].error < 2.2
    assert costs["Q4_K"].bits == costs["Q4_0"].bits
    assert costs["Q4_K"].error < costs["Q4_0"].error
    types = [tensor.type for tensor in it.small.file.tensors.values() if len(tensor.shape) == 2]
    assert it.small.file.bits_per_weight > 6
    assert sum(type.endswith("_K") for type in types) < len(types) / 2
    assert round(len(types), -2) == 200
    assert 0.005 < it.comparison.mean_kl < 0.2
    assert 0.7 < it.comparison.agreement < 1
    assert 0.001 < it.change < 0.01
    assert 1e-4 < it.engines.mean_kl < it.comparison.mean_kl / 3


def attention(it):
    inside = it.inside
    assert (it.q.shape[1:], it.k.shape[1:], inside["embedding"].shape[1]) == ((9, 64), (3, 64), 576)
    assert inside.layers_with("q")[-1] == 29
    assert it.looks.max() > 0.5
    on_first = np.array([inside[f"blk.{n}.attention"][:, 1:, 0].mean(axis=1) for n in range(30)])
    assert (on_first > 0.5).mean() > 0.5
    assert np.isclose(it.score(1002, 1001), it.score(2, 1))
    assert not np.isclose(it.score(5, 1), it.score(2, 1), atol=0.01)
    # In the first layer a key depends on its token and its place alone, so `turned` can be checked.
    twice = it.model.activations(inside.prompt.ids[:1] * 3, layers=[0])
    assert np.isclose(it.score(2, 1), twice["blk.0.q"][2, 0] @ twice["blk.0.k"][1, 0], atol=1e-4)


def forward_pass(it):
    sizes = {name: array.size for name, array in it.w.items() if name.startswith("blk.0.")}
    assert (
        round(sum(n for name, n in sizes.items() if "ffn" in name) / sum(sizes.values()), 2) == 0.75
    )
    lens = it.lens
    assert lens[20, -1][0].token.id == it.forward(it.ids, layers=range(21))[-1].argmax()
    assert [n for n in lens.layers if lens[n, -1][0].token.text == " Paris"] == [27, 28, 29]


def kv_cache(it):
    assert it.same == [True, True, True, False, False, False]
    for reused, cause in ((0, "cold"), (3, "edited"), (3, "repeated")):
        assert f"reuses {reused} by hand, and {reused} in llmlab: {cause}" in it.printed
    causes = [each.cause for each in (it.second.cache, it.regrouped, it.rewritten, it.overnight)]
    assert causes == ["extended", "retokenized", "history-rewritten", "clock"]
    causes = [run.cache.cause for run in it.server.runs]
    assert causes == ["cold", "cold", "extended", "edited", "evicted"]
    alone = llmlab.Context(it.model).complete(it.prompts[1], max_tokens=6, temperature=0)
    assert (it.runs[1].text, it.restored.evaluated) == (alone.text, 1)
    assert it.kl["F16"] < 1e-5 < it.kl["Q8_0"] < 0.01 < it.kl["Q4_0"]
    at, careless, careful = it.careless.shifts[0].step, it.careless.ids, it.careful.ids
    assert careless[:at] == careful[:at]
    assert len(set(careless[at:])) < 0.8 * len(set(careful[at:]))
    assert it.model.forecast(*(f"Time: 10:1{n}. {it.rules}" for n in (5, 6))).dropped > 15


def samplers(it):
    assert (len(it.logits), 0.04 < it.tail < 0.07) == (49_152, True)
    assert len(it.first.final) > 3 * len(it.last.final)
    assert [run.text.count("I like tea") >= 3 for run in it.loops.values()] == [True, False, False]
    step = it.loops["DRY"].steps[0]
    assert step.alternatives[0].token.text == " tea" != step.token.text
    assert ["beautiful" in run.text for run in it.guided.values()] == [True, False]
    assert all(abs(surprise - tau) < 1 for tau, surprise in it.surprise.items())
    assert "e" not in it.lipogram.text.lower()


def stopping(it):
    near = it.run.stopping.probabilities
    assert (it.run.stop.kind, near[:-1].max() < 0.01, 0.2 < near[-1] < 0.5) == ("eos", True, True)
    assert (it.deaf.stop.kind, it.deaf.ids[: len(it.run.ids)]) == ("limit", it.run.ids)
    assert "user" in it.deaf.text
    end = it.penalised.steps[it.penalised.stopping.closest].stops[0]
    assert (end.rank, end.final_rank, it.penalised.stop.kind) == (1, None, "limit")
    held = ""
    for step in it.dinner.steps:
        sent, held, _ = it.divide(held + step.token.text, it.stop_string)
        assert (sent, held) == (step.text, step.held)
    assert (it.dinner.stop.kind, "\n" in it.dinner.text[:-1]) == ("word", True)
    assert (it.cut.stop.kind, it.cut.text[-1]) == ("limit", "\n")
    assert (it.full.stop.kind, len(it.full.ids)) == ("context", 2)
    assert it.opened == it.penalised


def will_not_stop(it):
    assert "Does one stop the engine? False" in it.printed
    reports = (it.file_report, it.mended.report, it.request_report, it.training_report)
    codes = [["closer-not-stop"], [], ["stop-string-hidden"], ["training-mismatch"]]
    assert [report.codes for report in reports] == codes
    assert it.run_report.codes[0] == "stop-suppressed"


def gallery(it):
    runs = (it.chatty, it.deaf, it.foreign, it.doubled, it.wordy, it.headless, it.abrupt)
    assert [llmlab.diagnose(run).codes[0] for run in runs] == [
        "closer-ignored",
        "stop-string-near-miss",
        "template-mismatch",
        "double-bos",
        "stop-suppressed",
        "generation-prompt",
        "stop-is-text",
    ]
    assert (it.good.text, it.good.stop.kind) == ("The capital of France is Paris.", "eos")
    assert ("user" in it.chatty.text, "<end_of_turn>" in it.foreign.text) == (True, True)
    assert ("Paris" in it.doubled.text, it.doubled.text != it.good.text) == (True, True)
    assert (it.headless.text.startswith("assistant"), it.abrupt.text) == (True, "The capital")
    _, chatty, deaf, foreign, doubled, wordy, headless = (
        result for result in it.results if isinstance(result, str)
    )
    assert chatty == doubled == wordy == it.good.text
    assert ("###" in deaf, "Paris" in foreign, "<" in foreign) == (False, True, False)
    assert headless.startswith("The capital of France is Paris")


def tool_calls(it):
    assert (it.run.text, it.reply.reasoning) == (it.script, "I should look it up.")
    assert (llmlab.round_trip(it.run).lost, it.missed.first[0].text) == (0, "<think>")
    assert llmlab.round_trip(it.prompt.parse(it.script.replace(": ", ":", 1))).lost > 0
    calls = ["tool-call-as-text", "tool-call-malformed", "tool-call-invalid"]
    assert [finding.code for finding in it.found] == [*calls, "thought-unclosed", "thought-leaked"]
    assert [run.text.endswith("</think>") for run in (it.cut, it.closed)] == [False, True]


def beyond_attention(it):
    assert np.allclose(it.convolved, it.ours, atol=1e-6)
    assert (it.summed.round(6).tolist(), it.corrected.round(6).tolist()) == ([6, 1], [5, 0])
    assert np.allclose(it.by_hand, it.chunked, atol=1e-5)
    causes = [run.cache.cause for run in it.context.runs.numbered().values()][:3]
    assert causes == ["cold", "extended", "no-rollback"]
    assert (it.edited.cache.reused, it.edited.cache.rollback.matched > 500) == (0, True)
    assert "--checkpoint-every-n-tokens" in it.use.rollback.advice


def agents(it):
    assert "for llama.cpp: True" in it.printed
    assert it.kept < 10 < 200 < len(it.later)
    assert "stop-suppressed" in it.rambling_report.codes
    assert "Did you mean temperature" in it.rambling.warnings[0]
    assert [token.text for token in it.difference.first] == ["user", "system"]
    assert min(r.cache.evaluated for r in it.before) > 5 * max(r.cache.evaluated for r in it.after)
    assert [bool(request.findings) for request in it.proxy.requests] == [0, 1, 1, 1, 0, 0]
    assert "`09:01` to `09:02`" in it.replayed.findings[0].message
    assert it.report.codes == ["template-missing", "prompt-truncated"]


def grammars(it):
    assert (it.run.text, it.kept < 0.05, " " in it.free.text) == ("blue", True, True)
    assert np.array_equal(np.flatnonzero(it.mask_after("")), it.run.trace(0).stages[0].kept)
    assert all(json.loads(run.text).keys() == {"colour", "sure"} for run in it.hot)
    assert (it.wrong.text in it.words[:2], it.short.stop.kind) == (True, "limit")
    assert sum(piece.isdigit() for piece in it.pieces) == 10


def fine_tuning(it):
    assert (it.runs_on.stop.kind, it.stops.stop.kind) == ("limit", "eos")
    assert it.runs_on.text.startswith(it.stops.text)
    assert (it.stops.text, it.report.codes) == (
        " Arr, that be Paris, matey!",
        ["adapter-mismatch", "training-mismatch"],
    )
    assert it.report.examples[0].mask[-2:] == (True, False)
    for reply in it.comparison.replies:
        assert reply.parts_at == reply.places[-1]
        assert reply.stop_probabilities[0] < 0.1 < 0.9 < reply.stop_probabilities[1]
    assert "<|endoftext|>  has 0 twins" in it.printed
    assert "<|im_end|>     has 0" not in it.printed


def formats(it):
    assert (len(it.rows), [row["score"] for row in it.hottest]) == (2 * 3 * 4, it.looped)
    right = [sum(r["score"] for r in it.rows if r["temperature"] == t) for t in (0.3, 1.5, 3)]
    assert right[0] > right[1] >= right[2]
    worst = [it.result.rows[n]["separator"] for n in it.result.ranking[-2:]]
    assert (worst, it.result.spread.is_noise) == ([":\n"] * 2, False)
    assert (
        it.result.rows[it.result.ranking[-1]]["high"] > it.result.rows[it.result.ranking[0]]["low"]
    )


def heads(it):
    assert (it.effects.values.size, it.runs_on.text.startswith(it.run.text)) == (270, True)
    written = llmlab.attribute_logit(it.model, it.ids, "<|im_end|>")
    assert written.largest(2) == [(29, 9), (28, 9)]  # the column of the feed-forward networks
    assert all(abs(written.values[head]) < 1 for head in it.enders)


def images(it):
    assert ("harbor" in it.run.text.lower(), "red" in it.again.text.lower()) == (True, True)
    assert it.other.reused < 10 < 3 * 64 < it.again.cache.reused
    assert ("### Question" in it.runs_on.text, it.runs_on.stop.kind) == (True, "limit")
    assert (it.cured.text, it.cured.stop.kind) == (" Red.", "word")


CLAIMS = [
    *(tour, gguf, tokenizers, templates, quantization, attention, forward_pass, kv_cache),
    *(samplers, stopping, will_not_stop, gallery, agents, formats, tool_calls, grammars),
    *(beyond_attention, fine_tuning, heads, images),
]
