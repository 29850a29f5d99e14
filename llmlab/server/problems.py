"""Errors, in llama-server's shape."""

from typing import Any

from llmlab.errors import LLMLabError, LongPromptError, ServerError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}


def describe(error: Exception, n_ctx: int = 0) -> dict[str, Any]:
    if not isinstance(error, LLMLabError):
        error = ServerError(f"llmlab failed with {type(error).__name__}: {error}", 500)
    code = (error.status or 500) if isinstance(error, ServerError) else 400
    problem = {
        "code": code,
        "message": str(error),
        "type": _TYPES.get(code, "invalid_request_error"),
    }
    if isinstance(error, LongPromptError):
        sizes = {"n_prompt_tokens": error.tokens, "n_ctx": n_ctx}
        return problem | {"type": "exceed_context_size_error", **sizes}
    return problem
