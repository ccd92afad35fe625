"""A chat client for any OpenAI-compatible endpoint, with retries and timeouts."""

import asyncio
import logging
import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import httpx
from pydantic import BaseModel, Field, ValidationError

from sql_env.errors import UsageError

logger = logging.getLogger(__name__)

FailureKind = Literal[
    "rate_limit", "server_error", "timeout", "connection", "empty_reply", "rejected", "no_access"
]

_LONGEST_PAUSE_S = 60.0
_KIND_OF_STATUS: dict[int, FailureKind] = {
    401: "no_access",
    402: "no_access",
    403: "no_access",
    404: "no_access",
    408: "timeout",
    429: "rate_limit",
}


class EndpointError(RuntimeError):
    """The endpoint gave no reply. That is no answer of the model's, right or wrong.

    `rejected` is about this one request, such as a prompt that is too long. `no_access` (a wrong
    key, model or path) will meet every request. Neither is retried.
    """

    def __init__(self, kind: FailureKind, message: str, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after_s = retry_after_s


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a model is served, and how to ask it. `base_url` usually ends in /v1."""

    base_url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    temperature: float = 0.0
    max_tokens: int = 1024
    timeout_s: float = 120.0
    retries: int = 4
    first_pause_s: float = 1.0

    def __post_init__(self) -> None:
        try:
            url = httpx.URL(self.base_url)
        except httpx.InvalidURL as error:
            raise UsageError(f"The endpoint's address is not valid: {error}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise UsageError("The endpoint's address must start with http:// or https://")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise UsageError("The endpoint's API key holds a character that no header can carry")

    @classmethod
    def from_environment(cls, base_url: str | None = None, model: str | None = None) -> Self | None:
        """The endpoint of API_BASE_URL and MODEL_NAME, or None if neither is set.

        The arguments take their place. The key, which a local endpoint may not need, is HF_TOKEN
        or OPENAI_API_KEY.
        """
        base_url, model = base_url or _variable("API_BASE_URL"), model or _variable("MODEL_NAME")
        if not base_url and not model:
            return None
        if not base_url or not model:
            missing = "MODEL_NAME" if base_url else "API_BASE_URL"
            raise UsageError(f"An endpoint needs an address and a model, but {missing} is not set")
        if base_url.startswith("https://api.openai.com/"):  # with both keys set, it wants its own
            return cls(base_url, model, _variable("OPENAI_API_KEY") or _variable("HF_TOKEN"))
        return cls(base_url, model, _variable("HF_TOKEN") or _variable("OPENAI_API_KEY"))


def _variable(name: str) -> str | None:
    return os.getenv(name, "").strip() or None


class _Message(BaseModel):
    content: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


class ChatClient:
    """`async with ChatClient(endpoint) as chat: text = await chat.reply(messages)`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        url = httpx.URL(endpoint.base_url)
        path = url.path.rstrip("/").removesuffix("/chat/completions")
        self._url = url.copy_with(path=f"{path}/chat/completions")
        self._length_field = "max_tokens"
        key = endpoint.api_key
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=None,  # httpx times each read, and a reply that trickles would never time out
            limits=httpx.Limits(max_connections=None),
            trust_env=url.host not in ("127.0.0.1", "localhost", "::1"),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def reply(self, messages: Sequence[Mapping[str, object]]) -> str:
        """The model's next message. Raises EndpointError once the retries are spent."""
        retries, pause = self._endpoint.retries, self._endpoint.first_pause_s
        while True:
            try:
                return self._text_of(await self._post(messages))
            except EndpointError as error:
                if not retries or error.kind in ("rejected", "no_access"):
                    raise
                logger.info("%s; trying again", error)
                wait = max(error.retry_after_s, pause * random.uniform(0.5, 1))
            await asyncio.sleep(min(wait, _LONGEST_PAUSE_S))
            retries, pause = retries - 1, 2 * pause

    async def _post(self, messages: Sequence[Mapping[str, object]]) -> httpx.Response:
        endpoint, length_field = self._endpoint, self._length_field
        request = {
            "model": endpoint.model,
            "messages": list(messages),
            "temperature": endpoint.temperature,
            length_field: endpoint.max_tokens,
        }
        try:
            async with asyncio.timeout(endpoint.timeout_s):
                response = await self._http.post(self._url, json=request)
        except TimeoutError:
            raise EndpointError("timeout", f"No reply in {endpoint.timeout_s:g} s") from None
        except httpx.HTTPError as error:
            cause = str(error) or type(error).__name__
            raise EndpointError("connection", f"The endpoint cannot be reached: {cause}") from None
        # OpenAI's newer models know the limit only by its new name, and many servers by its old.
        renamed = "max_completion_tokens"
        if response.status_code == 400 and length_field != renamed and renamed in response.text:
            self._length_field = renamed
            return await self._post(messages)
        return response

    def _text_of(self, response: httpx.Response) -> str:
        if not response.is_success:
            status = response.status_code
            kind = _KIND_OF_STATUS.get(status, "server_error" if status >= 500 else "rejected")
            wait = response.headers.get("Retry-After", "")
            message = f"HTTP {status}: {self._excerpt(response)}"
            raise EndpointError(kind, message, float(wait) if wait.isdecimal() else 0.0)
        try:
            choice = _Completion.model_validate_json(response.content).choices[0]
        except ValidationError:
            message = f"The reply is not a chat completion: {self._excerpt(response)}"
            raise EndpointError("empty_reply", message) from None
        text = choice.message.content
        if text and not text.isspace():
            return text
        cause = ", as it ran out of tokens" if choice.finish_reason == "length" else ""
        raise EndpointError("empty_reply", f"The model's reply is empty{cause}")

    def _excerpt(self, response: httpx.Response) -> str:
        """Errors are written to result files, and some endpoints quote the key in theirs."""
        key = self._endpoint.api_key
        text = response.text.replace(key, "***") if key else response.text
        return " ".join(text[:300].split()) or response.reason_phrase
