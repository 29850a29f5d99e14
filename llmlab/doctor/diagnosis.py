"""`llmlab.diagnose`: runs the checks on a model, a template or a run, and builds the report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from llmlab.checks import check_count, check_names, check_type, one_or_many, some_of
from llmlab.doctor.checklist import (
    CODES,
    OF_ANY_PROMPT,
    checks_for,
    gaps,
    limits,
    run_checks,
)
from llmlab.doctor.checks import ollama
from llmlab.doctor.checks.exchange import of_the_reply, of_the_request
from llmlab.doctor.checks.file import damaged, weights_damaged
from llmlab.doctor.checks.request import control_token_in_content
from llmlab.doctor.checks.stopping import stop_string_hidden, stop_string_near_miss
from llmlab.doctor.checks.tools import stop_after_call
from llmlab.doctor.checks.tuning import misfit, untrained_token
from llmlab.doctor.exam import Exam, Given, StandIn
from llmlab.doctor.finding import (
    INFO,
    Finding,
    asked_from,
    named,
    ranked,
    setting,
    without_ids,
)
from llmlab.doctor.remedies import fitting_formats, role_key
from llmlab.doctor.report import Report
from llmlab.doctor.training.shapes import COLUMNS
from llmlab.doctor.trials import of_the_trials, symptoms, trial_runs
from llmlab.errors import FileError, InputError, MisfitError, gathering_warnings
from llmlab.files import PathLike
from llmlab.gguf.reader import what_else
from llmlab.habits import NOT_CARRIED
from llmlab.model import Model
from llmlab.parsing.reply import Reply
from llmlab.parsing.reported import received
from llmlab.prompts.apis import as_chat_request, route_of
from llmlab.prompts.body import read_body
from llmlab.prompts.diff import stand_in_file
from llmlab.prompts.header import as_prompt
from llmlab.prompts.images import with_files_read
from llmlab.prompts.markers import markers_in
from llmlab.prompts.prompt import Prompt, PromptLike
from llmlab.records.run import Run
from llmlab.rows import Rows
from llmlab.stopping import stop_strings
from llmlab.templates.environment import ENGINES, LLAMA_CPP, OLLAMA
from llmlab.templates.messages import Message, MessageLike, as_messages
from llmlab.templates.template import Template, check_variables
from llmlab.tokenizer.token import HIDDEN
from llmlab.tokenizer.vocabulary import STOPPING_ROLES


def diagnose(
    model_or_run: Model | Template | Run,
    messages: Sequence[MessageLike] | None = None,
    stop: str | Iterable[str] | None = None,
    *,
    prompt: PromptLike | None = None,
    request: Mapping[str, Any] | None = None,
    reply: Any = None,
    engine: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    variables: Mapping[str, Any] | None = None,
    examples: Iterable[Any] | PathLike | None = None,
    assistant_only_loss: bool | None = None,
    reply_marker: str | Sequence[int] | None = None,
    n_ctx: int | None = None,
    generate: bool = False,
    ignore: str | Iterable[str] = (),
) -> Report:
    """Find the faults in a model (from its header alone) or a template, or explain how a run ended.

    It also checks what you will send to `engine`, by default the model's own: a whole `request`, or
    `messages` (with `tools` and the template's `variables`), or a `prompt`; `stop` strings, and a
    context of `n_ctx`. A `reply` to it is raw text or a server's response. `generate` also reads the
    weights, and runs a few short replies. Findings with a code in `ignore` are left out.

    `examples` are the rows of a fine-tune, or their file. `n_ctx` is then the trainer's maximum length,
    and `assistant_only_loss` or `reply_marker` says how it finds the replies.
    """
    subject = model_or_run
    check_type("model_or_run", subject, Model | Template | Run, "a model, a Template or a run")
    engine = engine or _engine_of(subject)
    check_names("engine", [engine], ENGINES)
    check_ignorable(codes := one_or_many(ignore))
    given = Given(stop=stop_strings(stop), engine=engine, ignore=frozenset(codes))
    given = _with_examples(given, examples, assistant_only_loss, reply_marker)
    if isinstance(subject, Run):
        if (
            messages
            or prompt
            or request
            or tools
            or variables
            or given.examples
            or n_ctx
            or generate
        ):
            raise InputError("A run has its own prompt and settings. Give those with a model.")
        if reply is not None:
            raise InputError("A run has its own reply. Give another with a model or a template.")
        with gathering_warnings():
            return _of_run(subject, given)
    if sum(each is not None for each in (messages, prompt, request)) > 1:
        raise InputError("Give messages or a prompt or a request, and not both.")
    if n_ctx is not None:
        check_count("n_ctx", n_ctx, low=2)
    check_type("variables", variables, Mapping | None, "a dict of the template's variables")
    if isinstance(messages, Prompt):
        messages, prompt = None, messages
    if isinstance(prompt, Prompt) and prompt.chat and (tools or variables):
        raise InputError("This prompt has its own tools and variables. Leave those out.")
    if isinstance(messages, Mapping):
        messages, request = None, messages
    variables = {**_checked(variables or {}), **({"tools": tools} if tools else {})}
    given = replace(given, variables=variables, n_ctx=n_ctx)
    if isinstance(reply, Run | Reply):
        reply = reply.reply if isinstance(reply, Run) else reply
        reply = reply.text or reply.message
    given = replace(given, reply=None if reply is None else received(reply))
    if isinstance(subject, Template):
        stand_in = StandIn(stand_in_file({"default": subject.source}))
        subject = stand_in.with_template(subject) if subject.dialect == OLLAMA else stand_in
    elif engine == OLLAMA and n_ctx:
        subject = ollama.changed(subject, {"num_ctx": n_ctx})
    if isinstance(subject, StandIn) and (prompt is not None or given.examples or n_ctx or generate):
        raise InputError("A prompt, examples, a context size and generating all need a model.")
    # Warnings from loading and rendering are silenced, since the findings cover them.
    with gathering_warnings():
        try:
            subject.tokenizer  # noqa: B018 (every other check needs it)
        except FileError as error:
            if "tokenizer.ggml.tokens" not in subject.file.metadata and what_else(subject.file):
                raise
            return unreadable(subject.name, error)
        if request is not None:
            return _of_model(Exam(subject, _with_request(given, request)), generate)
        if prompt is not None:
            return _of_model(_exam_of(subject, as_prompt(subject, prompt), given), generate)
        chat = None if messages is None else _with_plain_roles(messages, may_read=True)
        return _of_model(Exam(subject, replace(given, messages=chat)), generate)


def _engine_of(subject: Model | Template | Run) -> str:
    if isinstance(subject, Run):
        return OLLAMA if subject.prompt.chat and subject.prompt.chat.ollama else LLAMA_CPP
    if isinstance(subject, Template):
        return OLLAMA if subject.dialect == OLLAMA else LLAMA_CPP
    return subject.engine


def check_ignorable(codes: Sequence[str]) -> None:
    check_names("code to ignore", codes, CODES)
    if "file-damaged" in codes:
        raise InputError(
            "file-damaged cannot be ignored, since it keeps other checks from running."
        )


def unreadable(name: str, error: FileError) -> Report:
    """The report on a model that is too damaged to be examined."""
    is_misfit = isinstance(error, MisfitError)
    finding = misfit(error) if is_misfit else damaged(f"llama.cpp will refuse it. {error}")
    unchecked = ("anything else, since the file does not open",)
    return Report(
        name, (finding,), (), unchecked, True, (), None, partial(_of_model, generate=False)
    )


def _with_examples(given: Given, examples: Any, only_replies: bool | None, marker: Any) -> Given:
    check_type("assistant_only_loss", only_replies, bool | None, "True or False")
    check_type("reply_marker", marker, str | list | tuple | None, "text, or a list of ids")
    if examples is None or (isinstance(examples, tuple) and not examples):
        if only_replies is not None or marker is not None:
            raise InputError(
                "assistant_only_loss and reply_marker are for training examples. Give some."
            )
        return given
    if marker is not None and (not marker or only_replies):
        raise InputError(
            "Give a reply_marker that is not empty, or assistant_only_loss, and not both."
        )
    rows = Rows("examples", examples, COLUMNS)
    return replace(given, examples=rows, assistant_only_loss=only_replies, reply_marker=marker)


def _with_request(given: Given, request: Mapping[str, Any]) -> Given:
    check_type("A request", request, Mapping, 'a dict, such as {"messages": [...]}')
    sent, request = request, as_chat_request(request, route_of(request, given.engine == OLLAMA))
    read_body(request, given.engine)  # which refuses a body of the wrong shape
    if (
        given.engine == OLLAMA
    ):  # which reads no variables, and whose own API differs in what it does read
        tools = {"tools": request["tools"]} if request.get("tools") else {}
        return replace(given, request=sent, messages=_with_plain_roles(request), variables=tools)
    if not as_messages(request):
        raise InputError("The request has no messages.")
    variables = {**given.variables, **_checked(request.get("chat_template_kwargs") or {})}
    variables |= {"tools": request["tools"]} if request.get("tools") else {}
    stop = (
        *given.stop,
        *stop_strings([word for word in one_or_many(request.get("stop") or ()) if word]),
    )
    return replace(
        given, request=request, messages=_with_plain_roles(request), variables=variables, stop=stop
    )


def _with_plain_roles(given: object, may_read: bool = False) -> list[Message]:
    return [m.with_plain_role() for m in with_files_read(as_messages(given), may_read)]


def _checked(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variables, validated. `now` is left out, since the checks set the clock."""
    check_variables("variables", variables)
    return {name: value for name, value in variables.items() if name != "now"}


def _of_model(exam: Exam, generate: bool) -> Report:
    with asked_from("request") if exam.given.request is not None else nullcontext():
        findings, trials = _findings(exam, generate)
    facts_of = ollama.facts if exam.given.engine == OLLAMA else _facts
    facts = [*exam.facts, *(facts_of(exam) if exam.has_model else ())]
    return _report(exam.model.name, findings, facts, trials, exam, exam.given, generate)


def _findings(exam: Exam, generate: bool) -> tuple[list[Finding], list[Run]]:
    exam.reads_weights = generate
    findings = run_checks(exam, [*checks_for(exam), of_the_request])
    findings[:0] = run_checks(exam, [of_the_reply])
    if generate and "file-damaged" not in (finding.code for finding in findings):
        findings[:0] = weights_damaged(exam)
    is_sound = "file-damaged" not in (finding.code for finding in findings) and not exam.has_misfit
    trials = trial_runs(exam) if generate and is_sound else []
    written = {id for run in trials for id in run.ids}
    if generate and is_sound and not (exam.enders and exam.enders[0].id in written):
        findings[:0] = run_checks(exam, [untrained_token])
    findings += list(of_the_trials(exam, trials, findings))
    return (findings if exam.has_model else list(map(without_ids, findings))), trials


def _of_run(run: Run, given: Given) -> Report:
    is_request = run.prompt.chat and run.prompt.chat.engine
    with asked_from("request") if is_request else nullcontext():
        findings, exam = _findings_of_run(run, given, missed := list[str]())
    return _report(run.model_name, findings, [], [run], exam, given, False, missed)


def _findings_of_run(run: Run, given: Given, gaps: list[str]) -> tuple[list[Finding], Exam | None]:
    words = tuple(dict.fromkeys([*run.request.rules.words, *given.stop]))
    words = tuple(word for word in words if word not in run.prompt.stops.words)
    if model := run.prompt.model:
        exam = _exam_of(model, run.prompt, replace(given, stop=words))
        checks = checks_for(exam) if run.prompt.chat else OF_ANY_PROMPT
        causes = [finding for finding in run_checks(exam, checks) if finding.severity != INFO]
        causes += run_checks(exam, [partial(of_the_request, run=run)])
    else:
        exam = None
        tokens = (*run.prompt.tokens, *(step.token for step in run.steps))
        controls = [token for token in tokens if token.type in HIDDEN]
        texts = {"the reply": run.text, "the prompt": run.prompt.text}
        causes = [
            *stop_string_hidden(words, controls, run.request.rules.ids),
            *stop_string_near_miss(words, texts),
            *control_token_in_content(run.prompt),
        ]
    shown = symptoms(run, gaps)
    # An observed reason why the reply ran on comes before the causes that are only suspected.
    seen = [f for f in shown if f.code in ("closer-ignored", "stop-suppressed")]
    return [*seen, *causes, *(f for f in shown if f not in seen)], exam


def _report(
    name: str,
    findings: list[Finding],
    facts: list[str],
    runs: list[Run],
    exam: Exam | None,
    given: Given,
    generate: bool,
    more_gaps: Sequence[str] = (),
) -> Report:
    kept = ranked(finding for finding in findings if finding.code not in given.ignore)
    kept = tuple(ollama.with_fixes_once(kept))
    missed = list(dict.fromkeys([*gaps(exam, runs), *more_gaps]))
    unchecked = (*missed, *limits(exam, runs, given, generate))
    again = partial(_of_model, generate=generate)
    return Report(name, kept, tuple(facts), unchecked, bool(missed), tuple(runs), exam, again)


def _exam_of(model: Model, prompt: Prompt, given: Given) -> Exam:
    """The exam for a ready-made prompt. A chat's prompt brings its template, messages and variables."""
    if chat := prompt.chat:
        variables = {k: v for k, v in chat.variables.items() if k != "continue_final_message"}
        given = replace(given, messages=chat.messages, variables=variables)
        given = replace(given, engine=chat.engine) if chat.engine else given
        given = replace(given, engine=OLLAMA) if chat.template.dialect == OLLAMA else given
        own = model.as_created[0].template if chat.ollama else model.templates.get("default")
        is_the_files = not model.chosen_template and own in (chat.template.source, "")
        model = model if is_the_files else model.with_template(chat.template)
    return Exam(model, replace(given, prompt=prompt))


def _facts(exam: Exam) -> Iterator[str]:
    stops = [named(exam.token(id)) for id in sorted(exam.vocabulary.stop_ids)]
    yield f"llama.cpp stops on {some_of(stops, 8) or 'no token'}."
    for role in STOPPING_ROLES:
        id = exam.model.file.metadata.get(role_key(role))
        if isinstance(id, int) and not 0 <= id < len(exam.tokenizer):
            yield f"It ignores {role_key(role)}, since {id} is outside the vocabulary."
    if (listed := exam.transformers_stop_ids) is not None:
        yield f"transformers stops on the ids {sorted(listed)}."
    yield from one_or_many(exam.model.file.metadata.get(NOT_CARRIED, ()))
    if exam.dropped:
        yield f"llama.cpp drops {exam.dropped!r} from the prompt: the vocabulary cannot spell it."
    if exam.enders:
        closer, call = exam.enders[0], stop_after_call(exam)
        also = f", and a tool call with {named(call)}" if call and call.id != closer.id else ""
        yield f"The template ends a reply with {named(closer)}{also}."
    elif exam.turns and (after := exam.turns.after_reply.rstrip(" ")).strip():
        yield f"No token ends a reply in this format, so a request needs a stop string: {after!r:.80}."
    is_plain = exam.turns and not markers_in(exam.turns.before_reply, exam.tokenizer)
    if is_plain and (fits := fitting_formats(exam.tokenizer)):
        yield (
            f"The template opens a reply with plain text, but the vocabulary has the markers of "
            f"{some_of(fits, 4)}. If the model was trained on those, use {setting('template', fits[0])}"
        )
