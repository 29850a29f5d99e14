"""Running the checks, and putting their findings in order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from llmlab.checks import check_count, check_type, one_or_many, some_of
from llmlab.doctor.checklist import OF_A_MODEL, OF_A_RUN, OF_ANY_PROMPT, ranked, run_checks
from llmlab.doctor.checks.messages import control_token_in_content
from llmlab.doctor.checks.stop_strings import stop_string_hidden, stop_string_near_miss
from llmlab.doctor.exam import Exam, Given
from llmlab.doctor.examples import MOST_EXAMPLES
from llmlab.doctor.finding import INFO, Finding, named
from llmlab.doctor.markers import fitting_formats, markers_in
from llmlab.doctor.remedies import role_key
from llmlab.doctor.report import Report
from llmlab.engine.context import Context
from llmlab.engine.model import Model
from llmlab.engine.prompt import Prompt, PromptLike, as_prompt
from llmlab.engine.remote.record import RemoteRun
from llmlab.engine.run import Run
from llmlab.errors import InputError, gathering_warnings
from llmlab.sources.conversion.beyond import NOT_CARRIED
from llmlab.stopping.strings import stop_strings
from llmlab.templates.messages import Message, as_messages
from llmlab.templates.turns import PROBE
from llmlab.tokenizer.spellings import STOPPING_ROLES
from llmlab.tokenizer.token import HIDDEN

QUESTIONS = (
    "What is the capital of France? Answer in one word.",
    "Say hello.",
    "Is ice cold? Say yes or no.",
)
TRIAL_TOKENS = 128
_RESERVED = {
    "self",
    "template",
    "messages",
    "add_generation_prompt",
    "opens_reply",
    "parse_special",
}


def diagnose(
    model_or_run: Model | Run,
    messages: Sequence[Message] | None = None,
    stop: str | Iterable[str] | None = None,
    *,
    prompt: PromptLike | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    variables: Mapping[str, Any] | None = None,
    examples: Iterable[Any] = (),
    n_ctx: int | None = None,
    generate: bool = False,
) -> Report:
    """Find what is wrong with a model, from its header alone, or why a run ended as it did.

    With a model, it also checks what you will send: `messages` (with `tools` and the template's
    `variables`) or a `prompt`, `stop` strings, a context of `n_ctx`, and training `examples`.
    `generate` also runs a few short replies, as llama.cpp would, and diagnoses those.
    """
    check_type("model_or_run", model_or_run, Model | Run, "what llmlab.load() gives, or a run")
    words = stop_strings(stop)
    if isinstance(model_or_run, Run):
        if messages or prompt or tools or variables or examples or n_ctx or generate:
            raise InputError("A run has its own prompt and settings. Give those with a model.")
        with gathering_warnings():
            return _of_run(model_or_run, words)
    if messages is not None and prompt is not None:
        raise InputError("Give messages or a prompt, and not both.")
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
        raise InputError("examples must be a list of training examples.")
    if n_ctx is not None:
        check_count("n_ctx", n_ctx, low=2)
    check_type("variables", variables, Mapping | None, "a dict of the template's variables")
    if isinstance(messages, Prompt):
        messages, prompt = None, messages
    if isinstance(messages, Mapping):  # a whole request
        tools, words = tools or messages.get("tools"), (*words, *stop_strings(messages.get("stop")))
    # What loading and rendering would warn of, the findings say better.
    with gathering_warnings():
        given = Given(
            messages=None if messages is None else _with_plain_roles(messages),
            variables={**_checked(variables or {}), **({"tools": tools} if tools else {})},
            stop=words,
            examples=list(islice(examples, MOST_EXAMPLES + 1)),
            n_ctx=n_ctx,
        )
        if prompt is not None:
            return _of_model(
                _exam_of(model_or_run, as_prompt(model_or_run, prompt), given), generate
            )
        return _of_model(Exam(model_or_run, given), generate)


def _with_plain_roles(given: object) -> list[Message]:
    return [m | {"role": m["role"].strip().lower()} for m in as_messages(given)]


def _checked(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The clock is left out, since the checks set it themselves."""
    for name in variables:
        if not isinstance(name, str) or name in _RESERVED:
            raise InputError(
                f"variables cannot have {name!r}. Give only the template's extra inputs."
            )
    return {name: value for name, value in variables.items() if name != "now"}


def _of_model(exam: Exam, generate: bool) -> Report:
    findings = [*run_checks(exam, OF_A_MODEL), *run_checks(exam, [_of_the_request])]
    trials = _try_it(exam) if generate else []
    for finding in (finding for run in trials for check in OF_A_RUN for finding in check(run)):
        # A model that ends some replies by itself was only being long-winded in the others.
        is_excused = finding.code == "stop-unlikely" and any(
            run.stop.kind == "eos" for run in trials
        )
        if not is_excused and finding.code not in [earlier.code for earlier in findings]:
            findings.append(finding)
    again = partial(_of_model, generate=generate)
    notes = [*_facts(exam), *exam.notes]
    return Report(exam.model.name, ranked(findings), tuple(notes), tuple(trials), exam, again)


def _of_run(run: Run, more_words: tuple[str, ...]) -> Report:
    words = tuple(dict.fromkeys([*run.request.rules.words, *more_words]))
    words = tuple(word for word in words if word not in run.prompt.stops.words)
    if model := run.prompt.model:
        exam = _exam_of(model, run.prompt, Given(stop=words))
        checks = OF_A_MODEL if run.prompt.chat else OF_ANY_PROMPT
        causes = [finding for finding in run_checks(exam, checks) if finding.severity != INFO]
        causes += run_checks(exam, [partial(_of_the_request, run=run)])
        notes = exam.notes
    else:
        exam, notes = None, ["The run has no model with it, so the file itself was not examined."]
        tokens = (*run.prompt.tokens, *(step.token for step in run.steps))
        controls = [token for token in tokens if token.type in HIDDEN]
        texts = {"the reply": run.text, "the prompt": run.prompt.text}
        causes = [
            *stop_string_hidden(words, controls, run.request.rules.ids),
            *stop_string_near_miss(words, texts),
            *control_token_in_content(run.prompt),
        ]
    if isinstance(run, RemoteRun):
        notes = [*notes, *_unreported(run)]
    symptoms = [finding for check in OF_A_RUN for finding in check(run)]
    # What was seen to keep it going comes before what is only suspected of it.
    seen = [f for f in symptoms if f.code in ("closer-ignored", "stop-suppressed")]
    findings = ranked([*seen, *causes, *(f for f in symptoms if f not in seen)])
    return Report(
        run.model_name, findings, tuple(notes), (run,), exam, partial(_of_model, generate=False)
    )


def _unreported(run: RemoteRun) -> Iterator[str]:
    yield "A server does not report what its samplers did, so that was not examined."
    if not any(step.alternatives for step in run.steps):
        yield "It gave no probabilities, so control tokens in the reply could not be seen."
    if run.request.is_prompt_assumed:
        yield "It does not show its prompt, so the one that the header gives was examined."


def _exam_of(model: Model, prompt: Prompt, given: Given) -> Exam:
    """A chat's prompt brings its own template, messages and variables."""
    if chat := prompt.chat:
        variables = {k: v for k, v in chat.variables.items() if k != "continue_final_message"}
        given = replace(given, messages=chat.messages, variables=variables)
        is_the_files = not model.chosen_template and chat.template.source == model.templates.get(
            "default"
        )
        model = model if is_the_files else model.with_template(chat.template)
    return Exam(model, replace(given, prompt=prompt))


def _of_the_request(exam: Exam, run: Run | None = None) -> Iterator[Finding]:
    words, prompt, tokenizer = exam.given.stop, exam.prompt, exam.tokenizer
    controls = [token for word in words for token in tokenizer.control_tokens_in(word)]
    yield from stop_string_hidden(
        words, controls, run.request.rules.ids if run else tokenizer.stop_ids, exam.model
    )
    texts = {"the reply": run and run.text, "the prompt": prompt and prompt.text}
    texts["the template"] = None if prompt and not prompt.chat else exam.plain(PROBE, True)
    plain = [word for word in words if not tokenizer.special_tokens_in(word.strip())]
    yield from stop_string_near_miss(plain, {where: text for where, text in texts.items() if text})
    if prompt:
        yield from control_token_in_content(prompt)


def _try_it(exam: Exam) -> list[Run]:
    """Greedy replies that stop on the file's own stop tokens alone, as in llama.cpp."""
    prompts = [exam.prompt] if exam.prompt else []
    if exam.template and (not exam.prompt or exam.prompt.chat):
        prompts += [exam.served([{"role": "user", "content": text}]) for text in QUESTIONS]
    if not prompts:
        exam.notes.append("Nothing was generated: there is no template that works, and no prompt.")
        return []
    n_ctx = max(len(prompt.tokens) for prompt in prompts) + TRIAL_TOKENS + 1
    context = Context(exam.model, min(n_ctx, exam.given.n_ctx or n_ctx), slots=len(prompts))
    fitting = [prompt for prompt in prompts if len(prompt.tokens) < context.n_ctx]
    settings = {"stop": exam.given.stop, "template_stops": False, "temperature": 0, "seed": 0}
    return context.complete_many(fitting, max_tokens=TRIAL_TOKENS, **settings)


def _facts(exam: Exam) -> Iterator[str]:
    stops = [named(exam.token(id)) for id in sorted(exam.vocabulary.stop_ids)]
    yield f"llama.cpp stops on {some_of(stops, 8) or 'no token'}."
    for role in STOPPING_ROLES:
        id = exam.model.file.metadata.get(role_key(role))
        if isinstance(id, int) and not 0 <= id < len(exam.tokenizer):
            yield f"It ignores {role_key(role)}, since {id} is outside the vocabulary."
    if missing := sum(part.missing_bytes for part in exam.model.file.parts):
        yield f"The file is cut short by {missing:,} bytes, so it cannot be run. Download it again."
    if (listed := exam.transformers_stop_ids) is not None:
        yield f"transformers stops on the ids {sorted(listed)}."
    yield from one_or_many(exam.model.file.metadata.get(NOT_CARRIED, ()))
    if exam.dropped:
        yield f"llama.cpp drops {exam.dropped!r} from the prompt: the vocabulary cannot spell it."
    if exam.enders:
        yield f"The template ends a reply with {named(exam.enders[0])}."
    elif exam.turns and (after := exam.turns.after_reply.rstrip(" ")).strip():
        yield f"No token ends a reply in this format, so a request needs a stop string: {after!r:.80}."
    is_plain = exam.turns and not markers_in(exam.turns.before_reply, exam.tokenizer)
    if is_plain and (fits := fitting_formats(exam.tokenizer)):
        yield (
            f"The template opens a reply with plain text, but the vocabulary has the markers of "
            f"{some_of(fits, 4)}. If the model was trained on those, use --chat-template {fits[0]}"
        )
