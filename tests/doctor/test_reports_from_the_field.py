"""Faults from public bug reports, each rebuilt as a small input.

Where the fault was in a file or a request, llmlab names it. Where it was an engine's, llmlab lacks it.
"""

import json

import numpy as np
import pytest

import llmlab
from llmlab import Context, Sampling
from llmlab.templates.template import named
from tests import checkpoints, families, tiny
from tests.doctor.patients import ASK, chatml, faults, finding, header, llama3

CHAT = [*ASK, {"role": "assistant", "content": "hello"}]
SYSTEM = {"role": "system", "content": "Be brief"}
OPENS = "<|im_start|>assistant\n"
GEMMA = {"control": "<bos> <start_of_turn> <end_of_turn> <eos>", "architecture": "gemma2"}
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"a": "b"}'}}
CALLED = [
    *ASK,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"c": "d"}'},
]
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"


@pytest.fixture
def saying(tmp_path):
    return lambda *pieces, end=True: Context(tiny.scripted(tmp_path / "m.gguf", pieces, end))


@pytest.fixture
def folder(tmp_path):
    """A checkpoint whose replies end with id 2, which is also its tokenizer's EOS."""

    def write(config, generation=None):
        path = checkpoints.write_llama(tmp_path / "m", eos_token_id=config)
        if generation is not None:
            (path / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
        return llmlab.load(path)

    return write


def spm(**keys):
    texts = ["<unk>", "<s>", "</s>", "▁", "▁a", "a", "{", "▁{"]
    keys = {"model": "llama", "tokens": texts, "token_type": [2, 3, 3, 1, 1, 1, 1, 1]} | keys
    return llmlab.Model(
        llmlab.gguf.GGUFFile("m", {}, dict).with_metadata(
            {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
        )
    )


class TestStopSetMismatch:
    def test_turns_close_with_eot_id_but_only_end_of_text_is_eos(self):
        found = finding("closer-not-stop", llama3(eos="<|end_of_text|>"))
        assert (found.llama_cpp, found.transformers[:7]) == ("stops", "runs on")

    def test_a_loader_that_uses_one_eos_id(self, saying):
        model = llmlab.load(
            saying(b"a").model.file.path, overrides={"tokenizer.ggml.eos_token_id": 0}
        )
        assert Context(model).complete("x").stop.token_id == tiny.END

    def test_config_json_gives_eos_0(self, folder):
        assert faults(folder(0)) == {"closer-not-stop": "warning"}

    def test_an_import_that_declares_no_stop_entry(self, saying):
        assert faults(saying(b"a").chat(ASK, stop_ids=[], max_tokens=4)) == {
            "closer-ignored": "warning"
        }

    def test_the_tokenizer_and_the_generation_config_disagree(self, folder):
        found = finding("closer-not-stop", folder(2, generation=0))
        assert (found.severity, found.llama_cpp, found.transformers) == (
            "warning",
            "stops",
            "runs on",
        )


class TestStopNeverLearned:
    def test_a_collator_hides_eos_from_the_loss(self):
        ids = header().prompt(CHAT, False).ids
        example = {"input_ids": ids, "labels": [-100 if id == 2 else id for id in ids]}
        assert "masked" in finding("training-mismatch", header(), examples=[example]).message

    def test_a_base_shares_one_token_for_pad_and_eos(self):
        assert finding("pad-is-eos", llama3(None, eos="<|end_of_text|>", padding="<|end_of_text|>"))

    def test_a_template_puts_no_eos_after_the_reply(self):
        model = header(named("mistral-v1").source.replace(" + eos_token", ""), "<s> </s>")
        assert "no stop token" in finding("training-mismatch", model, examples=[CHAT]).message

    def test_an_exported_template_closes_replies_with_end_of_text(self):
        closer = "('<|end_of_text|>' if message.role == 'assistant' else '<|eot_id|>')"
        exported = llama3(named("llama3").source.replace("'<|eot_id|>'", closer))
        example = {"messages": CHAT, "input_ids": llama3().prompt(CHAT, False).ids}
        found = finding("training-mismatch", exported, examples=[example])
        assert "serving has <|end_of_text|>" in found.evidence.caption


class TestBosCount:
    def test_formatter_and_completion_each_add_one(self):
        assert llama3().prompt(ASK).ids.count(0) == 1

    def test_rendered_text_is_encoded_again(self):
        text = llama3().template.render(ASK, bos_token="<|begin_of_text|>").text
        assert faults(llama3(), prompt=text) == {"double-bos": "warning"}

    def test_a_template_too_complex_to_give_a_hint(self):
        model = llama3(
            named("llama3").source.replace("bos_token", "['<|begin', 'of', 'text|>'] | join('_')")
        )
        assert (model.prompt(ASK).ids.count(0), finding("double-bos", model).severity) == (
            1,
            "info",
        )

    def test_a_template_that_writes_none_still_gets_one(self):
        assert (
            llama3(named("llama3").source.replace("bos_token", "''")).prompt(ASK).ids.count(0) == 1
        )

    def test_a_converter_did_not_set_the_flag(self):
        assert faults(header(None, **GEMMA)) == {"missing-bos": "error"}
        assert header(None, **GEMMA, model="gemma4").tokenizer.encode("")[:1] == [
            0
        ]  # forced, as in llama.cpp

    def test_a_harness_sends_none(self):
        assert faults(header("gemma", **GEMMA, add_bos_token=True), prompt=[40]) == {
            "missing-bos": "warning"
        }


class TestMarkerSplit:
    def test_turn_markers_are_typed_normal(self):
        model = header("gemma", "<bos> <eos>", normal="<start_of_turn> <end_of_turn>")
        assert faults(model) == {"marker-split": "error"}

    def test_user_defined_think_tags_stay_whole(self):
        assert header(user="<think>").tokenizer.encode("a<think>b", parse_special=False)[1] == 3
        assert faults(header(chatml(OPENS, OPENS + "<think>"), normal="<think>")) == {
            "marker-split": "error"
        }


class TestStopString:
    @pytest.mark.parametrize("marker", ["<|im_start|>", "<|special|>", "<eoa>"])
    def test_one_that_names_a_control_token(self, marker):
        model = header(control="<|endoftext|> <|special|> <eoa> <|im_start|> <|im_end|>")
        assert faults(model, stop=marker) == {"stop-string-hidden": "warning"}

    def test_most_of_one_does_not_reach_the_stream(self, saying):
        assert [step.text for step in saying(b"a", b"EN", b"D").stream("x", stop="END")] == [
            "a",
            "",
            "",
        ]

    def test_two_words_fire_in_a_stream(self, saying):
        assert (
            saying(b"a", b" the", b" end", b"!").stream("x", stop="the end").result().text == "a "
        )

    def test_the_last_characters_do_not_vanish(self, saying):
        assert saying(b"a long reply").complete("x", stop="<|im_end|>").text == "a long reply"


class TestTokenizerMismatch:
    def test_an_older_conversion_has_no_pretokenizer_name(self):
        assert faults(header(pre=None)) == {"pretokenizer-missing": "error"}

    def test_an_old_llama_3_is_not_refused(self):
        assert "pre=str:llama-bpe" in finding("pretokenizer-missing", llama3(pre=None)).fix

    def test_a_space_after_a_special_token_is_shown_and_taken_off_again(self):
        tokenizer = spm().tokenizer
        assert [token.text for token in tokenizer.tokenize("a</s>a", False)] == [" a", "</s>", " a"]
        assert tokenizer.decode(tokenizer.encode("a</s>a", False), special=True) == "a</s>a"

    def test_joining_tokenized_fragments_adds_spaces(self):
        model = spm().with_template(
            "{% for m in messages %}{{ m.content }}{% endfor %}"
            "{{ '' if add_generation_prompt else eos_token }}"
        )
        chat = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        joined = [*model.tokenizer.encode("a"), *model.tokenizer.encode("a</s>", False)]
        assert (
            "other ids"
            in finding(
                "training-mismatch", model, examples=[{"messages": chat, "input_ids": joined}]
            ).message
        )

    def test_a_collator_that_cannot_find_its_marker_masks_everything(self):
        model = header(
            "{% for m in messages %}{{ m.role[:1] }} word {{ m.content }}{{ eos_token }}{% endfor %}"
        )
        ids, marker = model.prompt(CHAT, False).ids, model.tokenizer.encode("word")
        found = [
            i for i in range(len(ids)) if ids[i : i + len(marker)] == marker
        ]  # " w" is one token
        labels = [id if found and i > found[-1] else -100 for i, id in enumerate(ids)]
        examples = [{"input_ids": ids, "labels": labels}]
        assert "masked" in finding("training-mismatch", model, examples=examples).message


class TestWrongTemplate:
    def test_an_unrecognised_embedded_template_is_still_run(self):
        model = header("{% for m in messages %}odd {{ m.content }}{% endfor %}")
        assert (model.template.family, model.prompt(ASK).text) == (None, "odd Hi")

    def test_serving_and_training_templates_differ(self):
        text = header("alpaca").prompt(CHAT, False).text
        assert faults(header(), examples=[text]) == {"training-mismatch": "warning"}

    def test_a_repository_update_removed_the_template(self):
        assert faults(header(None, "<s> </s>", name="Mistral-7B-Instruct")) == {
            "template-missing": "error"
        }


class TestContentLostOrMangled:
    def test_a_system_only_chat_renders_as_nothing(self):
        model = header(
            chatml(
                "in messages %}",
                "in messages if m.role != 'system' %}"
                "{{ messages[0].content if loop.first and messages[0].role == 'system' }}",
            )
        )
        assert (faults(model), faults(model, [SYSTEM])) == ({}, {"content-dropped": "warning"})

    def test_the_template_prints_an_unset_variable(self):
        assert faults(header(chatml("m.content", "text"))) == {"content-dropped": "error"}

    def test_list_content_is_printed_as_a_python_literal(self):
        parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
        assert faults(header(), parts) == {"content-mangled": "warning"}
        assert header().prompt(parts).text == header().prompt(ASK).text

    def test_a_tool_call_has_no_content_key(self):
        found = finding(
            "template-error",
            header(chatml("{{ m.content }}", "{{ '' + m.content }}" + CALLS)),
            CALLED,
        )
        assert (found.severity, found.llama_cpp, found.transformers) == (
            "warning",
            "renders them",
            "fails",
        )

    def test_arguments_are_serialised_a_second_time(self):
        model = header(chatml("{{ m.content }}", "{{ m.content }}" + CALLS))
        assert "arguments as a JSON string" in finding("content-mangled", model, CALLED).message
        assert 'f{"a": "b"}' in model.prompt(CALLED).text

    def test_a_tools_result_is_encoded_unconditionally(self):
        model = header(chatml("m.content", "m.content | tojson if m.role == 'tool' else m.content"))
        assert finding("content-mangled", model, CALLED).llama_cpp == "does the same"


class TestGenerationPrompt:
    def test_no_branch_opens_the_assistants_turn(self):
        assert faults(header(chatml(OPENS, ""))) == {"generation-prompt": "error"}

    def test_the_server_did_not_ask_for_one(self):
        assert faults(header(), prompt=header().prompt(ASK, False)) == {
            "generation-prompt": "warning"
        }

    def test_a_prefilled_think_tag_is_kept(self):
        assert header(chatml(OPENS, OPENS + "<think>\n")).prompt(ASK).text.endswith("<think>\n")


class TestCacheMiss:
    def test_a_checksum_in_the_system_text(self):
        one, two = ([SYSTEM | {"content": f"cch={n}; Be brief"}, *ASK] for n in (1, 2))
        assert header().forecast(one, two).difference.token.path == "messages[0].content"

    def test_tools_render_near_the_start(self):
        model = header("{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + tiny.CHATML)
        tools = ({"type": "function", "function": {"name": name}} for name in "ab")
        use = model.forecast(*({"messages": ASK, "tools": [tool]} for tool in tools))
        assert (use.cause, use.difference.token.path) == ("edited", "tools[0].function.name")

    def test_a_toggle_adds_a_line_at_the_head(self):
        model = header("{% if think %}Think.\n{% endif %}" + tiny.CHATML)
        use = model.forecast(model.prompt(ASK, think=False), model.prompt(ASK, think=True))
        assert (use.cause, use.reused, use.difference.token.line) == ("edited", 0, 1)

    def test_an_empty_think_block_is_absent_from_history(self):
        model = header(chatml(OPENS, OPENS + "<think></think>"))
        assert model.forecast(ASK, [*CHAT, *ASK]).cause == finding("history-rewritten", model).code

    def test_later_system_messages_are_merged_into_the_first(self):
        merged = (
            "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}"
        )
        model = header(merged + chatml("in messages", "in messages if m.role != 'system'"))
        assert (
            model.forecast([SYSTEM, *ASK], [SYSTEM, *CHAT, SYSTEM, *ASK]).cause
            == "history-rewritten"
        )

    def test_sampled_ids_are_not_the_canonical_ones(self, saying):
        context = saying(b"hell", b"o")
        context.chat(ASK)
        assert context.chat([*CHAT, *ASK]).cache.cause == "retokenized"

    def test_one_word_is_split_differently(self):
        assert header().forecast("say hel", "say hello there").cause == "retokenized"

    def test_a_windowed_cache_can_roll_back(self, tmp_path):
        context = Context(llmlab.load(families.write("gemma3", tmp_path)))
        context.complete(range(40, 80), max_tokens=0)
        assert context.complete([*range(40, 50), 7], max_tokens=0).cache.reused == 10


class TestStreamDecode:
    def test_an_emoji_in_several_tokens_is_sent_whole(self, saying):
        assert [step.text for step in saying(b"\xf0\x9f", b"\x98\x80").stream("x")] == [
            "",
            "😀",
            "",
        ]

    def test_an_emoji_round_trips_through_its_tokens(self):
        assert b"".join(token.piece for token in header().tokenizer.tokenize("😀")).decode() == "😀"

    def test_a_leading_brace_stays(self, saying):
        assert (spm().tokenizer.decode([6, 5]), saying(b"{", b"a").complete("x").text) == (
            "{a",
            "{a",
        )


class TestSampler:
    def test_temperature_is_seen_to_come_after_truncation(self):
        assert Sampling().apply([0.0, 1.0]).stages[-1].name == "temperature"

    def test_a_token_that_llama_cpp_allows_is_reachable(self):
        assert Sampling(temperature=0.1, top_p=0.9).apply(np.log([0.7, 0.3])).probabilities.all()

    def test_a_greedy_step_that_a_cache_hit_could_flip(self, saying):
        assert finding(
            "near-tie", saying(b"a").chat(ASK, temperature=0, logit_bias={"b": 39.99}, max_tokens=1)
        )


class TestTruncation:
    def test_a_small_window_would_cut_the_system_prompt(self):
        chat = [SYSTEM, {"role": "user", "content": "x" * 4090}]
        assert "from messages[0]" in finding("context-overflow", header(), chat, n_ctx=4096).message

    def test_an_overflowing_prompt_is_refused_and_never_halved(self, model):
        with pytest.raises(llmlab.LLMLabError, match=r"40 tokens.* context of 32"):
            Context(model, 32).complete([5] * 40)
