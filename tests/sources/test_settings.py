"""What a checkpoint says beside its weights: BOS, the pad token, templates and sampling."""

import json
import warnings

import httpx
import pytest

import llmlab
from llmlab import LLMLabError, LLMLabWarning
from llmlab.conversion import converter
from tests import checkpoints, peers, tiny
from tests.conversations import user

pytestmark = pytest.mark.usefixtures("cache")
BOS, OTHER, EOS = "<|endoftext|>", "<|im_start|>", "<|im_end|>"  # ids 0, 1 and 2
SETTINGS = {"bos_token": BOS, "eos_token": EOS, "tokenizer_class": "PreTrainedTokenizerFast"}


@pytest.fixture
def folder(tmp_path):
    folder = checkpoints.write_llama(tmp_path / "hf")
    change(folder / "tokenizer_config.json", SETTINGS)
    return folder


def change(path, changes):
    checkpoints.write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def converted(folder):
    return llmlab.convert(folder, folder.parent / "out.gguf", overwrite=True)


def in_transformers(folder):
    return peers.module("transformers").AutoTokenizer.from_pretrained(folder)


def adding(*layout):
    """A post-processor. None stands for the text."""
    single = [
        {"SpecialToken" if text else "Sequence": {"id": text or "A", "type_id": 0}}
        for text in layout
    ]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {
            t: {"id": t, "ids": [id], "tokens": [t]} for id, t in enumerate([BOS, OTHER, EOS])
        },
    }


PROCESSORS = {
    "none": None,
    "byte level": checkpoints.BYTE_LEVEL,
    "plain": adding(None),
    "bos": adding(BOS, None),
    "eos": adding(None, EOS),
    "in a sequence": {
        "type": "Sequence",
        "processors": [checkpoints.BYTE_LEVEL, adding(BOS, None)],
    },
    "bert": {"type": "BertProcessing", "cls": [BOS, 0], "sep": [EOS, 2]},
}


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("flag", [True, False, None])
@pytest.mark.slow
def test_bos_and_eos_are_added_as_in_transformers(folder, processor, flag):
    change(folder / "tokenizer.json", {"post_processor": PROCESSORS[processor]})
    change(folder / "tokenizer_config.json", {"add_bos_token": flag, "add_eos_token": flag})
    theirs = in_transformers(folder).encode("hello")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        model, path = llmlab.load(folder), converted(folder)
    assert model.tokenizer.encode("hello") == peers.LlamaVocabulary(path).encode("hello") == theirs
    said = " ".join(str(warning.message) for warning in warned)
    assert ("add_bos_token" in said) == (flag not in (None, theirs[0] == 0))
    assert ("add_eos_token" in said) == (flag not in (None, theirs[-1] == 2))


def test_the_token_that_is_added_is_bos_if_none_is_named(folder):
    change(folder / "tokenizer.json", {"post_processor": adding(OTHER, None)})
    change(folder / "tokenizer_config.json", {"bos_token": None})
    assert llmlab.load(folder).tokenizer.encode("") == in_transformers(folder).encode("") == [1]


@pytest.mark.parametrize("layout", [(OTHER, None), (BOS, OTHER, None), (None, OTHER)])
def test_an_added_token_that_gguf_cannot_add_is_named(folder, layout):
    change(folder / "tokenizer.json", {"post_processor": adding(*layout)})
    with pytest.warns(LLMLabWarning, match="transformers adds .*im_start"):
        converted(folder)


PADDING = {
    "strategy": "BatchLongest", "direction": "Left", "pad_id": 1, "pad_type_id": 0,
    "pad_token": OTHER,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"pad_token": OTHER}, "config.json": {"pad_token_id": 0}},
        {
            "special_tokens_map.json": {"pad_token": {"content": OTHER}},
            "tokenizer_config.json": {"pad_token": None},
        },
        {"tokenizer.json": {"padding": PADDING}},
        {"config.json": {"pad_token_id": 1}, "generation_config.json": {"pad_token_id": 0}},
        {"generation_config.json": {"pad_token_id": 1}, "config.json": {"pad_token_id": None}},
    ],
    ids=lambda files: next(iter(files)),
)
def test_the_pad_token_comes_along_from_wherever_it_is_named(folder, files):
    for name, changes in files.items():
        change(folder / name, changes)
    for source in (folder, converted(folder)):
        assert llmlab.load(source).file.metadata["tokenizer.ggml.padding_token_id"] == 1
    assert in_transformers(folder).pad_token_id == (
        None if "generation_config.json" in files else 1
    )


def test_the_templates_that_transformers_saves_all_come_along(folder):
    original = in_transformers(folder)
    original.chat_template = {
        name: name + "{{ messages[0].content }}" for name in ("default", "rag", "tool_use")
    }
    original.save_pretrained(folder)
    assert (folder / "additional_chat_templates/rag.jinja").is_file()
    their_writer = peers.module("gguf").GGUFWriter(None, "llama")
    their_writer.add_chat_template(peers.module("gguf").SpecialVocab(folder).chat_template)
    theirs = {k: v.value for k, v in their_writer.kv_data[0].items() if "chat_template" in k}
    theirs["tokenizer.chat_templates"].sort()

    change(
        folder / "tokenizer_config.json", {"chat_template": [{"name": "old", "template": "{{1}}"}]}
    )
    for source in (folder, converted(folder)):
        model = llmlab.load(source)
        assert model.templates == in_transformers(folder).chat_template == original.chat_template
        assert {k: v for k, v in model.file.metadata.items() if "chat_template" in k} == theirs
        assert model.with_template("rag").prompt([user("a")]).text == "raga"


def test_an_additional_template_is_read_as_any_editor_saves_it_and_never_overwritten(folder):
    (more := folder / "additional_chat_templates").mkdir()
    (more / "rag.jinja").write_bytes("\ufeff{{ 1 }}\r\né".encode())
    (more / "._rag.jinja").write_bytes(b"\0\5\x16\7\xff")
    assert llmlab.load(folder).templates == {"default": tiny.CHATML, "rag": "{{ 1 }}\né"}
    with pytest.raises(LLMLabError, match="also the input"):
        llmlab.convert(folder, more / "rag.jinja", overwrite=True)


def test_sampling_defaults_have_the_keys_and_types_that_llama_cpps_converter_gives(folder):
    given = {
        "sequence": "top_k;temperature", "top_k": 20, "top_p": 1, "min_p": 0.1, "temperature": 0.6,
        "xtc_probability": 0.5, "xtc_threshold": 0.2, "penalty_last_n": 32, "penalty_repeat": 1.1,
        "mirostat": 2, "mirostat_tau": 4.0, "mirostat_eta": 0.3, "do_sample": True, "num_beams": 1,
    }  # fmt: skip
    change(folder / "generation_config.json", given)
    gguf = peers.module("gguf")
    gguf.Metadata.load(model_path=folder).set_gguf_meta_model(
        writer := gguf.GGUFWriter(None, "llama")
    )
    theirs = {k: v for k, v in writer.kv_data[0].items() if k.startswith("general.sampling")}
    ours = {k: v for k, v in gguf.GGUFReader(converted(folder)).fields.items() if "sampling" in k}
    assert len(theirs) == 12
    assert {k: v.types[0] for k, v in ours.items()} == {k: v.type for k, v in theirs.items()}
    assert {k: v.contents() for k, v in ours.items()} == pytest.approx(
        {k: v.value for k, v in theirs.items()}
    )


@pytest.mark.slow
def test_llmlab_and_llama_server_start_from_the_checkpoints_sampling(folder):
    given = {"temperature": 0.6, "top_k": 20, "min_p": None, "repetition_penalty": 1.05}
    change(folder / "generation_config.json", given)
    wanted = {"temperature": 0.6, "top_k": 20, "min_p": 0.05, "repeat_penalty": 1.05}
    assert llmlab.load(folder).sampling == llmlab.Sampling(**wanted)
    with peers.llama_server(converted(folder)) as url:
        theirs = httpx.get(f"{url}/props").json()["default_generation_settings"]["params"]
    assert {name: theirs[name] for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("name", "value"),
    [("do_sample", False), ("no_repeat_ngram_size", 3), ("top_k", "many"), ("top_p", [1])],
)
def test_a_generation_setting_that_is_left_out_is_named(folder, name, value):
    change(folder / "generation_config.json", {name: value, "temperature": 0.5})
    with pytest.warns(LLMLabWarning, match=f"Not in the new file: The setting {name}="):
        converted(folder)
    with pytest.warns(LLMLabWarning, match=name):
        model = llmlab.load(folder)
    assert model.file.unread == (f"The setting {name}={value!r} in generation_config.json",)
    assert model.sampling == llmlab.Sampling(temperature=0.5)


def test_an_older_converters_result_is_not_reused(folder, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(converter, "VERSION", 1)
        llmlab.load(folder).logits([5])
    [old] = cache.glob("*/*.gguf")
    llmlab.load(folder).logits([5])
    assert not old.exists()


GLM = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


@pytest.mark.parametrize("listed_in", ["generation_config.json", "config.json", None])
def test_glm_stops_on_the_next_turns_header(folder, listed_in):
    markers = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    added = {str(id): {"content": text, "special": True} for id, text in enumerate(markers, 267)}
    settings = {"eos_token": BOS, "chat_template": GLM, "added_tokens_decoder": added}
    checkpoints.write_json(folder / "tokenizer_config.json", settings)
    change(folder / "config.json", {"model_type": "glm4_moe", "vocab_size": 280, "eos_token_id": 0})
    if listed_in:
        change(folder / listed_in, {"eos_token_id": [0, 270, 272]})
    model = llmlab.load(folder)
    assert [model.file.metadata[f"tokenizer.ggml.{r}_token_id"] for r in ("eot", "eom")] == [
        270,
        272,
    ]
    found = [f.severity for f in llmlab.diagnose(model).findings if f.code == "closer-not-stop"]
    assert found == ([] if listed_in else ["warning"])  # then transformers alone runs on
