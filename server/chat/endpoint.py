"""The one client for models behind an OpenAI-compatible endpoint, with retries and timeouts."""

import asyncio
import logging
import os
import random
import re
import ssl
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeVar

import httpx2
from anyio.from_thread import start_blocking_portal
from pydantic import BaseModel, Field, ValidationError

from sql_env.errors import UsageError
from sql_env.server.actions.messages import ChatMessage, Tools

logger = logging.getLogger(__name__)

T = TypeVar("T")
Messages = Sequence[Mapping[str, object]]
FailureKind = Literal[
    "rate_limit",
    "server_error",
    "timeout",
    "connection",
    "empty_reply",
    "rejected",
    "no_access",
    "prompt_cut",
]

CutShort = Literal["out_of_tokens", "out_of_context", "no_reply", "malformed_call"]
"""Why a model did not finish a reply. Each is the model's doing, and no fault of its endpoint."""

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
"""Requests to these hosts never go through a proxy."""

_LONGEST_PAUSE_S = 60.0
# No status or field says that a prompt is too long, and each server has its own words for it.
_PAST_THE_CONTEXT = re.compile(
    r"context[ _](length|window|size|limit)|model's context|maximum (model|prompt) length"
    r"|max_model_len|(prompt|input) (is )?too long|input token count|`inputs` (tokens|must have)"
    r"|model takes at most",
    re.IGNORECASE,
)
# Groq, Gemini and Ollama each refuse a tool call that the model wrote badly, in their own words.
_MALFORMED_CALL = re.compile(
    r"tool_use_failed|output_parse_failed|malformed_function_call|(parse|parsing) tool call"
    r"|XML syntax error|expected element type",
    re.IGNORECASE,
)
# A setting that an endpoint refuses in these words would fail every request of a run.
_REMEDIES = {
    r"tools with reasoning_effort": (
        "This model takes tools only with its reasoning off. Choose another style, or give "
        """--extra-body '{"reasoning_effort": "none"}'"""
    ),
    r"(?i)(unknown|unsupported|unrecognized|extra_forbidden).{0,50}\bseed\b"
    r"|\bseed\W{0,3} is (not |un)supported": "This endpoint takes no seed. Leave out --seed",
}
_COMMON_FIELDS = {"role", "content", "tool_calls", "name", "tool_call_id", "id", "type", "function"}
"""The fields of a message, or of a call in one, that every endpoint takes."""
_OUTPUT_FIELDS = {"refusal", "annotations", "audio", "function_call", "index"}
"""The fields of a reply that no endpoint wants back, and that some refuse."""
_BROKEN_OFF = ("abort", "aborted", "error", "insufficient_system_resource")
_HUGGING_FACE = (".huggingface.co", ".hf.co", ".endpoints.huggingface.cloud")
_CUT_SHORT: dict[str | None, CutShort] = {
    "length": "out_of_tokens",
    "model_length": "out_of_context",  # Mistral's
}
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
    key, model, path or setting) will meet every request. Neither is retried. `summary` is the
    message without its `detail`, which can quote the endpoint's address or words.
    """

    def __init__(
        self, kind: FailureKind, summary: str, detail: str = "", retry_after_s: float = 0.0
    ) -> None:
        super().__init__(f"{summary}: {detail}" if detail else summary)
        self.kind = kind
        self.summary = summary
        self.retry_after_s = retry_after_s

    def refuses(self, pattern: str | re.Pattern[str]) -> bool:
        """Tell whether the endpoint rejected this request, in words that match."""
        return self.kind == "rejected" and re.search(pattern, str(self)) is not None


def check_finished(finish_reason: str | None, matched: object = None) -> None:
    """Raise if the server broke a reply off, since a fragment is not the model's to be scored on.

    SGLang reports a numerical fault as an ordinary stop, and names it in `matched`.
    """
    if finish_reason in _BROKEN_OFF or matched == "NaN happened":
        cause = finish_reason if finish_reason in _BROKEN_OFF else matched
        raise EndpointError("server_error", f"The server broke off the reply ({cause})")


class Usage(BaseModel, frozen=True):
    """How many tokens a model read and wrote, reasoning included."""

    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True, slots=True)
class ModelReply:
    """What a model said. The text is empty only if it was cut short."""

    text: str
    cut_short: CutShort | None = None
    usage: Usage | None = None
    temperature_dropped: bool = False
    message: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    """If tools were offered, the endpoint's own message, fit to be sent back in later requests."""

    @property
    def has_reasoning(self) -> bool:
        """Whether `message` may hold reasoning, which a template may drop at a later turn."""
        return bool(_own_fields([self.message])) or isinstance(self.message.get("content"), list)


class _SilenceError(EndpointError):
    """The model ended its turn with no text. That may pass, so it is asked again."""

    def __init__(self, reply: ModelReply) -> None:
        super().__init__("empty_reply", "The model's reply is empty")
        self.reply = reply


class _MalformedCallError(EndpointError):
    """The endpoint refused the model's own tool call. Asking again would be a second chance."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a model is served, and how to ask it.

    `base_url` usually ends in /v1. An address with no path at all gets `default_path`.
    With no `max_tokens`, the server's own limit applies. `extra_body` holds more fields for each
    chat request. A `temperature` that the model refuses is left out if it is `default_temperature`.
    """

    base_url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    temperature: float = 0.0
    max_tokens: int | None = 1024
    timeout_s: float = 120.0
    retries: int = 4
    first_pause_s: float = 1.0
    default_path: str = ""
    max_reply_bytes: int = 64 << 20
    top_p: float | None = None
    extra_body: Mapping[str, object] = field(default_factory=dict, hash=False)
    default_temperature: float | None = 0.0

    def __post_init__(self) -> None:
        try:
            url = httpx2.URL(self.base_url)
        except httpx2.InvalidURL as error:
            raise UsageError(f"The endpoint's address is not valid: {error}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise UsageError("The endpoint's address must start with http:// or https://")
        if not self.model.isprintable():
            raise UsageError(f"The model's name {self.model!r} is not printable text")
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise UsageError("The endpoint's API key holds a character that no header can carry")

    def url_of(self, route: str) -> httpx2.URL:
        """Make the address of a route such as /chat/completions. A query in `base_url` is kept."""
        url = httpx2.URL(self.base_url)
        base = url.path.rstrip("/") or self.default_path
        return url.copy_with(path=base.removesuffix(route) + route)

    @classmethod
    def from_environment(cls, base_url: str | None = None, model: str | None = None) -> Self | None:
        """Read the endpoint from API_BASE_URL and MODEL_NAME. Return None if neither is set.

        The arguments take their place. The key, which a local endpoint may not need, is HF_TOKEN
        or OPENAI_API_KEY. With both set, only Hugging Face's own hosts are sent HF_TOKEN.
        """
        base_url, model = base_url or _variable("API_BASE_URL"), model or _variable("MODEL_NAME")
        if not base_url and not model:
            return None
        if not base_url or not model:
            missing = "MODEL_NAME" if base_url else "API_BASE_URL"
            raise UsageError(f"An endpoint needs an address and a model, but {missing} is not set")
        endpoint = cls(base_url, model)
        hub, other = _variable("HF_TOKEN"), _variable("OPENAI_API_KEY")
        is_hub = f".{httpx2.URL(base_url).host}".endswith(_HUGGING_FACE)
        return replace(endpoint, api_key=(hub or other) if is_hub else (other or hub))


class _Choice(BaseModel):
    message: ChatMessage | None = None
    whole_message: dict[str, Any] | None = Field(default=None, validation_alias="message")
    finish_reason: str | None = None
    native_finish_reason: object = None  # OpenRouter passes on its provider's.
    matched_stop: object = None


class _Usage(Usage, frozen=True):
    total_tokens: int | None = None

    @property
    def written(self) -> int:
        """The reply's length. Gemini counts its reasoning only in the total."""
        return max(self.completion_tokens, (self.total_tokens or 0) - self.prompt_tokens)


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    # Counts that are absent or null are no reason to lose the reply.
    usage: _Usage | object = Field(default=None, union_mode="left_to_right")


class ChatClient:
    """A client of one endpoint, to be used in `async with`."""

    def __init__(self, endpoint: Endpoint) -> None:
        import openai

        self._endpoint = endpoint
        self._length_field = "max_tokens"
        self._drops_temperature = False
        self._refused_fields: set[str] = set()
        url = httpx2.URL(endpoint.base_url)
        is_local = url.host in LOOPBACK_HOSTS
        # Loading certificates takes a tenth of a second. Plain HTTP to this machine trusts none.
        verify = (
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_local and url.scheme == "http" else True
        )
        self._openai = openai.AsyncOpenAI(
            base_url=endpoint.base_url,
            api_key="unused",  # Given none, the library would read OPENAI_API_KEY.
            # The library's timeout is for each read, and its retries miss an empty reply.
            timeout=None,
            max_retries=0,
            # This client is httpx2's in openai 3, and httpx's in openai 2, which SGLang pins.
            http_client=openai.DefaultAsyncHttpxClient(
                limits=httpx2.Limits(max_connections=None),
                follow_redirects=False,
                trust_env=not is_local,
                verify=verify,
            ),
        )
        # The library fills headers from OPENAI_* variables, which may be another service's secrets.
        self._headers = dict.fromkeys(self._openai.default_headers, openai.omit) | {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {endpoint.api_key}" if endpoint.api_key else openai.omit,
        }

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._openai.close()

    async def reply(self, messages: Messages, tools: Tools | None = None) -> str:
        """Get the model's next message, calls and all, or raise EndpointError after the retries."""
        reply = await self._ask(_chat(messages, tools), self._endpoint.max_tokens)
        if not reply.text:
            is_call = reply.cut_short == "malformed_call"
            cause = "its tool call was malformed" if is_call else "it ran out of tokens"
            raise EndpointError("empty_reply", f"The model's reply is empty, as {cause}")
        return reply.text

    async def complete(
        self, messages: Messages, tools: Tools | None = None, seed: int | None = None
    ) -> ModelReply:
        """Get a reply, and raise only for the endpoint's fault. The model's is in `cut_short`."""
        sampling = {} if seed is None else {"seed": seed}
        messages = [_without(message, self._refused_fields) for message in messages]
        try:
            return await self._complete(_chat(messages, tools) | sampling)
        except EndpointError as error:
            if error.kind != "rejected" or not (own := _own_fields(messages)):
                raise
            refusal = error
        # Some endpoints refuse a field of their own replies, and not all of them name it.
        named = {name for name in own if refusal.refuses(rf"\b{re.escape(name)}\b")}
        messages = [_without(message, named or own) for message in messages]
        try:
            reply = await self._complete(_chat(messages, tools) | sampling)
        except EndpointError as error:
            raise (refusal if error.kind == "rejected" else error) from None
        self._refused_fields |= named
        return reply

    async def _complete(self, chat: Mapping[str, object]) -> ModelReply:
        limit = self._endpoint.max_tokens
        # vLLM refuses a prompt that leaves less room than the limit. With none, it uses the rest.
        for most in (limit, None) if limit else (None,):
            try:
                return await self._ask(chat, most)
            except _SilenceError as silence:
                return silence.reply
            except EndpointError as error:
                if not error.refuses(_PAST_THE_CONTEXT):
                    raise
        return ModelReply("", "out_of_context", temperature_dropped=self._drops_temperature)

    async def post(self, route: str, request: Mapping[str, object]) -> bytes:
        """Post to any other route, with the same retries, and return the body."""
        return await self._with_retries(lambda: self._post(route, request))

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        retries, pause = self._endpoint.retries, self._endpoint.first_pause_s
        while True:
            try:
                return await attempt()
            except EndpointError as error:
                if not retries or error.kind in ("rejected", "no_access"):
                    raise
                logger.info("%s; trying again", error)
                wait = max(error.retry_after_s, pause * random.uniform(0.5, 1))
            await asyncio.sleep(min(wait, _LONGEST_PAUSE_S))
            retries, pause = retries - 1, 2 * pause

    async def _ask(self, chat: Mapping[str, object], limit: int | None) -> ModelReply:
        return await self._with_retries(
            lambda: self._ask_once(chat, limit, drop_temperature=self._drops_temperature)
        )

    async def _ask_once(
        self, chat: Mapping[str, object], limit: int | None, *, drop_temperature: bool
    ) -> ModelReply:
        endpoint, length_field = self._endpoint, self._length_field
        request = {
            **endpoint.extra_body,
            "model": endpoint.model,
            **chat,
            **({} if drop_temperature else {"temperature": endpoint.temperature}),
            **({} if endpoint.top_p is None else {"top_p": endpoint.top_p}),
            **({length_field: limit} if limit else {}),
        }
        try:
            body = await self._post("/chat/completions", request)
        except _MalformedCallError:
            return ModelReply("", "malformed_call", temperature_dropped=drop_temperature)
        except EndpointError as error:
            if error.refuses(_PAST_THE_CONTEXT):
                raise
            # OpenAI's newer models know only the limit's new name, and many servers only its old.
            if length_field == "max_tokens" and error.refuses("max_completion_tokens"):
                self._length_field = "max_completion_tokens"
                return await self._ask_once(chat, limit, drop_temperature=drop_temperature)
            is_default = endpoint.temperature == endpoint.default_temperature
            if is_default and not drop_temperature and error.refuses("(?i)temperature"):
                return await self._ask_once(chat, limit, drop_temperature=True)
            for words, remedy in _REMEDIES.items():
                if error.refuses(words):
                    raise EndpointError("no_access", f"{remedy}. It said", str(error)) from None
            raise
        self._drops_temperature |= drop_temperature
        reply = self._read(body, limit, drop_temperature)
        return reply if "tools" in chat else replace(reply, message={})

    def _read(self, body: bytes, limit: int | None, temperature_dropped: bool) -> ModelReply:
        try:
            completion = _Completion.model_validate_json(body)
        except ValidationError:
            summary = "The reply is not a chat completion"
            raise EndpointError("empty_reply", summary, self._excerpt(body)) from None
        choice = completion.choices[0]
        text = choice.message.text if choice.message and choice.message.text.strip() else ""
        counts = completion.usage if isinstance(completion.usage, _Usage) else None
        usage = Usage.model_validate(counts.model_dump()) if counts else None
        message = _without(choice.whole_message or {}, _OUTPUT_FIELDS)
        reply = ModelReply(text, None, usage, temperature_dropped, message)
        if _MALFORMED_CALL.search(f"{choice.finish_reason} {choice.native_finish_reason}"):
            return replace(reply, cut_short="malformed_call")
        check_finished(choice.finish_reason, choice.matched_stop)
        cut_short = _CUT_SHORT.get(choice.finish_reason)
        # vLLM shortens a reply to fit its context. Others' counts can be a few tokens short.
        if cut_short and (not limit or (counts and 0 < counts.written < 0.9 * limit)):
            cut_short = "out_of_context"
        if text or cut_short:
            return replace(reply, cut_short=cut_short)
        if choice.finish_reason in ("stop", "content_filter", "tool_calls"):
            raise _SilenceError(replace(reply, cut_short="no_reply"))
        raise EndpointError("empty_reply", "The model's reply is empty")

    async def _post(self, route: str, request: Mapping[str, object]) -> bytes:
        import httpx
        import openai

        endpoint, body = self._endpoint, bytearray()
        try:
            async with asyncio.timeout(endpoint.timeout_s):
                response: Any = await self._openai.post(
                    str(endpoint.url_of(route)),
                    body=request,
                    options={"headers": self._headers},
                    cast_to=httpx.Response,
                    stream=True,
                )
                async with aclosing(response):
                    async for chunk in response.aiter_bytes():
                        body += chunk
                        if len(body) > endpoint.max_reply_bytes:
                            raise EndpointError("rejected", "The reply is too long")
        except TimeoutError:
            raise EndpointError("timeout", f"No reply within {endpoint.timeout_s:g} s") from None
        except openai.APIStatusError as error:
            raise self._refusal(error.response) from None
        except (openai.APIConnectionError, httpx.HTTPError, httpx2.HTTPError) as error:
            cause = error.__cause__ or error
            detail = str(cause) or type(cause).__name__
            raise EndpointError("connection", "The endpoint cannot be reached", detail) from None
        return bytes(body)

    def _refusal(self, response: httpx2.Response) -> EndpointError:
        status, wait = response.status_code, response.headers.get("Retry-After", "")
        is_models = status in (400, 500) and _MALFORMED_CALL.search(response.text)
        return (_MalformedCallError if is_models else EndpointError)(
            _KIND_OF_STATUS.get(status, "server_error" if status >= 500 else "rejected"),
            f"HTTP {status}",
            self._excerpt(response.content) or response.reason_phrase,
            float(wait) if wait.isdecimal() else 0.0,
        )

    def _excerpt(self, body: bytes) -> str:
        """Quote a body without the key, which some endpoints echo: errors go into result files."""
        text, key = body.decode(errors="replace"), self._endpoint.api_key
        return " ".join((text.replace(key, "***") if key else text)[:300].split())


def ask(endpoint: Endpoint, messages: Messages) -> str:
    """Get one reply without async. Any thread may call this, even inside an event loop."""

    async def chat() -> str:
        async with ChatClient(endpoint) as client:
            return await client.reply(messages)

    with start_blocking_portal() as portal:
        return portal.call(chat)


def _chat(messages: Messages, tools: Tools | None) -> dict[str, object]:
    return {"messages": list(messages), **({"tools": tools} if tools else {})}


def _without(message: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Copy a message without these fields, or any that is null or empty, in it and in its calls.

    Empty text stays, since DeepSeek wants even that reasoning back.
    """
    kept = {k: v for k, v in message.items() if k not in names and v not in (None, [], {})}
    if calls := kept.get("tool_calls"):
        kept["tool_calls"] = [
            {k: v for k, v in call.items() if k not in names and v is not None} for call in calls
        ]
    return kept


def _own_fields(messages: Sequence[Mapping[str, Any]]) -> set[str]:
    """Find the fields that only some endpoints know, such as reasoning or a call's signature."""
    parts = [part for message in messages for part in (message, *message.get("tool_calls", ()))]
    return {name for part in parts for name in part} - _COMMON_FIELDS


def _variable(name: str) -> str | None:
    return os.getenv(name, "").strip() or None
