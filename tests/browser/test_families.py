"""The views of a model's inside, on windowed, expert and recurrent layers."""

import pytest

from tests import families, tiny
from tests.browser import jupyterlab

MODELS = {"oss": "gpt-oss", "gemma": "gemma4 small", "lfm": "lfm2moe", "nemotron": "nemotron_h"}
SETUP = f"""import llmlab
{", ".join(MODELS)} = (llmlab.load(name + '.gguf', kernels='numpy') for name in {list(MODELS)})
text = 'hello there, how are you?'"""
CELLS = [
    "llmlab.explore(oss.activations(text))",
    "llmlab.explore(lfm.activations(text))",
    "llmlab.explore(gemma.geometry)",
    "llmlab.explore(nemotron.geometry)",
    "llmlab.explore(nemotron.activations(text).logit_lens())",
    "context = llmlab.Context(gemma)\ncontext.complete([5] * 900, max_tokens=1)\nllmlab.explore(context)",
]


@pytest.fixture(scope="module")
def notebook(lab, folder):
    for name, variant in MODELS.items():
        tiny.write(folder / f"{name}.gguf", *families.build(variant))
    jupyterlab.write(folder / "families.ipynb", [SETUP, *CELLS])
    return lab.open(f"{folder.name}/families.ipynb")


def test_attention_with_a_window_a_sink_and_experts(notebook):
    widget, expect = notebook.output("oss.activations"), notebook.expect
    for words in ("only the last 7 tokens", "sink takes", "sends it to expert"):
        expect(widget).to_contain_text(words)
    widget.get_by_role("slider").press("ArrowRight")
    expect(widget).not_to_contain_text("only the last")


def test_a_convolution_between_layers_of_attention(notebook):
    widget, expect = notebook.output("lfm.activations"), notebook.expect
    expect(widget).to_contain_text("whose state is its last 2 inputs")
    widget.get_by_role("slider").press("ArrowRight")
    widget.get_by_alt_text("Head 3").click()
    widget.get_by_role("slider").press("ArrowRight")  # to a layer that has no head 3
    expect(widget).to_contain_text("forgets all else")
    expect(widget).to_contain_text("sends it to expert")
    notebook.photograph(widget, "convolution")


def test_the_geometry_of_each_kind_of_layer(notebook):
    widget, expect = notebook.output("gemma.geometry"), notebook.expect
    expect(widget).to_contain_text("of a head's 16 features")
    widget.get_by_role("slider").first.press("End")
    expect(widget).to_contain_text("of a head's 32 features")
    expect(widget).to_contain_text("keys and values of layer 3")
    widget = notebook.output("nemotron.geometry")
    for words in (
        "one matrix of 16 by 16",
        "feed-forward network alone",
        "order only from the mask",
    ):
        expect(widget).to_contain_text(words)
        widget.get_by_role("slider").first.press("ArrowRight")


def test_the_lens_and_the_memory(notebook):
    widget, expect = notebook.output("logit_lens"), notebook.expect
    widget.locator(".lens td").first.click()
    expect(widget.locator(".top")).to_contain_text("Layer 0")
    widget = notebook.output("llmlab.explore(context)")
    for words in (
        "2 windowed layers",
        "The oldest is at 132",
        "Checkpoints at 384 and 896",
        "2 shared layers",
    ):
        expect(widget.locator(".memory")).to_contain_text(words)
    notebook.photograph(widget.locator(".memory"), "windows")
