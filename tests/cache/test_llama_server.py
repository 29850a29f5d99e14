"""Forecasts and sizes, beside what llama-server reports."""

import json
import re
import subprocess

import httpx
import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError
from llmlab.cache.server_flags import ServerFlags
from tests import checkpoints, families, peers, tiny
from tests.conversations import user
from tests.engine.test_rewinding import ids


def load(name, folder, **keys):
    metadata, arrays = families.build(name)
    architecture = metadata["general.architecture"]
    metadata |= {
        f"{architecture}.{key}": value for key, value in {"context_length": 4096, **keys}.items()
    }
    return llmlab.load(tiny.write(folder / "model.gguf", metadata, arrays))


def pairs(seed):
    """A prompt, and how to make the next from it and its reply. No two pairs start alike."""
    random = np.random.default_rng(seed)
    for number, kind in enumerate(
        ["extension", "end", "end", "middle", "middle", "start", "cut", "same"] * 2
    ):
        length = int(random.integers(30, 200) if number > 11 else random.integers(600, 1700))
        first = [3 + number, *ids(length, [seed, number])]
        at = {"end": length - int(random.integers(0, 9)), "start": int(random.integers(1, 9))}
        at = at.get(kind, int(random.integers(length // 3, length)))
        edits = {"extension": None, "cut": first[:at] + first[at + 9 :], "same": first}
        yield first, edits.get(kind, [*first[:at], 1, *first[at + 1 :], 5, 6])


CASES = [
    *(
        (name, flags)
        for name in ("qwen35", "gemma4 small", "llama")
        for flags in ("", "-np 1 --ctx-checkpoints 0", "-np 1 --swa-full")
    ),
    ("gemma4 small", "-np 1 -ub 64 --cache-reuse 16"),
    ("gpt-oss", "-np 2 -c 4096 -b 256 -cpent 256 -ctxcp 3"),
    ("granitehybrid", "-np 1 -b 300 -ub 128 -cpent 256"),
    ("lfm2", "-np 1 --cache-reuse 16"),
    ("lfm2 windowed", "-np 1"),
    ("nemotron_h", "-np 2 -kvu -sps 0.6"),
    ("llama", "-np 1 --cache-reuse 16"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flags"), CASES)
@pytest.mark.thorough(keep_every=3)
def test_a_forecast_is_llama_servers_cache_n(name, flags, tmp_path):
    model = load(name, tmp_path, **({"attention.sliding_window": 100} if "gemma" in name else {}))
    with (
        peers.llama_server(model.file.path, "--cache-ram", 8192, *flags.split()) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=120) as client,
    ):

        def ask(prompt):
            body = {
                "prompt": prompt,
                "n_predict": 3,
                "temperature": 0,
                "ignore_eos": True,
                "grammar": "root ::= [a-z]+",
            }
            return client.post("/completion", json=body | {"return_tokens": True}).json()

        theirs, ours = [], []
        for first, second in pairs(len(flags)):
            reply = ask(first)["tokens"]
            second = second or [*first, *reply, 5, 6]
            theirs.append(ask(second)["timings"]["cache_n"])
            ours.append(model.forecast(first, second, reply[:-1], server=flags).reused)
    assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *(
            (name, "-np 1")
            for name in (
                "qwen35",
                "qwen3next",
                "gemma4 small",
                "gemma4 experts",
                "gpt-oss",
                "lfm2 windowed",
            )
        ),
        *((name, "") for name in ("lfm2moe", "granitehybrid", "nemotron_h", "olmo 3")),
        ("gemma3", "-np 3 -ub 128 -c 3000 -ctk f32"),
        ("gpt-oss", "--swa-full"),
    ],
)
def test_the_sizes_are_those_that_llama_server_logs(name, flags, tmp_path):
    model, log, port = load(name, tmp_path), tmp_path / "log", peers.free_port()
    command = f"{peers.program('llama-server')} -t 1 -v --port {port} --log-file {log}"
    command += f" -m {model.file.path} {flags}"
    with peers.serving(
        command.split(), f"http://127.0.0.1:{port}/health", stdout=subprocess.DEVNULL
    ):
        body = {"prompt": ids(900), "n_predict": 1, "grammar": "root ::= [a-z]+"}
        httpx.post(f"http://127.0.0.1:{port}/completion", json=body, trust_env=False, timeout=120)
    text, size = (
        log.read_text(errors="replace").rpartition("constructing llama_context")[2],
        model.kv_size(server=flags),
    )

    def logged(pattern):
        return [float(found) * 2**20 for found in re.findall(pattern + r" *([\d.]+) MiB", text)]

    for ours, pattern in (
        (size.keys, r"K \(\w+\):"),
        (size.values, r"V \(\w+\):"),
        (size.state, "recurrent: size ="),
    ):
        assert abs(ours - sum(logged(pattern))) <= 0.005 * 2**20 * len(
            logged(pattern)
        )  # it logs two decimals
    saved = logged("created context checkpoint.* size =") or [0]
    assert max(saved) == pytest.approx(size.checkpoint, abs=0.0005 * 2**20 + 256)


FIRST = ids(1700)
SECOND = [*FIRST[:1603], 1, 2]


def test_a_miss_names_the_layers_the_checkpoint_and_a_flag_that_helps(tmp_path):
    model = load("qwen35", tmp_path)
    use = model.forecast(
        FIRST, SECOND, server="llama-server -m a.gguf \\\n --ctx_checkpoints=0 --lora x"
    )
    assert (use.reused, use.evaluated, use.cause, use.rollback.matched) == (
        0,
        1605,
        "no-rollback",
        1603,
    )
    for words in (
        "recurrent layers 0, 1",
        "no checkpoint",
        "--ctx-checkpoints 32 it would reuse 1,184",
        "--lora",
    ):
        assert words in str(use)
    assert model.forecast(FIRST, SECOND, server="").rollback.checkpoints == (1184, 1696)
    windowed = load("gemma3", tmp_path).forecast(FIRST, [*FIRST[:300], 1], server="")
    assert (windowed.reused, "--swa-full" in windowed.rollback.advice) == (0, True)


def test_a_template_that_drops_thoughts_is_blamed(tmp_path, corpus):
    model = load("qwen35", tmp_path).with_template(corpus / "templates/Qwen3.5-4B.jinja")
    first = [user("a" * 300)]
    second = [*first, {"role": "assistant", "content": "b", "reasoning_content": "c"}, user("d")]
    rollback = model.forecast(first, second, server="").rollback
    assert (rollback.trigger, "template" in rollback.advice) == ("history-rewritten", True)


def test_an_architecture_that_does_not_run_is_read_from_its_header(tmp_path):
    def forecast(keys, tensors=()):
        base = {
            "block_count": 2,
            "embedding_length": 64,
            "attention.head_count": 4,
            "context_length": 4096,
        }
        metadata = {f"new.{key}": value for key, value in (base | keys).items()} | tiny.vocabulary()
        arrays = {name: np.ones(4) for name in tensors}
        path = tiny.write(tmp_path / "new.gguf", {"general.architecture": "new"} | metadata, arrays)
        return llmlab.load(path).forecast(FIRST, SECOND, server="-ctxcp 0")

    jamba = {"attention.head_count_kv": [0, 2]} | families.ssm(128, 4, groups=0)
    assert forecast(jamba).reused == forecast({}, ["blk.0.ssm_a"]).reused == 0
    for keys in ({}, {"attention.sliding_window": 9}):
        assert (forecast(keys).reused, "upper bound" in forecast(keys).notes[0]) == (1603, True)


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ("-np", "-np"),
        ("-ub many", "many"),
        ("-np 0", "-np"),
        ("-c 1024", "refuse the first"),
        ("'", "command line"),
        (3, "text"),
        ("np 1", "no flag"),
    ],
)
def test_flags_that_make_no_sense_are_refused(tmp_path, server, words):
    with pytest.raises(LLMLabError, match=words):
        load("llama", tmp_path).forecast(FIRST, SECOND, server=server)


def config_only(folder, **config):
    sizes = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 16}
    sizes |= {"intermediate_size": 96, "vocab_size": 400, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(sizes | config))
    checkpoints.write_tokenizer(folder)
    return llmlab.load(folder)


def test_a_hybrid_with_experts_that_we_cannot_run_still_has_its_state(tmp_path):
    ssm = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
    model = config_only(
        tmp_path, model_type="nemotron_h", hybrid_override_pattern="ME*M", conv_kernel=4, **ssm
    )
    first = [token % 200 for token in ids(1700)]
    assert model.forecast(first, [*first[:1000], 1, 2], server="-np 1").reused == 0
    assert model.kv_size(4096).state == 2 * 4 * (3 * (128 + 64) + 128 * 16)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "lfm2", "conv_L_cache": 3, "conv_bias": True},
        {"model_type": "lfm2", "block_auto_adjust_ff_dim": True, "block_multiple_of": 0},
        {"model_type": "qwen3_next", "full_attention_interval": 0},
        {"model_type": "olmo3", "rope_scaling": {"rope_type": "yarn", "attention_factor": "x"}},
    ],
)
def test_a_config_that_is_read_only_for_its_sizes_gets_no_all_clear(config, tmp_path):
    model = config_only(tmp_path, **config)
    assert "upper bound" in model.forecast([3, 4, 5], [3, 4, 6]).notes[0]
    assert "Only the sizes" in model.kv_size(4096).notes[0]


def test_a_request_that_crashes_the_server_is_named(tmp_path):
    model, first = load("lfm2", tmp_path), ids(700)
    for second in (first, first[:696]):
        use = model.forecast(first, second, [], server="-np 1")
        assert (use.reused, "crashes" in use.notes[0]) == (0, True)


@pytest.mark.parametrize("name", ["lfm2", "gemma4 small"])
def test_a_forecast_from_a_run_goes_by_the_checkpoints_that_its_slot_had(name, tmp_path):
    model, text = load(name, tmp_path), ids(1500)
    context, briefly = llmlab.Context(model, 2048), {"max_tokens": 2, "ignore_eos": True}
    text += context.complete(text, **briefly).ids + ids(40, 1)
    run = context.complete(text, **briefly)
    edits = [[*text[:at], 1, 2] for at in (500, 770, 790, 1000, 1497, 1530)]
    assert [model.forecast(run, e).reused for e in edits] == [
        context.forecast(e).reused for e in edits
    ]


def test_a_comment_in_the_command_is_not_read(tmp_path):
    model = load("llama", tmp_path)
    assert model.kv_size(server="-np 1 # -np 2 -c 512") == model.kv_size(server="-np 1")


@pytest.mark.parametrize("line", ["llama-server $MORE", "-c 512 \u2013ctx-checkpoints 0"])
def test_a_word_that_may_hide_a_flag_is_named(line):
    assert len(ServerFlags.parse(line).unmodelled) == 1


def test_only_llama_servers_own_flags_are_read():
    assert ServerFlags.parse("taskset -c 0-7 ./llama-server -np 2") == ServerFlags.parse("-np 2")
    with pytest.raises(LLMLabError, match="no flag of llama-server"):
        ServerFlags.parse("ollama run qwen3.5")


def test_messages_are_rendered_as_the_server_would_and_earlier_turns_are_not_assumed(tmp_path):
    source = (
        "{% if enable_thinking %}hm{% endif %}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    model = load("lfm2", tmp_path).with_template(source)
    first = [user("a b " * 40), {"role": "assistant", "content": "c"}, user("d e " * 40)]
    second = [*first[:2], user("e")]
    use = model.forecast(first, second, server="")
    assert use == model.forecast({"messages": first}, {"messages": second}, server="")
    assert "read in one go" in use.notes[-1]
