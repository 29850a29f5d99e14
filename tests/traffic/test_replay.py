import gzip
import json
from pathlib import Path

import pytest

import llmlab
from llmlab import LLMLabError
from llmlab.traffic import log
from tests.conversations import user
from tests.traffic import sessions
from tests.traffic.sessions import (
    ANSWER,
    REPLY,
    THOUGHT,
    TOOLS,
    chat,
    history,
    misses,
    system,
    write_log,
)


@pytest.fixture
def replay(thinker, tmp_path):
    return lambda rows, model=thinker, **options: llmlab.replay(
        write_log(tmp_path, rows), model, **options
    )


def answered(body, message=REPLY, **more):
    return {
        "request": body,
        "response": {"choices": [{"message": message, "finish_reason": "stop"}], **more},
    }


def test_a_chat_that_only_grows_has_no_fault(replay, thinker):
    traffic = replay([chat(n, tools=TOOLS) for n in range(1, 6)])
    assert (traffic.findings, traffic.reread, traffic.conversations) == ((), 0, 1)
    assert [request.cache.cause for request in traffic.requests] == ["cold", *["extended"] * 4]
    assert traffic.requests[2].prompt.tokens == thinker.request(chat(3, tools=TOOLS)).tokens


def test_each_fault_comes_once_and_the_most_costly_first(replay):
    rows = [chat(n, f"09:0{n}", tools=TOOLS) for n in range(1, 5)]
    traffic = replay(
        [
            *rows,
            chat(5, "09:04", tools=TOOLS[::-1], top_q=1),
            chat(6, "09:04", tools=TOOLS[::-1], top_q=1),
        ]
    )
    clock, order, setting = traffic.findings
    lost = sum(request.reread for request in traffic.requests[1:4])
    assert f"in 3 requests, from request 2 on, and cost {lost:,} tokens" in clock.message
    assert ("order" in order.message, "in 2 requests" in setting.message) == (True, True)
    assert traffic.requests[1].cache.difference.token.path == "messages[0].content"


def renamed(tools, **changes):
    return [tools[0] | {"function": tools[0]["function"] | changes}, *tools[1:]]


def long(turns):
    roles = ["user", "assistant"] * turns
    return [{"role": role, "content": f"{n} " + "long " * 30} for n, role in enumerate(roles[:-1])]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (chat(2, tools=TOOLS), chat(3, tools=TOOLS[1:]), "`read` was removed"),
        (
            chat(2, tools=TOOLS),
            chat(3, tools=renamed(TOOLS, description="New")),
            "`tools[0].function.description`",
        ),
        ({"messages": long(4)}, {"messages": long(5)[2:]}, "The client removed `messages[0]`"),
        (
            {"messages": long(4)},
            {"messages": [user("memo"), REPLY, *long(5)]},
            "put a new message in at `messages[0]`",
        ),
        (
            {"messages": long(4)},
            {"messages": [*long(2), REPLY | {"content": "…"}, *long(5)[4:]]},
            "`messages[3].content`",
        ),
        (
            {"messages": [system(), user("a")]},
            {"messages": [system("10:00"), user("b")]},
            "`09` to `10`",
        ),
        (chat(2), chat(3, cache_prompt=False), "`cache_prompt` is off"),
    ],
)
def test_a_miss_names_its_place(replay, first, second, words):
    [message] = misses(replay([first, second]).requests[1])
    assert words in message


@pytest.mark.parametrize(
    "second",
    [
        chat(2),
        {"messages": [system(), user("another thing")]},
        {"messages": [*chat(2)["messages"][:-1], user("or?")]},
    ],
)
def test_a_retry_a_new_chat_and_a_new_last_question_are_no_faults(replay, second):
    assert replay([chat(2), second]).findings == ()


def test_a_template_that_rewrites_or_tells_the_time_is_the_cause(replay, thinker):
    loop = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
    rows = [{"request": chat(n), "time": f"2026-01-0{n}T10:00:00"} for n in (1, 2)]
    for start, words in (
        ("{{ strftime_now('%d') }}", "prints the date"),
        ("{{ messages | length }}", "writes an earlier"),
    ):
        assert words in replay(rows, thinker.with_template(start + loop)).findings[0].message


def test_a_thought_that_is_renamed_or_left_out_is_reported_only_if_the_template_keeps_it(
    replay, thinker
):
    bare = {"role": "assistant", "content": ANSWER}
    for echo, words in (
        (bare | {"reasoning": THOUGHT}, "in reasoning,"),
        (bare, "without its thought"),
    ):
        rows = [answered(chat(1)), {"messages": [system(), *history(2, echo)]}]
        [found] = [each for each in replay(rows).findings if each.code == "reasoning-dropped"]
        assert words in found.message
        assert "reasoning-dropped" not in replay(rows, thinker.with_template("chatml")).codes
    assert (
        llmlab.diagnose(thinker, request={"messages": history(2, bare | {"reasoning": "x"})}).codes[
            0
        ]
        == "reasoning-dropped"
    )


def test_the_servers_counts_win_and_a_disagreement_is_shown(replay):
    traffic = replay(
        [answered(chat(1)), answered(chat(2), timings={"cache_n": 3, "prompt_n": 999})]
    )
    second = traffic.requests[1]
    assert (second.cache.reused, second.cache.evaluated, second.forecast > 300) == (3, 999, True)
    assert [note.split(",")[0] for note in second.notes] == [
        "The server counted 1",
        "The server reused 3",
    ]
    assert "no longer had" in misses(second)[0]


def test_a_faulty_reply_is_a_finding(replay):
    call = {"role": "assistant", "content": '{"name": "read", "arguments": {"path": "a"}}'}
    assert replay([answered(chat(1, tools=TOOLS), call)]).codes == ["tool-call-as-text"]


def test_ollamas_truncation_is_seen_from_its_options_or_its_count(replay, thinker):
    model = thinker.with_template("{{ range .Messages }}{{ .Role }}: {{ .Content }}\n{{ end }}")
    assert replay([chat(5, options={"num_ctx": 500})], model).codes[0] == "prompt-truncated"
    response = {
        "message": {"role": "assistant", "content": "a"},
        "done": True,
        "prompt_eval_count": 256,
    }
    assert (
        "read only 256"
        in replay([{"request": chat(5), "response": response}], model).findings[0].message
    )


def test_bad_lines_are_named_and_the_rest_is_read(thinker, tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MAX_ROW_BYTES", 5000)
    good = [json.dumps(chat(n)).encode() for n in (1, 2)]
    bad = [b"oops", b"[1]", b'{"messages": 3}', b'{"a": "\xff"}', b'{"a": "' + b"x" * 9000 + b'"}']
    (path := tmp_path / "log").write_bytes(
        b"\r\n".join([b"\xef\xbb\xbf" + good[0], b"", *bad, good[1], good[1][:50]])
    )
    traffic = llmlab.replay(path, thinker)
    assert [each.line for each in traffic.unread] == [3, 4, 5, 6, 7, 9]
    assert traffic.requests[-1].cache.cause == "extended"
    assert "Line 9 is not valid JSON" in str(traffic)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        json.dumps([chat(1)], indent=1).encode(),
        gzip.compress(b"{}", mtime=0),
        "{}".encode("utf-16"),
    ],
)
def test_a_file_with_no_request_is_refused(thinker, tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    with pytest.raises(LLMLabError, match=r"has no request|not UTF-8"):
        llmlab.replay(tmp_path / "log", thinker)


def test_a_log_of_version_1_opens(thinker):
    traffic = llmlab.replay(Path(__file__).parents[1] / "samples" / "log-v1.jsonl", thinker)
    assert (traffic.unread, [request.ending for request in traffic.requests]) == (
        [],
        ["length"] * 2,
    )
    assert traffic.requests[1].cache.reused == traffic.requests[1].counts.reused > 0


def test_the_command_suits_ci(command, thinker, tmp_path):
    def run(rows, *flags):
        return command("replay", write_log(tmp_path, rows), "-m", thinker.file.path, *flags)

    faulty = [body for body, _ in sessions.faulty()]
    assert [run(faulty, *flags)[0] for flags in ([], ["--strict"])] == [0, 1]
    assert run(faulty, "--strict", "--ignore", "cache-missed,reasoning-dropped")[0] == 0
    assert run([chat(1), 5], "--strict")[0] == run([chat(9)], "--server=-c 256")[0] == 1
    report = json.loads(run(faulty, "--json", "--server", "-np 1")[1])
    assert (len(report["requests"]), report["findings"][0]["code"]) == (8, "cache-missed")
    assert "\x1b" not in run([chat(1), chat(2, "\x1b[2J")], "--requests")[1]


def test_the_widget_opens_each_request_and_keeps_text_as_text(replay):
    rows = [answered(chat(1)), answered(chat(2, "<script>")), {"messages": 3}]
    widget = llmlab.explore(replay(rows))
    assert widget.value.number == 2
    for number in (1, 2, 3):
        widget.click("request", number)
        for tab in widget.tab.options:
            widget.tab.value = tab
            assert not widget.problem.html
            assert "<script>" not in "".join(map(str, widget.views().values()))


@pytest.mark.parametrize(
    ("said", "codes"),
    [
        ("Failed to parse input at pos 0: <tool_call>{", ["tool-call-malformed"]),
        ("request (9 tokens) exceeds the available context size", ["context-overflow"]),
        ("out of memory", []),
    ],
)
def test_a_request_that_the_server_failed_gets_no_all_clear(replay, said, codes):
    error = {"error": {"message": said, "code": 500}}
    for response in (error, [{"choices": []}, error]):
        traffic = replay([{"request": chat(1), "response": response}])
        assert (traffic.codes, traffic.has_errors, "No fault" in str(traffic)) == (
            codes,
            True,
            False,
        )
        assert said in traffic.notes[0]


def test_ollama_is_known_by_its_response_and_its_refusals_are_findings(replay, thinker):
    loading = {
        "route": "/api/chat",
        "request": {"messages": []},
        "response": {"done": True, "model": "m"},
    }
    assert replay([loading, chat(1)]).unread == []
    row = answered(chat(1, tools=TOOLS), system_fingerprint="fp_ollama")
    assert replay([row], thinker.with_template("{{ .Prompt }}")).codes == ["template-error"]


def test_a_stamp_before_the_same_document_is_a_miss_but_another_agents_name_is_not(replay):
    text = "a long document " * 40
    stamped = [{"messages": [user(f"Time 09:0{n}. {text}")]} for n in (1, 2)]
    assert "`09:01` to `09:02`" in replay(stamped).findings[0].message
    named = [
        [{"role": "system", "content": f"Be {who}. {text}"}, user(who)] for who in ("Ann", "Bob")
    ]
    assert replay([{"messages": each} for each in named]).findings == ()


def test_a_comment_at_the_top_loses_only_its_line(thinker, tmp_path):
    (tmp_path / "log").write_text("# log of build: 9222\n" + json.dumps(chat(1)))
    assert llmlab.replay(tmp_path / "log", thinker).requests.total == 1


def test_a_client_that_hangs_up_after_the_last_event_still_has_its_reply_checked(replay):
    call = {"role": "assistant", "content": '{"name": "read", "arguments": {"path": "a"}}'}
    [request] = replay([answered(chat(1, tools=TOOLS), call) | {"left": True}]).requests
    assert (request.ending, request.findings[0].code) == ("stop", "tool-call-as-text")


def test_a_template_that_drops_old_thoughts_is_named(replay, thinker):
    last_only = "m.reasoning_content and messages[-1].role != 'user' %}"
    model = thinker.with_template(sessions.TEMPLATE.replace("m.reasoning_content %}", last_only))
    working = [user("a"), REPLY, {"role": "tool", "content": "result " * 30}]
    traffic = replay([{"messages": working}, {"messages": [*working, user("Hurry.")]}], model)
    assert "drops earlier thoughts" in traffic.findings[0].message
