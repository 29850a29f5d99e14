"""`llmlab.replay`: a series of requests, each with its findings, and each fault counted once."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from llmlab.cache.server_flags import MODELLED_VERSION, ServerFlags
from llmlab.checks import check_names, one_or_many, some_of
from llmlab.client.connection import complaint
from llmlab.doctor.answer import answer_in
from llmlab.doctor.checks.ollama import truncation
from llmlab.doctor.checks.replies import reply_findings
from llmlab.doctor.checks.request import left_out_thought, misnamed_thought
from llmlab.doctor.diagnosis import check_ignorable
from llmlab.doctor.finding import ERROR, INFO, WARNING, Evidence, Finding, asked_from, ranked
from llmlab.errors import FileError, InputError, LLMLabError, TemplateError, gathering_warnings
from llmlab.files import PathLike, as_path
from llmlab.model import Model, load
from llmlab.parsing.reported import received
from llmlab.phrases import count, percent, printable
from llmlab.prompts import apis
from llmlab.prompts.body import ignored_settings
from llmlab.prompts.cache_use import CacheUse
from llmlab.prompts.prompt import Prompt
from llmlab.records.log import Log
from llmlab.templates.environment import ENGINES, LLAMA_CPP, OLLAMA, REASONING
from llmlab.traffic.following import Follower, Turn, missed
from llmlab.traffic.log import BadRow, Row, api_of, error_events, first_event, read_log
from llmlab.traffic.reader import Reader
from llmlab.traffic.request import Request, raw_prompt

# The flags under which llama-server would cache as the other engines do by default, more or less.
_LIKE = {OLLAMA: "-np 1 --cache-ram 0", "transformers": "-np 16"}
_NOT_HERE = "the model's file and template, and the schemas of tools (llmlab doctor checks those)"


@dataclass
class _Fault:
    worst: Finding
    cost: int  # of that one, in tokens
    total: int = 0
    times: int = 0
    first: int = 0  # the number of the first request that had it


class Session:
    """What `llmlab.replay` gives."""

    def __init__(
        self,
        model: Model | None,
        server: str | None = None,
        engine: str | None = None,
        ignore: Iterable[str] = (),
        keep: int | None = None,
    ) -> None:
        self.requests: Log[Request] = Log(keep)
        self.unread: list[BadRow] = []
        self.failed, self._failures = 0, list[str]()  # requests that got an error; the first few
        self.conversations = self.tokens = self.reused = self.reread = 0
        self._model, self._engine, self._ignore = model, engine, frozenset(ignore)
        self._flags = ServerFlags.parse(server) if server else None
        self._followers: dict[object, Follower] = {}
        self._faults: dict[tuple[str, str], _Fault] = {}
        self._gaps: dict[str, None] = {}  # in order

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.summary}>"

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Each fault once, with the most costly first."""
        faults = sorted(
            self._faults.copy().values(), key=lambda f: (-f.total, f.worst.severity != ERROR)
        )
        return tuple(map(_counted, faults))

    @property
    def codes(self) -> list[str]:
        """The codes of the errors and warnings."""
        return [finding.code for finding in self.findings if finding.severity != INFO]

    @property
    def has_errors(self) -> bool:
        """Whether some finding breaks output, or the server failed a request."""
        return bool(self.failed) or any(finding.severity == ERROR for finding in self.findings)

    @property
    def notes(self) -> tuple[str, ...]:
        """The rows that could not be read, and last of all, what was not checked."""
        more = [f"{len(self.unread) - 20:,} more lines could not be read."] * (
            len(self.unread) > 20
        )
        asked = [f"{some_of(sorted(self._ignore), 40)}, as you asked"] * bool(self._ignore)
        gaps = "; ".join([*self._gaps.copy(), *asked, _NOT_HERE])
        return (*self._failures, *map(str, self.unread[:20]), *more, f"Not checked: {gaps}.")

    @property
    def summary(self) -> str:
        text = f"{count(self.requests.total, 'request')} in {count(self.conversations, 'conversation')}."
        if self.tokens:
            text += f" Of {self.tokens:,} prompt tokens, {percent(self.reused / self.tokens)} were reused,"
            text += f" and {self.reread:,} read again."
        text += f" The server failed {self.failed:,} of them." * bool(self.failed)
        return text + f" {count(len(self.unread), 'line')} could not be read." * bool(self.unread)

    def __str__(self) -> str:
        findings = list(map(str, self.findings)) or ["No fault was found."] * (not self.failed)
        return printable("\n\n".join([self.summary, *findings, "\n".join(self.notes)]))

    def add(self, row: Row) -> Request:
        """Examine one more request. What cannot be worked out is named in its notes."""
        request, found = Request(self.requests.total + 1, row), dict[tuple[str, str], Finding]()
        with gathering_warnings() as warned, asked_from("request"):
            self._read_response(request)
            try:
                for place, finding in self._examine(request):
                    found.setdefault((finding.code, place), finding)
            except LLMLabError as error:
                self._refused(request, error, found)
            except Exception as error:  # a fault of ours, which must not lose the other requests
                logging.getLogger("llmlab").exception("A request could not be examined.")
                self._refused(
                    request, LLMLabError(f"llmlab failed with {type(error).__name__}."), found
                )
        if request.error:
            self.failed += 1
            self._failures += [f"Request {request.number} failed: {request.error}"] * (
                self.failed <= 5
            )
            found |= {(each.code, ""): each for each in _of_an_error(request.error)}
        for warning in warned:
            self._note(request, warning.rstrip("."))
        if request.length is None and (length := request.counts.prompt):
            reused = request.counts.reused
            request.cache = CacheUse(reused, None if reused is None else length - reused)
        found = {key: finding for key, finding in found.items() if finding.code not in self._ignore}
        request.findings = ranked(found.values())
        self._count(request, found)
        self.requests.add(request)
        return request

    def _count(self, request: Request, found: Mapping[tuple[str, str], Finding]) -> None:
        if (reused := request.cache.reused) is not None:
            self.tokens += reused + (request.cache.evaluated or 0)
            self.reused, self.reread = self.reused + reused, self.reread + request.reread
        for key, finding in found.items():
            cost = request.reread if finding.code == "cache-missed" else 0
            fault = self._faults.setdefault(key, _Fault(finding, cost, first=request.number))
            fault.worst, fault.cost = (
                (finding, cost) if cost > fault.cost else (fault.worst, fault.cost)
            )
            fault.total, fault.times = fault.total + cost, fault.times + 1

    def _note(self, request: Request, gap: str) -> None:
        request.notes += (f"Not checked: {gap}.",)
        if len(self._gaps) < 20:
            self._gaps[gap] = None

    def _refused(
        self, request: Request, error: LLMLabError, found: dict[tuple[str, str], Finding]
    ) -> None:
        if isinstance(error, TemplateError) and request.row.status != 200:
            fix = "Give this request to llmlab doctor, which finds the message to change."
            message = f"The request cannot be rendered. {error}"
            found["template-error", ""] = Finding(
                "template-error", ERROR, message, Evidence("It was sent"), fix
            )
        elif request.row.line:
            self.unread.append(BadRow(request.row.line, f"was not examined. {error}"))
            request.notes += (f"Not examined. {error}",)
        else:
            self._note(request, f"the prompt ({str(error).rstrip('.')})")

    def _read_response(self, request: Request) -> None:
        response = request.row.response
        if errors := error_events(response):
            request.error = complaint(errors[0])
        elif (request.row.status or 0) >= 400:
            request.error = complaint(response or request.row.status)
        elif response:
            try:
                request.reply = received(response)
            except InputError as error:
                self._note(
                    request, f"a response ({str(error).partition('. ')[0].rstrip('.'):.200})"
                )

    def _follower(self, row: Row) -> Follower:
        """The cache that this request goes to."""
        assert self._model is not None
        is_ollamas = (
            api_of(row) in apis.OLLAMAS or first_event(row).get("system_fingerprint") == "fp_ollama"
        )
        engine = self._engine or (OLLAMA if is_ollamas else self._model.engine)
        if engine not in self._followers:
            self._followers[engine] = self._new_follower(Reader(self._model, engine))
        return self._followers[engine]

    def _new_follower(self, reader: Reader, usual: str = "") -> Follower:
        flags = self._flags or ServerFlags.parse(_LIKE.get(reader.engine, usual))
        follower = Follower(reader, flags)
        like = f"any server but {MODELLED_VERSION}, and requests that overlap in time"
        if reader.engine != LLAMA_CPP:
            like = (
                f"the engine's cache, which is taken for llama-server's with {_LIKE[reader.engine]}"
            )
        gaps = [
            like,
            *(f"the flag {flag:.60}" for flag in flags.unmodelled),
            *reader.model.file.unread,
        ]
        gaps += ["whether the model has layers that cannot rewind"] * bool(follower.doubts)
        self._gaps |= dict.fromkeys(gaps)
        return follower

    def _examine(self, request: Request) -> Iterator[tuple[str, Finding]]:
        """Each finding, with a word that tells it from others of its code."""
        if any(request.body.get(name) in ([], "") for name in ("messages", "prompt")):
            return  # with that, Ollama only loads the model
        follower = self._follower(request.row)
        reader = request.reader = follower.reader
        prompt = self._sketch(request, reader)
        request.length = len(prompt.tokens)
        earlier, goes_on = follower.earlier(prompt.chat)
        self.conversations += not goes_on
        request.conversation = (
            earlier.request.conversation if earlier and goes_on else self.conversations
        )
        yield from self._of_the_request(request, prompt, earlier if goes_on else None)
        if (
            reader.engine == LLAMA_CPP
            and request.length >= (room := follower.server.n_ctx)
            and not request.counts.prompt
        ):
            message = f"The prompt has {request.length:,} tokens, and a slot holds only {room:,}."
            fix = "Raise -c, lower -np, or shorten the chat."
            yield "", Finding("context-overflow", ERROR, message, Evidence("It was sent"), fix)
            if self._flags and self._flags.n_ctx:
                return
        if not request.error and prompt.tokens:
            if why := follower.follow(request, prompt, earlier, goes_on):
                yield why.place, missed(request, prompt, why)
            yield from self._of_the_answer(request, prompt)

    def _sketch(self, request: Request, reader: Reader) -> Prompt:
        row, is_ollama = request.row, reader.engine == OLLAMA
        if not is_ollama and not row.body.keys() & {"messages", "input"}:
            self._note(request, "why a raw prompt missed the cache")
            return raw_prompt(reader, row.body["prompt"])
        route = api_of(row)
        with gathering_warnings() as warned:
            prompt = reader.sketch(
                reader.model.chat_of(row.body, reader.engine, route, True, row.time)
            )
        request.chat = chat = prompt.chat
        assert chat is not None
        warned += [chat.ollama.doubt] if chat.ollama and chat.ollama.doubt else []
        if is_ollama and chat.route in (apis.RESPONSES, apis.MESSAGES):
            warned.append(f"How Ollama reads {chat.route}: it was read as llama-server reads it")
        for warning in warned:
            self._note(request, warning.rstrip("."))
        return prompt

    def _of_the_request(
        self, request: Request, prompt: Prompt, earlier: Turn | None
    ) -> Iterator[tuple[str, Finding]]:
        if not (chat := prompt.chat) or not request.reader:
            return
        model = request.reader.model
        dropped = misnamed_thought(model.tokenizer, chat)
        if earlier and earlier.prompt.chat and not dropped:
            at, reply = len(earlier.prompt.chat.messages), earlier.reply or {}
            if any(map(reply.get, REASONING)) and any(
                m.is_reply for m in chat.messages[at : at + 1]
            ):
                dropped = left_out_thought(model.tokenizer, chat, at)
        yield from ((each.fix, each) for each in [dropped] if each)
        yield from (("", each) for each in [truncation(model, chat)] if each)
        for why, fix in ignored_settings(chat):
            if not (dropped and fix == dropped.fix):
                finding = Finding("setting-ignored", WARNING, why, Evidence("It was sent"), fix)
                yield re.sub(r"\[\d+\]", "", why), finding

    def _of_the_answer(self, request: Request, prompt: Prompt) -> Iterator[tuple[str, Finding]]:
        if not (got := request.reply):
            self._note(
                request,
                "replies that are not on record. Each is taken to be what the next request quotes",
            )
            return
        ours, theirs = len(prompt.tokens), got.counts.prompt
        if (
            theirs
            and theirs < 0.9 * ours - 16
            and request.reader
            and request.reader.engine != LLAMA_CPP
        ):
            message = f"The prompt has {ours:,} tokens, and the server read only {theirs:,}."
            fix = "Raise the server's context. In Ollama, that is PARAMETER num_ctx or OLLAMA_CONTEXT_LENGTH."
            yield "", Finding("prompt-truncated", ERROR, message, Evidence("It reported that"), fix)
        elif theirs not in (None, ours):
            request.notes += (
                f"The server counted {theirs:,} tokens in the prompt, and llmlab {ours:,}.",
            )
            self._gaps[
                "the server's own prompt, which at times has another length than llmlab's"
            ] = None
        if got.counts.reused not in (None, request.forecast):
            request.notes += (
                f"The server reused {got.counts.reused:,}, and llmlab expected {request.forecast:,}.",
            )
        if prompt.chat and (got.reason or not request.row.has_left) and got.reason != "refused":
            answer = answer_in(got, prompt, prompt.chat.fields, knows_tools=True)
            gaps: list[str] = []
            yield from (("", finding) for finding in reply_findings(answer, gaps))
            for gap in (*gaps, *got.unread):
                self._note(request, gap)


def _of_an_error(said: str) -> Iterator[Finding]:
    """The faults that a server's own error names."""
    evidence = Evidence("It answered", text=said[:300])
    if said.startswith("Failed to parse input"):
        fix = 'To force the template\'s format, send "tool_choice": "required".'
        yield Finding(
            "tool-call-malformed", ERROR, "The server could not parse the reply.", evidence, fix
        )
    elif re.search("exceeds the available context|maximum context length|the context holds", said):
        fix = "Raise the server's context, or shorten the chat."
        yield Finding(
            "context-overflow", ERROR, "The prompt does not fit in the context.", evidence, fix
        )


def _counted(fault: _Fault) -> Finding:
    cost = f", and cost {fault.total:,} tokens in all" * bool(fault.total)
    where = f"That was in request {fault.first}."
    if fault.times > 1:
        where = f"It happened in {fault.times:,} requests, from request {fault.first} on{cost}."
    return replace(fault.worst, message=f"{fault.worst.message} {where}")


def replay(
    log: PathLike,
    model: Model | PathLike,
    server: str = "",
    *,
    engine: str | None = None,
    ignore: str | Iterable[str] = (),
) -> Session:
    """Say what each request of a log took from the cache, and why no more. Only the header is read.

    The log is JSON Lines, with a request's body or {"request": ..., "response": ...} on each line, or
    else what `llama-server -v` printed. `server` has llama-server's flags. `engine` is by default
    Ollama for its own API or model, and otherwise llama.cpp.
    """
    check_names("engine", [engine or LLAMA_CPP], ENGINES)
    check_ignorable(codes := one_or_many(ignore))
    session = Session(model if isinstance(model, Model) else load(model), server, engine, codes)
    for row in read_log(path := as_path(log)):
        if isinstance(row, BadRow):
            session.unread.append(row)
        else:
            session.add(row)
    if not session.requests:
        first = f" {session.unread[0]}" if session.unread else ""
        raise FileError(
            f"{path} has no request.{first} A log has one whole request on each line, or is the output "
            "of llama-server -v."
        )
    return session
