"""A draft changes the number of passes, and nothing else."""

import pytest

import llmlab
from llmlab import Context, LLMLabError, Run
from llmlab.engine import drafting
from llmlab.views.static import static_html
from tests.server.talk import served

PROMPT = [40, 41, 42, 43, 44, 45] * 3
# With so few tokens to choose from, the reply soon repeats itself.
FEW = {"logit_bias": {40: 30, 41: 30}, "max_tokens": 40, "seed": 1}


def test_a_lookup_takes_what_followed_the_latest_match():
    assert drafting.look_up([1, 2, 3, 4, 5, 9, 1, 2, 3, 4, 6, 7, 8, 1, 2, 3, 4], 2) == [6, 7]
    assert drafting.look_up([1, 2, 3, 4, 5], 2) == []


@pytest.mark.parametrize("draft", ["lookup", "itself"])
@pytest.mark.parametrize(
    ("n_ctx", "settings"),
    [(99, FEW), (99, FEW | {"temperature": 0}), (40, FEW), (32, FEW | {"context_shift": True})],
)
def test_the_reply_and_the_cache_are_as_without_it(model, monkeypatch, draft, n_ctx, settings):
    monkeypatch.setattr(drafting, "SURE", 0)
    if draft == "itself":  # with the same two tokens in the lead
        monkeypatch.setattr(
            drafting, "softmax", lambda x: x + [100 * (n in (40, 41)) for n in range(x.shape[1])]
        )
    plain, quick = (
        Context(model, n_ctx),
        Context(model, n_ctx, draft=model if draft == "itself" else draft),
    )
    a, b = (context.complete(PROMPT, **settings) for context in (plain, quick))
    assert (a.ids, a.stop, a.shifts, plain.slots[0].ids) == (
        b.ids,
        b.stop,
        b.shifts,
        quick.slots[0].ids,
    )
    assert [step.logprob for step in b.steps] == pytest.approx(
        [step.logprob for step in a.steps], abs=1e-3
    )
    assert 0 < sum(step.drafted for step in b.steps) < len(b.steps)


def test_it_saves_passes_and_the_run_shows_where(model, passes, tmp_path):
    run = Context(model, draft="lookup").complete(PROMPT, logit_bias={40: 99}, max_tokens=40)
    assert len(passes) == 40 - sum(step.drafted for step in run.steps[:-1]) < 30
    assert "by the draft" in static_html(Run.load(run.save(tmp_path / "a.json")))


def test_the_flags_and_what_is_refused(model, tiny_path, tmp_path, command):
    run = ("run", tiny_path, "-p", "abababababab", "-n", 20, "--temp", 0)
    assert (
        command(*run)[1]
        == command(*run, "-md", tiny_path)[1]
        == command(*run, "--spec-type", "ngram-simple")[1]
    )
    assert command(*run, "-md", tiny_path, "--spec-type", "draft-simple")[0] == 0
    assert "not both" in command(*run, "-md", tiny_path, "--spec-type", "ngram-simple")[2]
    assert "not used" in command(*run, "-md", tiny_path, "--cfg-negative-prompt", "a")[2]
    assert "ngram-simple" in command(*run, "-md", "lookup")[2]
    assert "-md MODEL" in command(*run, "--spec-type", "draft-simple")[2]
    assert "The draft guessed" in command(*run, "-l", "40+99", "--spec-type", "ngram-simple")[2]
    with pytest.raises(LLMLabError, match="wrong guess"):
        Context(llmlab.tiny_hybrid(), draft="lookup")
    with pytest.raises(LLMLabError, match="another vocabulary"):
        Context(model, draft=llmlab.tiny_hybrid())


def test_the_server_counts_the_guesses_as_llama_server_does(model):
    run = Context(model, draft="lookup").complete(PROMPT, **FEW)
    right = sum(step.drafted for step in run.steps)
    with served(model, draft="lookup") as (_, client):
        reply = client.ask(prompt=PROMPT, **FEW)
        assert client.get("/slots").json()[0]["speculative"]
    assert 0 < right < run.guesses == reply["timings"]["draft_n"]
    assert reply["timings"]["draft_n_accepted"] == right
    assert reply["generation_settings"]["speculative.types"] == "ngram-simple"


def test_a_draft_that_guidance_turns_off_is_named(model):
    run = Context(model, draft="lookup").complete(
        PROMPT, cfg_negative_prompt="a", cfg_scale=2, **FEW
    )
    assert (run.guesses, "draft was not used" in static_html(run)) == (0, True)
