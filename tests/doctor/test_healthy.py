"""No false alarms. Each vocabulary here is written out from the template and the model's own files."""

import pytest

import llmlab
from llmlab.templates.template import FORMATS
from tests.doctor.patients import CHATML, LLAMA3, faults, header

pytestmark = pytest.mark.slow

THINK = "<think> </think>"
TOOL = "<tool_call> </tool_call> <tool_response> </tool_response>"


def family(control, stops, closers, user="", **keys):
    """`stops` is what llama.cpp stops on, and `closers` those of them that follow a reply."""
    return {"control": control, "user": user, **keys}, set(stops.split()), closers.split()


QWEN = family(
    CHATML, "<|endoftext|> <|im_end|>", "<|im_end|>", f"{THINK} {TOOL}", architecture="qwen3"
)
LFM = family(
    f"<|startoftext|> {CHATML}", "<|endoftext|> <|im_end|>", "<|im_end|>", THINK, add_bos_token=True
)
LLAMA = family(
    LLAMA3,
    "<|end_of_text|> <|eot_id|> <|eom_id|>",
    "<|eot_id|>",
    eos="<|eot_id|>",
    add_bos_token=True,
)
HERMES = family(
    f"<|begin_of_text|> {CHATML}",
    "<|endoftext|> <|im_end|>",
    "<|im_end|>",
    TOOL,
    add_bos_token=True,
)
END = "<｜end▁of▁sentence｜>"
DEEPSEEK = family(
    f"<｜begin▁of▁sentence｜> {END}",
    END,
    END,
    f"<｜User｜> <｜Assistant｜> {THINK}",
    add_bos_token=True,
)
MISTRAL = family(
    "<s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] </s>",
    "</s>",
    "</s>",
    add_bos_token=True,
    pre="tekken",
)
KIMI = family(
    "[BOS] [EOS] <|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|im_end|>",
    "[EOS] <|im_end|>",
    "<|im_end|>",
    architecture="deepseek2",
)
TURN = "<|END_OF_TURN_TOKEN|>"
COHERE = family(
    f"<BOS_TOKEN> <|START_OF_TURN_TOKEN|> <|USER_TOKEN|> <|CHATBOT_TOKEN|> <|SYSTEM_TOKEN|> "
    f"<|START_RESPONSE|> <|END_RESPONSE|> {TURN}",
    TURN,
    TURN,
    "<|START_THINKING|> <|END_THINKING|>",
    add_bos_token=True,
    architecture="command-r",
)
GRANITE = family(
    "<|start_of_role|> <|end_of_role|> <|end_of_text|>",
    "<|end_of_text|>",
    "<|end_of_text|>",
    bos="<|end_of_text|>",
    architecture="granite",
)
GEMMA4 = family(
    "<bos> <|turn> <turn|> <eos>",
    "<eos> <turn|>",
    "<turn|>",
    "<|channel> <channel|>",
    add_bos_token=True,
    architecture="gemma4",
)
VOCABULARIES = {
    "Apriel-1.6": family(
        "<s> <|begin_system|> <|begin_user|> <|begin_assistant|> <|end|> </s>",
        "</s> <|end|>",
        "<|end|>",
    ),
    "unsloth-Apriel": family(
        "<s> <|system|> <|user|> <|assistant|> <|end|> </s>", "</s> <|end|>", "<|end|> </s>"
    ),
    "CohereForAI": COHERE,
    "GLM": family(
        "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        "<|endoftext|> <|user|> <|observation|>",
        "<|user|>",
        THINK,
        eos="<|endoftext|>",
        eot="<|user|>",
        eom="<|observation|>",
        architecture="glm4moe",
    ),
    "HuggingFaceTB": QWEN,
    "Qwen": QWEN,
    "Kimi": KIMI,
    "moonshotai": KIMI,
    "LFM2": LFM,
    "MiniMax": family("]~!b[ ]~b] [e~[", "[e~[", "[e~[", THINK, architecture="minimax-m2"),
    "Mistral": MISTRAL,
    "mistralai": MISTRAL,
    "NVIDIA": family(
        "<s> </s> <SPECIAL_10> <SPECIAL_11> <SPECIAL_12>",
        "</s> <SPECIAL_12>",
        "<SPECIAL_12>",
        THINK,
        pre="tekken",
        add_bos_token=False,
        architecture="nemotron_h",
    ),
    "NousResearch": HERMES,
    "deepseek": DEEPSEEK,
    "llama-cpp-deepseek": DEEPSEEK,
    "llama-cpp-rwkv": family("<s>", "<s>", "", architecture="rwkv7"),
    "fireworks": LLAMA,
    "meetkai": LLAMA,
    "meta-llama": LLAMA,
    "google-gemma-2": family(
        "<bos> <start_of_turn> <end_of_turn> <eos>",
        "<eos> <end_of_turn>",
        "<end_of_turn>",
        add_bos_token=True,
        architecture="gemma2",
    ),
    "google-gemma-4": GEMMA4,
    "ibm": GRANITE,
    "microsoft": family(
        "<s> <|system|> <|user|> <|assistant|> <|end|> <|endoftext|>",
        "<|end|> <|endoftext|>",
        "<|end|> <|endoftext|>",
        architecture="phi3",
    ),
    "openai": family(
        "<|startoftext|> <|endoftext|> <|start|> <|message|> <|channel|> <|end|> <|call|> <|return|>",
        "<|endoftext|> <|call|> <|return|>",
        "<|return|>",
        architecture="gpt-oss",
    ),
}
REALLY_FAULTY = {
    # It puts the system message into the last turn if that is the user's. In training it is a reply.
    "mistralai-Mistral-Nemo-Instruct-2407": {"content-dropped": "warning"},
    # It has no branch for the system role, and no error either.
    "ggml-vocab-phi-3": {"content-dropped": "warning"},
}


@pytest.mark.parametrize("prefix", VOCABULARIES)
@pytest.mark.thorough(keep_every=4)
def test_public_templates_are_healthy_until_their_closer_stops_nothing(corpus, prefix):
    keys, stops, closers = VOCABULARIES[prefix]
    paths = sorted((corpus / "templates").glob(f"{prefix}*"))
    assert paths
    for path in paths:
        model = header(source := path.read_text(encoding="utf-8"), **keys)
        assert {token.text for token in model.tokenizer.tokens(model.stop_ids)} == stops
        assert faults(model) == REALLY_FAULTY.get(path.stem, {}), path.stem
        if not closers:
            continue
        # The template now writes twins of its closers, which llama.cpp does not know.
        twins = {closer: f"<|twin_{number}|>" for number, closer in enumerate(closers)}
        for closer, twin in twins.items():
            source = source.replace(closer, twin)
        eos = model.tokenizer.vocabulary.role_text("eos")
        source = f"{{% set eos_token = '{twins.get(eos, eos)}' %}}{source}"
        broken = header(
            source, **keys | {"eos": eos, "control": " ".join([keys["control"], *twins.values()])}
        )
        assert faults(broken).get("closer-not-stop") == "error", path.stem


def test_every_public_template_has_a_vocabulary_here(corpus):
    assert all(
        path.name.startswith(tuple(VOCABULARIES)) for path in (corpus / "templates").iterdir()
    )


def test_public_vocabularies(corpus):
    paths = sorted((corpus / "vocab").glob("*.gguf"))
    found = {path.stem: faults(llmlab.load(path)) for path in paths}
    assert len(found) >= 6
    assert found == {name: REALLY_FAULTY.get(name, {}) for name in found}


@pytest.mark.parametrize("source", ["hf:HuggingFaceTB/SmolLM2-135M-Instruct", "hf:gpt2"])
def test_real_checkpoints(smol, source):
    assert faults(llmlab.load(source)) == {}


def test_the_default_model_even_when_it_is_run(smol):
    report = llmlab.diagnose(smol, generate=True)
    assert (report.codes, len(report.runs)) == ([], 3)


@pytest.mark.parametrize(
    "name", ["alpaca", "vicuna", "zephyr", "llama2", "mistral-v1", "deepseek2"]
)
def test_plain_text_formats_on_a_vocabulary_with_no_markers(name):
    assert faults(header(name, "<s> </s>", add_bos_token=True)) == {}


@pytest.mark.parametrize("name", FORMATS)
def test_no_named_format_drops_or_mangles_or_misopens(name):
    assert faults(header(name)).keys() <= {"template-mismatch"}
