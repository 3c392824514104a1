"""The judge's requests to an OpenAI-compatible server: bounded in number and time, and retried."""

import asyncio
import email.utils
import ipaddress
import json
import math
import os
import time
from typing import Any, NamedTuple

import httpx2
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential, wait_random

from ...errors import NodeError
from ..task import Chat

MAX_RESPONSE_BYTES = 4 << 20
MAX_PAUSE_SECONDS = 60.0
"""The longest Retry-After that a request sleeps through. A longer one is an outage until it has passed."""

_MAX_RETRY_AFTER_SECONDS = 3600.0
_BACKOFF = wait_exponential(multiplier=0.5, max=30) + wait_random(0, 0.5)
_REFUSING_STATUSES = (400, 413, 422)
"""These are about one request, as when its text is too long. Any other error is about the server."""
_PASSING_STATUSES = (408, 409, 429)
"""These may pass within seconds, as may those from 500 up."""
_MAX_QUOTED_CHARACTERS = 200


class JudgeUnavailable(ConnectionError):
    """The server gives no answer now. As a ConnectionError, it makes the trainer wait and try again.

    Its message may reach other peers, so it holds neither the server's address nor the key.
    """

    def __init__(self, message: str, may_pass_soon: bool = True) -> None:
        super().__init__(message)
        self.may_pass_soon = may_pass_soon


class JudgeReply(NamedTuple):
    """What the server made of one request."""

    text: str
    problem: str = ""
    """Why there is no whole reply, if there is none."""


class JudgeClient:
    """Asks one server for chat completions. Use it from one event loop."""

    def __init__(
        self,
        base_url: str,
        api_key_env: str | None,
        fields: dict[str, Any],
        concurrency: int,
        timeout: float,
        retries: int,
    ) -> None:
        """`fields` go into each request beside its messages. `timeout` is the seconds for one attempt."""
        self._url = f"{base_url.rstrip('/')}/chat/completions"
        self._key = _read_key(api_key_env) if api_key_env else ""
        self._fields = fields
        self._timeout = timeout
        self._retries = retries
        self._slots = asyncio.Semaphore(concurrency)
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self._http = httpx2.AsyncClient(
            headers=headers,
            timeout=None,  # Its limits are for each read, so a trickle of bytes would never meet them.
            limits=httpx2.Limits(max_connections=concurrency, max_keepalive_connections=concurrency),
            follow_redirects=False,
            trust_env=not _is_loopback(httpx2.URL(base_url).host),  # Or HTTP_PROXY would get local requests.
        )
        self._reply_count = 0
        self._outage: JudgeUnavailable | None = None
        """The error of a request that ran out of attempts while none succeeded. The next reply clears it."""
        self._paused_until = 0.0
        """When the latest Retry-After ends, by `time.monotonic`. It holds for all requests."""

    async def ask(self, messages: Chat) -> JudgeReply:
        """Return the server's reply to a chat, or raise JudgeUnavailable.

        Once the server is found to be down, the requests in the queue fail without being sent, and new ones
        are tried once. The trainer then learns of the outage soon, and does the waiting.
        """
        body = json.dumps(self._fields | {"messages": messages}).encode()
        known_outage = self._outage
        async with self._slots:
            if self._outage is not None and self._outage is not known_outage:
                raise JudgeUnavailable(str(self._outage))
            replies_before = self._reply_count
            retrying = AsyncRetrying(
                retry=retry_if_exception(_may_pass_soon),
                stop=stop_after_attempt(1 if self._outage else 1 + self._retries),
                wait=_BACKOFF,
                reraise=True,
            )
            try:
                reply: JudgeReply = await retrying(self._attempt, body)
            except JudgeUnavailable as error:
                if self._reply_count == replies_before:
                    self._outage = error
                raise
            self._reply_count += 1
            self._outage = None
            return reply

    def without_key(self, text: str) -> str:
        """Remove the key from a text of the server's that is to be shown."""
        return text.replace(self._key, "[key]") if self._key else text

    async def _attempt(self, body: bytes) -> JudgeReply:
        while (pause := self._paused_until - time.monotonic()) > 0:
            if pause > MAX_PAUSE_SECONDS:
                raise JudgeUnavailable("its server has asked for a long pause", may_pass_soon=False)
            await asyncio.sleep(pause)
        response, content = await self._post(body)
        status = response.status_code
        if status == 200:
            return _read_reply(content)
        cause = f"its server answered {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
        if status in (401, 403):  # The text of these may quote a part of the key.
            remedy = "Check the key" if self._key else "Name the key's variable with the option api_key_env"
            raise JudgeUnavailable(f"{cause}. {remedy}", may_pass_soon=False)
        if status in _REFUSING_STATUSES:
            detail = self.without_key(_error_message(content))[:_MAX_QUOTED_CHARACTERS]
            return JudgeReply("", f"{cause} ({detail})" if detail else cause)
        if status in _PASSING_STATUSES or status >= 500:
            pause = _retry_after(response.headers.get("Retry-After", ""))
            self._paused_until = max(self._paused_until, time.monotonic() + pause)
            raise JudgeUnavailable(cause)
        raise JudgeUnavailable(f"{cause}. Check base_url, model and your account", may_pass_soon=False)

    async def _post(self, body: bytes) -> tuple[httpx2.Response, bytes]:
        """Send a request, and return its response with the content."""
        content = bytearray()
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._http.stream("POST", self._url, content=body) as response,
            ):
                async for piece in response.aiter_bytes():
                    content += piece
                    if len(content) > MAX_RESPONSE_BYTES:
                        raise JudgeUnavailable(f"its server sent over {MAX_RESPONSE_BYTES >> 20} MiB")
        except TimeoutError:
            raise JudgeUnavailable(f"its server took over {self._timeout:g} s") from None
        except httpx2.HTTPError as error:
            # The cause may name the host. It goes only to the node's log, with the traceback.
            raise JudgeUnavailable(f"its server cannot be reached ({type(error).__name__})") from error
        return response, bytes(content)


def _may_pass_soon(error: BaseException) -> bool:
    return isinstance(error, JudgeUnavailable) and error.may_pass_soon


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key:
        raise NodeError(f"needs its key in the environment variable {variable}, which is not set.")
    if not (key.isascii() and key.isprintable()):  # The HTTP library's error would quote it.
        raise NodeError(f"finds characters in the environment variable {variable} that a key cannot have.")
    return key


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _read_reply(content: bytes) -> JudgeReply:
    try:
        choice = json.loads(content)["choices"][0]
        text = choice["message"].get("content")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise JudgeUnavailable("its server's answer is not a chat completion. Check base_url") from None
    text = text if isinstance(text, str) else ""
    if choice.get("finish_reason") == "length":
        return JudgeReply(text, "its reply was cut off. Raise max_completion_tokens in the option request")
    return JudgeReply(text)


def _error_message(content: bytes) -> str:
    """Return the message of an error in OpenAI's shape, or "" if it has another."""
    try:
        body = json.loads(content)
        error = body.get("error", body)
        return error if isinstance(error, str) else str(error["message"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return ""


def _retry_after(header: str) -> float:
    """Return the seconds that a Retry-After header asks for, as a number or a date. 0 if it is neither."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return 0.0 if math.isnan(seconds) else min(seconds, _MAX_RETRY_AFTER_SECONDS)
