"""Will the user's own request reach the model as it was meant, in each engine?"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from llmlab.checks import one_or_many, some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import WARNING, Evidence, Finding, named, setting
from llmlab.errors import FileError, LLMLabError, TemplateError
from llmlab.parsing.format import TAG, THINKING_TAG
from llmlab.phrases import count
from llmlab.prompts.apis import MESSAGES, OLLAMA_CHAT, OLLAMAS, RESPONSES
from llmlab.prompts.body import ignored_settings
from llmlab.prompts.chat import make_prompt, render_chat
from llmlab.prompts.diff import diff_prompts
from llmlab.prompts.llama_cpp import template_for, variables_for
from llmlab.prompts.prompt import Chat, Prompt, drop_oldest_turns
from llmlab.stopping import stop_strings
from llmlab.templates.environment import DIALECTS, LLAMA_CPP, OLLAMA, REASONING, TRANSFORMERS
from llmlab.templates.examples import SOME_DAY
from llmlab.templates.messages import Message
from llmlab.templates.probe import MARK, belongs_within_a_reply
from llmlab.templates.template import without_origins
from llmlab.tokenizer.token import Token
from llmlab.tokenizer.tokenizer import Tokenizer

# Why the engines' prompts differ at an input, by a part of that input's path.
_BY_PATH = {
    "tools": "llama.cpp rebuilds each tool from its name, description and parameters alone",
    ".tool_calls": "llama.cpp parses a call's arguments, where transformers takes them as they are",
    ".thinking": "llama.cpp reads reasoning only from reasoning_content",
    ".reasoning": "the two give reasoning to the template under different names",
    ".content[": "llama.cpp joins a message's parts with newlines",
}


def control_token_in_content(prompt: Prompt) -> Iterator[Finding]:
    if not (spellings := [each for each in prompt.spellings if each.can_forge]):
        return
    first = spellings[0].token
    places = some_of(list(dict.fromkeys(str(s.token.path) for s in spellings)), 4)
    start, end = first.start or 0, first.end or 0
    yield Finding(
        "control-token-in-content",
        WARNING,
        f"The text of {places} spells a control token, such as {named(first)}. Read as the real "
        "one, it lets that text end its own turn and speak as somebody else.",
        Evidence(f"{first.path} has", text=prompt.text[max(start - 20, 0) : end + 20]),
        f"Remove or escape {first.text} before sending it. llmlab's own chat keeps it as text.",
        "reads it as the token",
        "reads it as the token",
    )


def context_overflow(exam: Exam) -> Iterator[Finding]:
    n_ctx, prompt = exam.given.n_ctx, exam.prompt
    with suppress(FileError):  # a bare vocabulary may not say
        n_ctx = min(n_ctx or exam.model.trained_length, exam.model.trained_length)
    if not prompt or not n_ctx or len(prompt.tokens) < n_ctx:
        return
    over = prompt.tokens[: len(prompt.tokens) - n_ctx + 1]
    yield Finding(
        "context-overflow",
        WARNING,
        f"The prompt has {len(prompt.tokens):,} tokens, and the context holds {n_ctx:,}. An engine "
        f"that cuts from the front would lose {count(len(over), 'token')}{parts_of(over)}.",
        Evidence("The first tokens to go", over[:24]),
        f"Raise {setting('n_ctx')}, or shorten the prompt.{_turns_to_drop(exam, prompt, n_ctx)}",
        "refuses the request",
        "runs it, and fails or degrades past the trained length",
    )


def parts_of(tokens: Sequence[Token]) -> str:
    """The messages that these tokens belong to, as a clause such as ", from messages[0]"."""
    paths = list(dict.fromkeys(token.path.partition(".")[0] for token in tokens if token.path))
    return f", from {some_of(paths, 8)}" if paths else ""


def _turns_to_drop(exam: Exam, prompt: Prompt, n_ctx: int) -> str:
    with suppress(TemplateError):
        if prompt.chat:
            kept, turns = drop_oldest_turns(prompt.chat.messages, exam.served, n_ctx - 1)
            if turns and len(exam.served(kept).tokens) < n_ctx:
                return f" It fits without its first {count(turns, 'turn')}, and keeps any system message."
    return ""


def setting_ignored(exam: Exam) -> Iterator[Finding]:
    chat = exam.prompt and exam.prompt.chat
    if not chat and exam.template:  # then there are only the variables to go by
        chat = Chat(
            [], True, exam.given.variables, exam.template, True, SOME_DAY, exam.given.engine
        )
    if not chat:
        return
    # For messages, content-dropped reports tools that are left out.
    skipped = [*exam.trial.supplied, *["tools"] * bool(chat.messages)]
    given = {name: value for name, value in chat.variables.items() if name not in skipped}
    is_reported = misnamed_thought(exam.tokenizer, chat)
    for each in ignored_settings(replace(chat, variables=given)):
        if is_reported and each.fix == is_reported.fix:
            continue
        yield Finding("setting-ignored", WARNING, each.why, Evidence("It was sent"), each.fix)


def stop_tokens_banned(exam: Exam) -> Iterator[Finding]:
    if (exam.given.request or {}).get("ignore_eos"):
        message = "ignore_eos bans every stop token, so the reply will run to its limit."
        yield Finding("stop-suppressed", WARNING, message, Evidence("It was sent"), "Leave it out.")


def engines_differ(exam: Exam) -> Iterator[Finding]:
    if exam.given.request is None:
        return
    ours, theirs = map(exam.sent, DIALECTS)
    if not (isinstance(ours, Prompt) and isinstance(theirs, Prompt)):
        return  # template-error names the engine that fails
    difference = diff_prompts(ours, theirs)
    if ours.ids == theirs.ids or not (first := difference.first):
        return
    at = difference.shared
    has = [f"has {token.text!r} (id {token.id})" if token else "has ended" for token in first]
    place = f"at token {at + 1:,} of" if exam.has_model else "in"
    if not exam.has_model:
        has = [
            f"goes on {''.join(t.text for t in p.tokens[at : at + 24])!r}" for p in (ours, theirs)
        ]
    yield Finding(
        "engines-differ",
        WARNING,
        f"llama.cpp and transformers part {place} this request: {_why(exam, ours, theirs, at)}.",
        Evidence("llama.cpp has", ours.tokens[max(at - 6, 0) : at + 7], frozenset({min(at, 6)})),
        "A model knows best the prompt that it was trained on, which is usually transformers'. "
        "Send what differs explicitly, in the form that both engines pass on.",
        llama_cpp=has[0],
        transformers=has[1],
    )


def _why(exam: Exam, ours: Prompt, theirs: Prompt, at: int) -> str:
    """Explain why the prompts differ at token `at`. It tries llama.cpp's variables in transformers."""
    chat = ours.chat
    assert chat is not None
    if at <= 1 and exam.vocabulary.add_bos and theirs.ids[:1] != ours.ids[:1]:
        return "the tokenizer adds BOS in llama.cpp, and the template writes none"
    added = variables_for(chat.variables, template_for(chat.template), chat.now)
    for name in (name for name in added if name not in chat.variables):
        if _agree_up_to(exam, ours, chat, {name: added[name]}) > at:
            value = "today's date" if name.startswith("date") else repr(added[name])
            return f"llama.cpp sets {name} to {value}, and transformers leaves it undefined"
    if "tools" in added and _agree_up_to(exam, ours, chat, {"tools": added["tools"]}) > at:
        return _BY_PATH["tools"]
    paths = " ".join(
        token.path or "" for each in (ours, theirs) for token in each.tokens[at : at + 8]
    )
    if cause := next((why for part, why in _BY_PATH.items() if part in paths), None):
        return cause
    if chat.messages[-1].is_reply:
        return (
            "llama.cpp goes on with a last message from the assistant, and transformers closes it"
        )
    return "the template runs differently in llama.cpp's own Jinja, or on the messages as it adapts them"


def _agree_up_to(exam: Exam, ours: Prompt, chat: Chat, more: dict[str, Any]) -> int:
    with suppress(LLMLabError):
        changed = replace(chat, engine=TRANSFORMERS, variables={**chat.variables, **more})
        return diff_prompts(ours, make_prompt(exam.tokenizer, changed)).shared
    return 0


def empty_last_reply(exam: Exam) -> Iterator[Finding]:
    """Report an empty assistant message at the end, which clients often append as a placeholder."""
    *earlier, last = exam.given.messages or [Message(role="")]
    has_nothing = not (last.text or any(map(last.get, ("tool_calls", *REASONING))))
    if not (exam.prompt and earlier and last.is_reply and has_nothing):
        return
    without = exam.sent(exam.given.engine, earlier)
    is_meant = exam.prompt.variables.get("continue_final_message")
    if isinstance(without, Prompt) and without.text != exam.prompt.text and not is_meant:
        yield Finding(
            "generation-prompt",
            WARNING,
            f"messages[{len(earlier)}] is an empty reply. The prompt now ends with "
            f"{exam.prompt.text[-40:]!r}, and not with {without.text[-40:]!r}.",
            Evidence("The prompt ends", exam.prompt.tokens[-8:]),
            f"Drop messages[{len(earlier)}].",
            "takes it as a prefill, whose thought is over",
            "writes an empty turn, and opens another",
        )


def prompt_ends_mid_token(prompt: Prompt, tokenizer: Tokenizer) -> Iterator[Finding]:
    """Report a trailing space. It belongs to the next word's token, so the model seldom saw it alone."""
    last = prompt.chat.messages[-1] if prompt.chat and prompt.chat.messages else None
    is_users = last is None or (last.is_reply and last.text.endswith(" "))
    if not (is_users and prompt.text.endswith(" ") and prompt.text.rpartition("\n")[2].strip()):
        return
    ending, longer = (tokenizer.encode(prompt.text[-64:] + more, False) for more in ("", "the"))
    if longer[: len(ending)] != ending:
        spaces = prompt.text[len(prompt.text.rstrip(" ")) :]
        yield Finding(
            "prompt-ends-mid-token",
            WARNING,
            "The prompt ends with a space, which is the start of the next word's token. The model "
            "can now go on only with something that takes no space before it, such as a number.",
            Evidence(
                "The prompt ends", prompt.tokens[-6:], frozenset({len(prompt.tokens[-6:]) - 1})
            ),
            f"Cut {spaces!r} off its end.",
        )


def tool_choice_ignored(exam: Exam) -> Iterator[Finding]:
    choice, fix = exam.fields.get("tool_choice"), "Send the tools too."
    if choice in (None, "auto", "none"):
        return
    if not exam.given.variables.get("tools"):
        message = "tool_choice asks for a call, but the request has no tools."
    elif exam.given.engine == LLAMA_CPP and choice != "required":
        message = 'llama-server takes only "auto", "none" and "required" as tool_choice.'
        fix = 'To force one tool, offer only that one, with "tool_choice": "required".'
    else:
        return
    yield Finding("setting-ignored", WARNING, message, Evidence("It was sent"), fix)


def stop_list_replaced(exam: Exam) -> Iterator[Finding]:
    """Report a request whose stop strings lack the one that ends a turn. A server does not merge lists."""
    own = stop_strings([word for word in one_or_many(exam.fields.get("stop") or ()) if word])
    if not (own and exam.prompt and exam.turns):
        return
    stops, ending = exam.prompt.stops, exam.turns.after_reply
    if stops.ids & exam.vocabulary.stop_ids or (stops.tokens and not exam.has_model):
        return  # a stop token ends the turn, whatever the strings are
    defaults = [
        word for word in exam.given.stop if word not in own and word.strip() and word in ending
    ]
    needed = defaults or [*stops.words, *(token.text for token in stops.tokens if token.printed)]
    if needed and not any(word.strip() and word in ending for word in own):
        yield Finding(
            "stop-list-replaced",
            WARNING,
            f"No stop token ends a turn in this format, so a server needs the stop string {needed[0]!r}. "
            "The request's list replaces the server's own, from -r or a Modelfile, and lacks it.",
            Evidence("The request has", text=json.dumps(own, ensure_ascii=False)[:300]),
            f"Send both: {setting('stop', [*own, needed[0]])}",
        )


def marker_in_content(exam: Exam) -> Iterator[Finding]:
    """Report a tag in a message on which the template acts. It is found by rendering without that tag."""
    prompt = exam.prompt
    if not (prompt and (chat := prompt.chat)):
        return
    spelled = dict.fromkeys(tag for message in chat.messages for tag in TAG.findall(message.text))
    last = chat.messages[-1] if chat.messages else None  # a prefill may well open a thought
    for tag in (
        tag for tag in spelled if belongs_within_a_reply(tag) and tag in chat.template.source
    ):
        holders = [
            n
            for n, m in enumerate(chat.messages)
            if tag in m.text and not (m is last and m.is_reply)
        ]
        if holders and _is_acted_on(exam, chat, holders, tag):
            # Halve them until one is left, so that a long chat takes few renders.
            while len(holders) > 1:
                half = holders[: len(holders) // 2]
                holders = half if _is_acted_on(exam, chat, half, tag) else holders[len(half) :]
            message = chat.messages[holders[0]]
            at = message.text.find(tag)
            fix = f"Write it so that it is no tag, as in {tag[0]} {tag[1:]}"
            if message.is_reply and THINKING_TAG.match(tag):
                fix = f"Send an old thought as reasoning_content. Write a quoted tag as {tag[0]} {tag[1:]}"
            yield Finding(
                "marker-in-content",
                WARNING,
                f"messages[{holders[0]}].content spells {tag}. The template takes that for its own "
                "marker, and cuts or rearranges the text there.",
                Evidence.near("It has", message.text, at),
                fix,
            )
            return


def _is_acted_on(exam: Exam, chat: Chat, holders: Sequence[int], tag: str) -> bool:
    def defused(content: Any) -> Any:
        if isinstance(content, list):
            return [
                part | {"text": defused(part.get("text", ""))}
                if isinstance(part, dict)
                else defused(part)
                for part in content
            ]
        return content.replace(tag, MARK)

    changed = {
        index: Message(m := chat.messages[index], content=defused(m["content"]))
        for index in holders
    }
    messages = [changed.get(index, message) for index, message in enumerate(chat.messages)]
    with suppress(TemplateError):
        plain = render_chat(exam.tokenizer, replace(chat, messages=messages)).text
        return plain.replace(MARK, tag) != render_chat(exam.tokenizer, chat).text
    return False


def reasoning_dropped(exam: Exam) -> Iterator[Finding]:
    if (
        exam.prompt
        and exam.prompt.chat
        and (found := misnamed_thought(exam.tokenizer, exam.prompt.chat))
    ):
        yield found


def misnamed_thought(tokenizer: Tokenizer, chat: Chat) -> Finding | None:
    """The finding for a thought that is sent under a name that the engine does not read."""
    read, wanted = _thought_field(chat)
    for index, message in reversed(list(enumerate(chat.messages if read else ()))):
        if not message.get(read) and (name := next(filter(message.get, REASONING), None)):
            if not would_keep_thought(tokenizer, chat, index):
                return None  # nor any earlier one
            name = {"thinking": "reasoning"}.get(name, name) if chat.route in OLLAMAS else name
            return Finding(
                "reasoning-dropped",
                WARNING,
                f"messages[{index}] has its thought in {name}, which {chat.engine} does not read. The "
                "template would have kept it, so the model loses its own reasoning.",
                Evidence("It was sent"),
                f"Send it as {wanted}.",
            )
    return None


def left_out_thought(tokenizer: Tokenizer, chat: Chat, index: int) -> Finding | None:
    """The finding for a reply that had a thought, and that came back as `messages[index]` without one."""
    message, (read, wanted) = chat.messages[index], _thought_field(chat)
    has_one = any(map(message.get, REASONING)) or THINKING_TAG.search(message.text)
    if has_one or not read or not would_keep_thought(tokenizer, chat, index):
        return None
    return Finding(
        "reasoning-dropped",
        WARNING,
        f"The client sent messages[{index}] back without its thought. The template would have kept "
        "it, so the model loses its own reasoning, and the cache misses there.",
        Evidence("The server's reply had one"),
        f"Send each reply back with its {wanted}.",
    )


def would_keep_thought(tokenizer: Tokenizer, chat: Chat, index: int) -> bool:
    messages = list(chat.messages)
    messages[index] = Message(messages[index], **{_thought_field(chat)[0]: MARK})
    with suppress(LLMLabError), without_origins():
        return MARK in render_chat(tokenizer, replace(chat, messages=messages)).text
    return False


def _thought_field(chat: Chat) -> tuple[str, str]:
    """The one field in which the engine takes a thought, and the client's name for it."""
    read = {LLAMA_CPP: "reasoning_content", OLLAMA: "reasoning"}.get(chat.engine or "", "")
    own = {RESPONSES: "reasoning item", MESSAGES: "thinking block", OLLAMA_CHAT: "thinking"}
    return read, own.get(chat.route, read)
