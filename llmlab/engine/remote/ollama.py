"""Ollama, through its copy of OpenAI's API. It drops many fields without a word."""

from typing import Any

from llmlab.checks import some_of
from llmlab.engine.prompt import Prompt, as_prompt
from llmlab.engine.remote.compatible import STANDARD, Compatible
from llmlab.engine.remote.dialect import Asked, Conversation, Heard, Json, Steps
from llmlab.engine.remote.settings import Settings
from llmlab.errors import UnsupportedError, warn

SETTINGS = STANDARD - {"logit_bias"}
OF_A_CHAT = {
    "tools",
    "response_format",
    "reasoning_effort",
    "reasoning",
    "logprobs",
    "top_logprobs",
}
OF_A_COMPLETION = {"suffix", "logprobs"}


class Ollama(Compatible):
    def prompt(self, asked: Asked) -> Prompt:
        prompt = self._prompt_on_record(asked)[0]
        if not prompt.tokens:
            raise UnsupportedError(
                "Ollama does not show a prompt's tokens. Give the model's header to llmlab.connect."
                if prompt.text
                else "This version of Ollama does not show its prompt."
            )
        return prompt

    def ask(self, asked: Asked, settings: Settings, streaming: bool) -> tuple[Heard, Steps]:
        if isinstance(asked, Conversation):
            unread = asked.fields.keys() - SETTINGS - OF_A_CHAT
        else:
            unread = settings.extra.keys() - SETTINGS - OF_A_COMPLETION
        if unread:
            warn(f"Ollama does not read {some_of(sorted(unread))} on this route.")
        heard, steps = super().ask(asked, settings, streaming)
        if isinstance(asked, str) and heard.sent.prompt.text != asked:
            warn("Ollama puts even a completion's text into the model's template. See run.prompt.")
        return heard, steps

    def _prompt_on_record(self, asked: Asked) -> tuple[Prompt, bool]:
        """It has a template and a system message of its own, so the header's say nothing of it.

        An Ollama that is too old to show its prompt answers instead, and so gets a limit.
        """
        body = {"model": self.name, "stream": False, "_debug_render_only": True}
        if isinstance(asked, Conversation):
            shown = self.link.ask("/v1/chat/completions", asked.body() | body | {"max_tokens": 1})
        elif isinstance(asked, str):
            own = {"prompt": asked, "options": {"num_predict": 1}}
            shown = self.link.ask("/api/generate", own | body)
        else:
            raise UnsupportedError("Ollama takes text or messages, and not ids or a Prompt.")
        text = (shown.get("_debug_info") or {}).get("rendered_template") or ""
        return as_prompt(self.header, text) if self.header and text else Prompt(text, ()), False

    def _fields(self, settings: Settings) -> dict[str, Any]:
        return settings.only(SETTINGS, "Ollama's copy of OpenAI's API") | {"model": self.name}

    def _has_own_words(self, reply: Json) -> bool:
        return True
