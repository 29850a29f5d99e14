import pytest

import llmlab
from tests import peers, texts, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The vocabulary has no token")


def assert_same_pieces_and_stops(path):
    model, theirs = llmlab.load(path), peers.LlamaVocabulary(path)
    assert model.stop_ids == theirs.stop_ids()
    for token in model.tokenizer.tokens(range(len(model.tokenizer))):
        assert token.piece == theirs.piece(token.id, special=True)
        assert token.printed == theirs.piece(token.id, special=False)


@pytest.mark.parametrize("parse_special", [True, False])
def test_the_default_model_gives_the_same_ids(smol, parse_special):
    theirs = peers.LlamaVocabulary(smol.file.path)
    for text in [texts.PROSE, *texts.mixed_strings(2000, ["<|im_end|>", "<reponame>", "<|im"])]:
        assert smol.tokenizer.encode(text, True, parse_special) == theirs.encode(
            text, True, parse_special
        ), repr(text)


def test_the_default_model_has_the_same_pieces_and_stop_tokens(smol):
    assert_same_pieces_and_stops(smol.file.path)
    assert smol.stop_ids == {0, 2, 4}


@pytest.mark.parametrize(
    ("spellings", "keys"),
    [
        (
            [
                "<|eot_id|>",
                "</s>",
                "<|end|>",
                "<fim_pad>",
                "<|file_sep|>",
                "<PRE>",
                "<|eot|>",
                "<other>",
            ],
            {},
        ),
        (["<|end|>", "<|call|>", "<|return|>", "<|channel|>"], {}),
        (["</s>", "<|tool_response>", "<turn|>"], {}),
        (["<PAD>", "<mine>"], {"fim_pad_token_id": 268, "eot_token_id": 100}),
    ],
)
def test_tokens_are_recognised_by_spelling_in_the_same_way(tmp_path, spellings, keys):
    metadata = tiny.llama()[0] | tiny.vocabulary([(text, 1) for text in spellings], **keys)
    assert_same_pieces_and_stops(tiny.write(tmp_path / "v.gguf", metadata, {}))
