"""HTTP to one server, with each way of failing put into words."""

import json
import re
import weakref
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl

import httpx

from llmlab.checks import check_number, check_text
from llmlab.errors import InputError, ServerError
from llmlab.files import without_secrets

CONNECT_SECONDS = 10
_ADVICE = {401: " Give its key as api_key=.", 503: " It is busy or still loading: try again soon."}


class Connection:
    def __init__(
        self, url: str, api_key: str | None, timeout: float, trusts_environment: bool = True
    ) -> None:
        check_text("url", url)
        check_number("timeout", timeout, low=0.001)
        if api_key is not None and not re.fullmatch(r"\s*[!-~]+\s*", str(api_key)):
            raise InputError("api_key must be one word of ASCII text.")
        root, self.names_v1, query = address(url)
        self.url, self._timeout = without_secrets(root), timeout
        headers = {} if api_key is None else {"authorization": f"Bearer {api_key}".strip()}
        patience = httpx.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS))
        with self.reporting():
            # llama-server may close a connection after a stream, just as the next request takes it.
            once = httpx.Limits(max_keepalive_connections=0)
            self._client = httpx.Client(
                base_url=root,
                params=query,
                headers=headers,
                timeout=patience,
                limits=once,
                trust_env=trusts_environment,
            )
        weakref.finalize(self, self._client.close)

    def ask(self, path: str, body: Mapping[str, Any] | None = None, **query: str) -> Any:
        """Send a request, and give the JSON reply. It is a POST if there is a body, or else a GET."""
        with self._response(path, body, **query) as response:
            return json.loads(response.read())

    def if_there(self, path: str) -> dict[str, Any]:
        """GET a route that the server may lack. If it does, give {}, even if the answer is a web page."""
        try:
            answer = self.ask(path)
        except ServerError as error:
            if error.status in (401, 503) or not (error.status or error.__cause__):
                raise
            return {}
        return answer if isinstance(answer, dict) else {"data": answer}

    def events(self, path: str, body: Mapping[str, Any]) -> Generator[Any, None, None]:
        """POST, and yield each server-sent event. Closing the generator hangs up, which stops the reply."""
        with self._response(path, body) as response:
            for line in _lines(response):
                name, _, data = line.partition(b":")
                if name == b"data" and data.strip() == b"[DONE]":
                    return
                if name in (b"data", b"error"):
                    event = json.loads(data)
                    if name == b"error" or event.get("error"):
                        raise ServerError(f"{self.url} failed in mid-reply: {complaint(event)}")
                    yield event

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turn network failures and malformed replies into errors that say what to do."""
        try:
            yield
        except (httpx.InvalidURL, httpx.UnsupportedProtocol):
            raise InputError(f"{self.url!r} is not a URL, such as http://127.0.0.1:8080") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            advice = "Is the server running, and is that its port?"
            raise ServerError(f"Cannot reach {self.url} ({error}). {advice}") from None
        except httpx.TimeoutException:
            waited = f"sent nothing for {self._timeout:g} s"
            raise ServerError(f"{self.url} {waited}. If it is just slow, raise timeout=.") from None
        except httpx.HTTPError as error:
            advice = "The server may have stopped: see its log."
            raise ServerError(f"The connection to {self.url} broke ({error}). {advice}") from None
        except (InputError, httpx.StreamError):
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ServerError(
                f"{self.url} answered, but not as llama-server or OpenAI's API does "
                f"({type(error).__name__}: {error!s:.100}). Check the URL."
            ) from error

    @contextmanager
    def _response(
        self, path: str, body: Mapping[str, Any] | None, **query: str
    ) -> Iterator[httpx.Response]:
        method = "GET" if body is None else "POST"
        with (
            self.reporting(),
            self._client.stream(method, path, json=body, params=query or None) as response,
        ):
            if not response.is_success:
                status, said = response.status_code, _refusal(response)
                what = f"{self.url}{path} answered {status} {response.reason_phrase}"
                raise ServerError(f"{what}: {said}{_ADVICE.get(status, '')}", status)
            yield response


def address(url: str) -> tuple[str, bool, dict[str, str]]:
    """Split a URL into the server's root, whether /v1 followed it, and the query for each request.

    People paste the address of any route, and often leave out the scheme.
    """
    url, _, query = (url.strip() if "://" in url else f"http://{url.strip()}").partition("?")
    route = re.search(r"(?<!/)(/v1)?((/chat)?/completions?|/models|/health|/props)?/*$", url)
    assert route is not None
    return url[: route.start()], bool(route[1]), dict(parse_qsl(query))


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """The body's lines, as bytes. As text they would also be split at characters such as U+2028."""
    rest = bytearray()
    for chunk in response.iter_bytes():
        rest += chunk
        if b"\n" in chunk:
            *lines, rest = rest.split(b"\n")
            yield from map(bytes, lines)


def _refusal(response: httpx.Response) -> str:
    if place := response.headers.get("location"):
        return f"it has moved to {without_secrets(place)}"
    response.read()
    try:
        return complaint(response.json())
    except ValueError:
        return " ".join(response.text.split())[:200]


def complaint(problem: Any) -> str:
    while isinstance(problem, dict) and (
        names := [n for n in ("error", "message") if n in problem]
    ):
        problem = problem[names[0]]
    text = str(problem)[:600]
    return text if text.endswith((".", "?")) else f"{text}."
