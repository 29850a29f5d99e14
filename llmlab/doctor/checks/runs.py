"""Why did this run stop, or why did it not? These need only the record, and not the model."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from llmlab.doctor.checks.request import parts_of
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, is_python, named, setting
from llmlab.doctor.remedies import stopping_on_id
from llmlab.phrases import chance, count
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import BESIDE_THE_TEXT, Run
from llmlab.records.step import Step
from llmlab.stopping import StopKind
from llmlab.tokenizer.token import HIDDEN
from llmlab.tokenizer.vocabulary import END_OF_GENERATION

NEAR = 0.05  # a stop token with this probability counts as nearly chosen
NEAR_TIE = 0.1  # a gap in logits that a Q8_0 cache can close
LOOP_REPEATS, LOOP_TOKENS, LONGEST_CYCLE = 3, 12, 512
_LABEL = re.compile(
    r"^(?:#+ *\w[\w ]{0,24}:?$|(?:#+ *)?\w[\w ]{0,24}:|<[^<>\s]+>:?|\[[A-Z_]+\])", re.MULTILINE
)
_SPEAKER = re.compile(r"\n(?:#+ *)?(?:User|USER|Human|HUMAN):")


def stopped_early(run: Run) -> Iterator[Finding]:
    if run.stop.kind not in (StopKind.WORD, StopKind.EOS) or not run.steps:
        return
    step, word, is_empty = run.steps[-1], run.stop.word, not run.text.strip()
    harm = "The reply is empty" if is_empty else "The reply was cut short"
    if word is not None:
        is_text = is_ordinary_text(word, run.prompt)
        is_in_a_word = run.text[-1:].isalpha() and word[0].isalpha()
        if not (is_empty or (is_text and (run.prompt.chat or is_in_a_word))):
            return
        message = f"{harm}: the model had not finished when it wrote the stop string {word!r}."
        fix = f"Take {word!r} out of {setting('stop')}, or make it longer."
    elif stage := _stage_that_raised(step):
        message = (
            f"{harm}: the model gave {named(step.token)} only {chance(step.probability)}, and the "
            f"stage {stage} raised it to {chance(step.choice.chance)}."
        )
        fix = f"Make the stage {stage} gentler, or leave it out."
    elif is_empty and run.stop.kind == StopKind.EOS and not _has_more_than_text(run):
        message = f"{harm}: the model wrote the stop token {named(step.token)} at once."
        fix = "See that the prompt leaves something to write: it should end by opening a reply."
    else:
        return
    yield Finding("stopped-early", WARNING, message, _around(run, len(run.steps) - 1), fix)


def is_ordinary_text(word: str, prompt: Prompt) -> bool:
    """Whether a stop string is no label or marker. In a chat, those are all that one is needed for."""
    return not (re.search(r"[:#<\[]", word) or word in prompt.stops.words)


def _has_more_than_text(run: Run) -> bool:
    """Whether the model wrote something that the text lacks, such as reasoning or a tool call."""
    reported = run.reported
    is_reported = any(map(reported.get, ("tool_calls", *BESIDE_THE_TEXT)))
    return is_reported or any(step.token.piece.strip() for step in run.steps[:-1])


def _stage_that_raised(step: Step) -> str | None:
    """The sampler that raised an unlikely token's probability the most, if the chain tripled it."""
    is_best = step.alternatives and step.alternatives[0].token.id == step.token.id
    if step.forced or is_best or not 0 <= 3 * step.probability < min(step.choice.chance, 3 * NEAR):
        return None
    gains, before = {}, max(step.probability, 1e-30)
    for stage in step.samplers:
        share = next((p for token, p in stage.top if token.id == step.token.id), before)
        gains[stage.name], before = share / before, max(share, 1e-30)
    return max(gains, key=gains.__getitem__, default=None)


def closer_ignored(run: Run) -> Iterator[Finding]:
    if (index := _ignored_closer(run)) is None:
        return
    token, model = run.steps[index].token, run.prompt.model
    is_known = token.id in model.stop_ids if model else token.text in END_OF_GENERATION
    hidden = " It prints as nothing, so the text does not show it." if token.type in HIDDEN else ""
    yield Finding(
        "closer-ignored",
        WARNING if is_known else ERROR,
        f"The model ended its turn with {named(token)} at token {index + 1}, but that is not a stop "
        f"token here, so it wrote {count(len(run.steps) - index - 1, 'more token')}.{hidden}",
        _around(run, index),
        f"Stop on it: {stopping_on_id(model, token.id)}"
        if is_python() or not is_known
        else "Let the stop tokens of the model end the reply.",
        "would have stopped" if is_known else "runs on too",
    )


def _ignored_closer(run: Run) -> int | None:
    model = run.prompt.model
    closers = run.prompt.stops.ids | (model.stop_ids if model else frozenset())
    for index, token in enumerate(step.token for step in run.steps[:-1]):
        # What ends the prompt's messages ends a reply too, even in a prompt that came as raw text.
        is_spelled = token.type in HIDDEN and token.text in END_OF_GENERATION
        if token.id in closers or is_spelled:
            return index
    return None


def role_overrun(run: Run) -> Iterator[Finding]:
    whole = "".join(step.token.text for step in run.steps)  # with its control tokens
    starts = [(at, header) for header in _other_headers(run) if (at := whole.find(header)) >= 0]
    if not starts:
        return
    at, header = min(starts, key=lambda found: (found[0], -len(found[1])))
    index = bisect_right(list(accumulate(len(step.token.text) for step in run.steps)), at)
    hidden = [
        t
        for t in (s.token for s in run.steps[index : index + 2])
        if t.type in HIDDEN and t.text in header
    ]
    shown = header.replace(hidden[0].text, "") if hidden else header
    if run.stop.kind == StopKind.WORD and shown.strip() not in run.text:
        return  # a stop string caught it
    if hidden and index + 2 >= len(run.steps) and run.stop.kind == StopKind.EOS:
        return
    on_token = (
        f"{stopping_on_id(run.prompt.model, hidden[0].id)}, or less safely " if hidden else ""
    )
    yield Finding(
        "role-overrun",
        WARNING,
        f"At token {index + 1} the model went on to write the next speaker's turn, with {header!r}.",
        _around(run, index),
        f"This would have ended it there: {on_token}{setting('stop', shown)}",
    )


def _other_headers(run: Run) -> list[str]:
    """The strings with which the prompt opens the turns of speakers other than the model."""
    prompt = run.prompt
    speakers = [
        match[0]
        for match in _SPEAKER.finditer(run.text)
        if match[0][1:] not in prompt.text or not prompt.chat
    ]
    if prompt.chat:
        own = "".join(
            prompt.text[s.start : s.end] if not (s.path or "").endswith("content") else "\0"
            for s in prompt.spans
        )
    else:
        own = prompt.text
    turns = re.findall(
        r"<[^<>\s]+>(?:user|system|human)\b|<[|｜]user[|｜]>|\[INST\]", own, re.IGNORECASE
    )
    labels = _LABEL.findall(own)
    # In a dialogue, the prompt ends with the label of the model's own turn.
    is_dialogue = labels and own.rpartition(labels[-1])[2].count("\n") <= 1
    others = [
        label for label in labels if is_dialogue and label != labels[-1] and label[0] not in "<["
    ]
    # Where records repeat, only the label that starts one opens a turn. The rest are its fields.
    others = [label for label, times in Counter(others).items() if times > 1][:1] or others
    return [*turns, *(f"\n{label}" for label in others), *speakers]


def stop_suppressed(run: Run) -> Iterator[Finding]:
    hit = [i for i, step in enumerate(run.steps) if step.stop_overtaken_by and i != _ended_at(run)]
    if not hit:
        return
    step = run.steps[hit[0]]
    stop, stage = step.stops[0], step.stop_overtaken_by
    again = f" That happened {len(hit):,} times." if len(hit) > 1 else ""
    undo = f"give it back what it loses, with {setting('logit_bias', {stop.token.id: 2})} or more"
    fixes = {
        "ignore_eos": f"Turn {setting('ignore_eos')} off.",
        "logit_bias": f"Take id {stop.token.id} out of {setting('logit_bias')}.",
        "penalties": f"The prompt has this token, so it counts as a repeat. Lower the penalties, or {undo}.",
        "dry": f"Add {stop.token.text!r} to {setting('dry_sequence_breakers')}.",
        "xtc": f"Lower {setting('xtc_probability')}: XTC removes the likeliest tokens, and this is one.",
        "guidance": f"Lower {setting('cfg_scale')}.",
    }
    yield Finding(
        "stop-suppressed",
        WARNING,
        f"At token {hit[0] + 1} the model's first choice was {named(stop.token)}, at "
        f"{chance(stop.probability)}. The stage {stage} pushed it down, and the reply went on.{again}",
        _around(run, hit[0], f"{step.token.text!r} came in its place"),
        fixes.get(str(stage), f"Make the stage {stage} gentler, or leave it out."),
    )


def _ended_at(run: Run) -> int | None:
    return run.stop.step if run.stop.kind == StopKind.EOS else None


def stop_unlikely(run: Run) -> Iterator[Finding]:
    if run.stop.kind not in (StopKind.LIMIT, StopKind.CONTEXT) or _ignored_closer(run) is not None:
        return
    if (index := run.stopping.closest) is not None:
        step = run.steps[index]
        if step.stop_probability >= NEAR:
            return
        best = f"The best was {chance(step.stop_probability)}, at token {index + 1}"
        best = (
            f"{best}, where it ranked {step.stops[0].rank:,}."
            if step.stops
            else "The request has no stop tokens."
        )
        evidence = _around(run, index, "It came nearest here")
    elif run.request.rules.ids and _rules_out_a_near_stop(run):
        best = "No stop token was ever among the alternatives that the server gave."
        evidence = _around(run, len(run.steps) - 1)
    else:
        return
    if run.prompt.chat:
        fix = (
            "Raise the limit if the answer is unfinished. If not, check the template, and that "
            "the replies that it was tuned on ended with a stop token."
        )
    else:
        fix = "Raw text has no turn to end. Give a stop string, or send messages to a chat model."
    message = f"In {count(len(run.steps), 'token')} the model never came near to stopping. {best}"
    yield Finding("stop-unlikely", WARNING, message, evidence, fix)


def _rules_out_a_near_stop(run: Run) -> bool:
    """Whether every token that the server did not list must have had a probability below NEAR."""
    lasts = [step.alternatives[-1].probability for step in run.steps if step.alternatives]
    return bool(lasts) and max(lasts) < NEAR


def repetition_loop(run: Run) -> Iterator[Finding]:
    ids = [step.token for step in run.steps]  # since a server may not report their ids
    for period in range(1, min(len(ids) // LOOP_REPEATS, LONGEST_CYCLE) + 1):
        back = range(len(ids) - 1, period - 1, -1)
        length = period + next(
            (n for n, i in enumerate(back) if ids[i] != ids[i - period]), len(back)
        )
        if length >= max(LOOP_REPEATS * period, LOOP_TOKENS):
            start = len(ids) - length
            cycle = tuple(step.token for step in run.steps[start : start + min(period, 40)])
            yield Finding(
                "repetition-loop",
                WARNING,
                f"From token {start + 1} on, the reply repeats the same {count(period, 'token')} "
                f"{length // period} times. Each repeat makes the next one likelier.",
                Evidence("The cycle", cycle),
                f"Set {setting('dry_multiplier', 0.8)}"
                + (
                    ", or a temperature above 0."
                    if run.sampling and not run.sampling.temperature
                    else "."
                ),
            )
            return


def context_filled(run: Run) -> Iterator[Finding]:
    tokens, n_ctx = run.prompt.tokens, run.request.n_ctx
    if not n_ctx or (run.stop.kind != StopKind.CONTEXT and not run.shifts):
        return
    prompt = f"The prompt's {len(tokens):,} tokens" if tokens else "The prompt"
    gone = (
        tokens[min(s.kept for s in run.shifts) :][: sum(s.discarded for s in run.shifts)]
        if run.shifts
        else ()
    )
    harm = f"the model forgot {count(len(gone), 'token')} of the prompt{parts_of(gone)}"
    yield Finding(
        "context-overflow",
        WARNING,
        f"{prompt} and the reply did not fit in a context of {n_ctx:,}, so "
        f"{harm if run.shifts else 'the reply was cut off'}.",
        Evidence("The first tokens to go", gone[:24]) if gone else _around(run, len(run.steps) - 1),
        f"Raise {setting('n_ctx')}, or shorten the prompt."
        + (f" {setting('n_keep', -1)} keeps all of it." if gone else ""),
    )


def near_tie(run: Run) -> Iterator[Finding]:
    ties = {
        i: tie for i, step in enumerate(run.steps) if (tie := _margin(step)) and tie[0] < NEAR_TIE
    }
    if not ties:
        return
    index = min(ties)
    margin, rival = ties[index]
    more = f" So did {count(len(ties) - 1, 'later step')}." if len(ties) > 1 else ""
    yield Finding(
        "near-tie",
        INFO,
        f"The greedy choice at token {index + 1} hung on {margin:.2g} in logits.{more} A quantized "
        "model or cache, another batch size or a cache hit can flip it, and change all that follows.",
        _around(run, index, f"{rival!r} nearly came here"),
        "Nothing is wrong. To compare two set-ups, compare their logits and not their text.",
    )


def _margin(step: Step) -> tuple[float, str] | None:
    """The gap in logits between the best two tokens at a greedy choice, and the runner-up's text."""
    top = [(choice.token, choice.probability) for choice in step.alternatives]
    for stage in step.samplers:
        if stage.count == 1 and (stage.name, stage.setting) in (
            ("temperature", "0"),
            ("top_k", "1"),
        ):
            is_contest = len(top) > 1 and top[1][1] > 0 and not step.forced
            return (math.log(top[0][1] / top[1][1]), top[1][0].text) if is_contest else None
        top = list(stage.top)
    return None


def _around(run: Run, index: int, caption: str = "The reply") -> Evidence:
    start = max(index - 6, 0)
    tokens = tuple(step.token for step in run.steps[start : index + 7])
    return Evidence(caption, tokens, frozenset({index - start}))
