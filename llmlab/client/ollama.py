"""Ollama, through its copy of OpenAI's API, which silently drops many fields."""

from typing import Any

from llmlab.checks import some_of
from llmlab.client.api import Conversation, Input, Json, Response, Settings, Steps
from llmlab.client.openai import STANDARD, OpenAIApi, with_response_format
from llmlab.errors import UnsupportedError, warn
from llmlab.prompts.header import as_prompt
from llmlab.prompts.prompt import Prompt

SETTINGS = STANDARD - {"logit_bias"}
# The other fields that each route reads.
OF_A_CHAT = {"tools", "response_format", "reasoning_effort", "reasoning"}
OF_A_CHAT |= {"logprobs", "top_logprobs"}
OF_A_COMPLETION = {"suffix", "logprobs"}


class OllamaApi(OpenAIApi):
    def prompt(self, given: Input) -> Prompt:
        prompt = self._prompt_on_record(given)[0]
        if not prompt.tokens:
            raise UnsupportedError(
                "Ollama does not show a prompt's tokens. Give the model's header to llmlab.connect."
                if prompt.text
                else "This version of Ollama does not show its prompt."
            )
        return prompt

    def ask(self, given: Input, settings: Settings, streaming: bool) -> tuple[Response, Steps]:
        if isinstance(given, Conversation):
            unread = given.fields.keys() - SETTINGS - OF_A_CHAT
        else:
            unread = settings.extra.keys() - SETTINGS - OF_A_COMPLETION
        if unread:
            warn(f"Ollama does not read {some_of(sorted(unread))} on this route.")
        response, steps = super().ask(given, settings, streaming)
        if isinstance(given, str) and response.request.prompt.text != given:
            warn("Ollama puts even a completion's text into the model's template. See run.prompt.")
        return response, steps

    def _prompt_on_record(self, given: Input) -> tuple[Prompt, bool]:
        """Ask Ollama for its prompt. It has its own template and system message, so the header is no guide.

        An Ollama too old to show its prompt generates a reply instead, so the request is limited to a token.
        """
        body = {"model": self.name, "stream": False, "_debug_render_only": True}
        if isinstance(given, Conversation):
            shown = self.connection.ask(
                "/v1/chat/completions", given.body() | body | {"max_tokens": 1}
            )
        elif isinstance(given, str):
            own = {"prompt": given, "options": {"num_predict": 1}}
            shown = self.connection.ask("/api/generate", own | body)
        else:
            raise UnsupportedError("Ollama takes text or messages, and not ids or a Prompt.")
        text = (shown.get("_debug_info") or {}).get("rendered_template") or ""
        return as_prompt(self.header, text) if self.header and text else Prompt(text, ()), False

    def _fields(self, settings: Settings) -> dict[str, Any]:
        given = settings.only({*SETTINGS, "json_schema"}, "Ollama's copy of OpenAI's API")
        return with_response_format(given) | {"model": self.name}

    def _has_own_stop_strings(self, reply: Json) -> bool:
        return True
