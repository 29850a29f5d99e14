"""What must hold of each lesson after it has been run as it is shipped."""

import re
import traceback

import IPython

from llmlab.widgets.base import Explorer
from tests.lessons.claims import CLAIMS
from tests.lessons.running import Lesson

NONSENSE = [
    "None",
    "{}",
    "[]",
    "-1",
    "'?'",
    "True",
    "float('nan')",
    "10**400",
    "[[1], 2]",
    "llmlab",
]
# For each lesson, slips that a student may make: the exercise, the answer, and a part of its hint.
SLIPS = {
    0: [
        ("doubtful", "min(run.steps, key=lambda s: s.logprob).token.text + '·'", "mind its spaces"),
        ("doubtful", "'zebra'", "no such token"),
        ("stop", "'###'", r"It gives 'Rome\n'"),
        ("stop", "'me'", "too soon"),
    ],
    1: [
        ("share", "0.2", "That is close"),
        ("share", "21", "percentage"),
        ("share", "0.9", "too large"),
        ("tokens", "len(data) / (30 * 3 * 2 * 64)", "twice too many"),
    ],
    2: [("texts", "('a', ' cat')", "same ids"), ("count", "4", "too few")],
    3: [
        ("source", "'{% for m in messages %}'", "line 1"),
        ("source", "'{% for m in messages %}{{ m.role }}> {{ m.content }}{% endfor %}'", "should"),
        ("overhead", "sum(token.path is None for token in prompt.tokens)", "role"),
    ],
    4: [
        ("bits", "8", "share of the scale"),
        ("spoilt", "block; block[:] = 1", "32 weights changed"),
        ("spoilt", "fresh; fresh[3] *= 1.5", "still not zero"),
        ("spoilt", "fresh; fresh[0] = 1e6", "16 bits"),
        ("ternary", "lambda w: w", "different values"),
        ("ternary", "lambda w: w[0]", "shape"),
        ("spoilt", "fresh", "0 weights changed"),
    ],
    5: [
        ("kv_head", "5", "from 0 to 2"),
        ("kv_head", "5 % 3", "heads 6 to 8"),
        ("found", "(3, 20)", "layer comes first"),
        ("even", "lambda q, k, v, scoring: q", "plain mean"),
        ("found", "(29, 0)", "That head gives"),
    ],
    6: [
        ("layers", "[14]", "29 layers that stay"),
        ("layers", "range(1, 30)", "all the layers say ' Paris'"),
        ("longer", "ids; ids += [5, 5, 5]", "New token 1"),
    ],
    7: [
        ("prompt_at", "lambda time: time + rules", "It drops"),
        ("prompt_at", "lambda time: rules", "lost the time"),
        ("prompt_at", "lambda: rules", "TypeError"),
        ("nbytes", "30 * 9 * 64 * 4", "Only the KV heads"),
    ],
    8: [
        ("kept", "[int(logits.argmax())]; logits[:] = 0", "lacks"),
        ("runner_up", "lambda candidates, history: candidates", "had the ranks"),
        ("bias", "{'penguin': 1}", "with its space"),
        ("bias", "{' penguin': -5}", "positive"),
        ("bias", "{' penguin': 0.01}", "Push harder"),
    ],
    9: [
        ("cure", "{'presence_penalty': 0}", "without setting presence_penalty"),
        ("cure", "{'repeat_last_n': 0}", "must still act"),
        ("cure", "{'logit_bias': {'<|im_end|>': 99}}", "too soon"),
        ("cure", "{'logit_bais': 1}", "Did you mean logit_bias"),
    ],
    10: [
        ("better", "settings", "stop-suppressed"),
        ("better", "{'max_tokens': 0}", "reach its end token"),
        ("labels", "ids", "question still counts"),
        ("labels", "ids; ids[:] = [-100] * len(ids)", "'Paris' is hidden"),
        ("labels", "[-100] * (len(ids) - 4) + masked[-4:]", "'<|turn_end|>' is hidden"),
    ],
    11: [
        ("overrides", "{'tokenizer.ggml.token_type': types}; types[2] = 1", "finds no fault"),
        ("text", "'Hi<|im_end|>'", "Open a system turn"),
    ],
    12: [
        ("steady", "lambda tools: tools[::-1]", "still depends"),
        ("steady", "lambda tools: []", "same tools"),
        ("num_ctx", "256", "still drops"),
        ("num_ctx", "4096", "less would do"),
        ("second", "[{'role': 'user', 'content': 'It is 10:01. Hello!'}]", "Keep its message"),
    ],
    13: [
        ("n", "100", "either way"),
        ("n", "5000", "fewer"),
        ("p", "pair.p / 2", "one tail"),
        ("min_p", "-1", "from 0 to just under 1"),
        ("min_p", "0", "Let fewer tokens through"),
    ],
    14: [
        ("text", "call", "then for Lima"),
        ("text", "call[:-20]", "does not parse"),
        (
            "text",
            "call.replace('Oslo', 'Rome') + '\\n' + call.replace('Oslo', 'Lima')",
            "Both calls",
        ),
        (
            "messages",
            "request['messages'] + [{'role': 'tool', 'content': 'Snow'}]",
            "whole message",
        ),
    ],
    18: [
        ("heads", "enders", "It goes from"),
        ("hook", "head_5_off", "earlier tokens"),
        ("hook", "lambda x: x", "nothing"),
    ],
    19: [
        ("positions", "12 * 64", "whole picture"),
        ("pool", "lambda grid: grid.reshape(4, 16, -1).mean(axis=1)", "square of neighbours"),
    ],
    17: [
        ("labels_of", "lambda ids, n: ids + [0] * (n - len(ids))", "still counts"),
        ("labels_of", "lambda ids, n: ids[:-1] + [-100] * 4", "by position"),
        ("marker", "'Assistant: '", "as other tokens"),
        ("marker", "'User:'", "not the reply alone"),
    ],
    16: [
        ("read", "lambda state, key: state", "2 numbers"),
        ("read", "lambda state, key: state[0]", "Multiply"),
        ("flags", "'--ctx-checkpoints 64'", "It reuses 0"),
        ("flags", "'-b'", "needs a usable value"),
    ],
    15: [
        ("digits", "np.array([1, 2])", "not a list of ids"),
        ("digits", "np.ones(len(pieces), bool)", "It allows"),
        ("clock", "'root ::= [0-2] [0-9] \":\" [0-5] [0-9]'", "allows 24:00"),
        ("clock", "'root ::= ('", "line 1"),
    ],
}


def in_kernel(check, number, printed):
    """For the browser tests. Gives the traceback of a failure, since an exception would lose it."""
    try:
        globals()[check](Lesson.of_shell(number, IPython.get_ipython(), printed))
    except Exception:
        return traceback.format_exc()
    return None


def check_text(lesson):
    """Its claims are true, each widget has a name, and the text says how to take its result out."""
    CLAIMS[lesson.number](lesson)
    assert "Same as llmlab's: False" not in lesson.printed
    # An assert would stop a student who changes the input. Only an experiment states its result so.
    assert bool(re.search(r"\bassert\b", "\n".join(lesson.code))) == (lesson.number in (13, 18))
    for widget in (result for result in lesson.results if isinstance(result, Explorer)):
        [name] = [
            name for name, value in lesson.names.items() if value is widget and name[0] != "_"
        ]
        assert (uses := re.findall(rf"`([^`]*\b{name}\.value[^`]*)`", lesson.prose)), name
        assert all(lesson.execute(use) is not None for use in uses)


def check_exercises(lesson):
    """A wrong answer gets a fitting hint, and the solution then passes."""
    for name, answer, hint in SLIPS[lesson.number]:
        verdict = lesson.answer(name, f"{name} = {answer}")
        assert (verdict.is_right, hint in verdict.hint) == (False, True), (answer, verdict)
    assert len(lesson.solutions) == 2 + (lesson.number in (4, 5, 8, 12, 13))
    for name, solution in lesson.solutions.items():
        assert lesson.answer(name, f"{name} = ...").is_right is None
        for answer in NONSENSE:
            verdict = lesson.answer(name, f"{name} = {answer}")
            assert not verdict.is_right or (name, answer) == ("better", "{}"), (name, answer)
            assert "Error" not in verdict.hint, (name, answer)
        assert repr(lesson.answer(name, solution)) == "✔ Right."
