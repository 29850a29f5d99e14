"""The three projectors, against transformers and llama.cpp."""

import json
import urllib.request

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import llmlab
from tests import checkpoints, peers
from tests.pictures import asking, noise
from tests.sources.test_families import CONFIGS

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"clip.vision.preproc_image_size": 512}
VISION = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2,
    "image_size": 32, "patch_size": 8,
}  # fmt: skip
KINDS = {
    "idefics3": ({"model_type": "llama"}, {}, {"scale_factor": 2}),
    "llava": ({"model_type": "stablelm"}, {"model_type": "clip_vision_model"}, {}),
    "gemma3": (
        {"model_type": "gemma3_text", **CONFIGS["gemma3_text"]},
        {"vision_use_head": False},
        {"mm_tokens_per_image": 4},
    ),
}


def word():
    image = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(image).text((60, 70), "HARBOR", "black", ImageFont.load_default(90))
    return image


def served(url, messages, **more):
    body = json.dumps({"messages": messages, "temperature": 0, **more}).encode()
    return json.load(urllib.request.urlopen(f"{url}/v1/chat/completions", body))


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiny_checkpoint_gives_transformers_logits_here_and_in_llama_cpp(
    kind, tmp_path, record_property, monkeypatch
):
    torch, transformers = peers.module("torch"), peers.module("transformers")
    torch.manual_seed(0)
    text, vision, own = KINDS[kind]
    text = checkpoints.CONFIG | {"pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 2} | text
    own = own | {
        "image_token_id" if kind == "idefics3" else "image_token_index": 0,
        "tie_word_embeddings": kind == "gemma3",
    }
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=VISION | vision, **own
    )
    theirs = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for array in theirs.state_dict().values():
        array += 0.1 * torch.randn_like(array)
    theirs.save_pretrained(folder := tmp_path / "hf")
    checkpoints.write_tokenizer(folder)
    checkpoints.write_json(
        folder / "preprocessor_config.json",
        {"size": {"longest_edge": 32}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    )
    path = llmlab.convert(folder, tmp_path / "a.gguf", "f32")
    model, image = (
        llmlab.load(path, mmproj=(mmproj := tmp_path / "mmproj-a.gguf")),
        noise(size=(32, 32)),
    )
    ids = torch.tensor([(prompt := model.prompt(asking(image))).ids])
    pixels = torch.tensor(np.asarray(image) / 127.5 - 1).float().permute(2, 0, 1)[None]
    more = {"token_type_ids": (ids == 0).long()} if kind == "gemma3" else {}
    with torch.no_grad():
        wanted = (
            theirs(
                input_ids=ids, pixel_values=pixels[None] if kind == "idefics3" else pixels, **more
            )
            .logits[0]
            .numpy()
        )
    record_property("mean KL", float(kl := peers.mean_kl(wanted, model.logits(prompt))))
    assert (
        kl
        < 1e-6
        < 1e-4
        < peers.mean_kl(wanted, model.logits(model.prompt(asking(noise(1, (32, 32))))))
    )
    if kind == "idefics3":
        return  # llama.cpp needs SmolVLM's own markers in the vocabulary
    with peers.llama_server(
        path, "--mmproj", mmproj, "--jinja", "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    ) as url:
        reply = served(url, asking(image), max_tokens=1, logprobs=True, top_logprobs=5)
    if (
        kind == "llava"
    ):  # llama.cpp puts CLIP's class embedding last, where it was trained to be first
        model, stack = llmlab.load(path, mmproj=mmproj), np.vstack
        monkeypatch.setattr(np, "vstack", lambda parts: stack(parts[::-1]))
    run = llmlab.Context(model).complete(model.request({"messages": asking(image)}), max_tokens=1)
    assert reply["usage"]["prompt_tokens"] == run.prompt_tokens
    top = [
        each["logprob"] for each in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    ]
    assert [each.logprob for each in run.steps[0].alternatives[:5]] == pytest.approx(top, abs=0.02)


@pytest.fixture(scope="module")
def processor():
    return peers.module("transformers").AutoProcessor.from_pretrained(SMOL)


def processed(processor, image, **options):
    chat = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
    ]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=text, images=[image], return_tensors="pt", **options)


@pytest.mark.parametrize("size", [(640, 480), (333, 1001), (3000, 9)])
def test_smolvlm_has_the_processors_ids_and_pixels(processor, size):
    model, theirs = llmlab.load(f"hf:{SMOL}"), processed(processor, noise(size=size))
    prompt = model.prompt(asking(noise(size=size)))
    assert prompt.ids == theirs["input_ids"][0].tolist()
    ours = np.array(model.tiling.tiles(prompt.images[0])).transpose(0, 3, 1, 2) / 127.5 - 1
    assert np.abs(ours - theirs["pixel_values"][0].numpy()).max() < 1e-5


def test_the_doctor_finds_no_fault_in_smolvlm():
    assert llmlab.diagnose(llmlab.load(f"hf:{SMOL}"), messages=asking(word())).codes == []


def test_smolvlm_has_transformers_logits(processor, record_property):
    torch, model = peers.module("torch"), llmlab.load(f"hf:{SMOL}", overrides=ONE_TILE)
    theirs = peers.module("transformers").AutoModelForImageTextToText.from_pretrained(
        SMOL, dtype=torch.float32
    )
    with torch.no_grad():
        wanted = (
            theirs(**processed(processor, word(), size={"longest_edge": 512})).logits[0].numpy()
        )
    record_property(
        "mean KL", float(kl := peers.mean_kl(wanted, model.logits(model.prompt(asking(word())))))
    )
    assert kl < 1e-4


@pytest.mark.thorough
def test_converted_smolvlm_reads_a_word_here_and_in_llama_server(tmp_path):
    path, chat = (
        llmlab.convert(f"hf:{SMOL}", tmp_path / "a.gguf"),
        asking(word(), text="What word is written here?"),
    )
    keys = {"clip.vision.preproc_image_size": 1024}
    small = (
        llmlab.gguf.read(tmp_path / "mmproj-a.gguf")
        .with_metadata(keys)
        .save(tmp_path / "small.gguf")
    )
    model = llmlab.load(path, mmproj=small)
    run = llmlab.Context(model).complete(
        model.request({"messages": chat}), temperature=0, max_tokens=20
    )
    with peers.llama_server(path, "--mmproj", small, "--jinja", "-t", 2) as url:
        reply = served(url, chat, max_tokens=20)
    assert "harbor" in run.text.lower()
    assert "harbor" in reply["choices"][0]["message"]["content"].lower()
    assert reply["usage"]["prompt_tokens"] == run.prompt_tokens
