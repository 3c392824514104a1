"""Refuses the requests of browsers, and bodies that are too large or too deeply nested to parse."""

import asyncio
import itertools
import json
import re
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import Request

from ...http_server import host_name, is_loopback
from ..task import MAX_DEPTH
from .errors import ApiError

MAX_BODY_BYTES = 4 << 20
"""64 bytes for each token of the longest context."""
BODY_TIMEOUT = 60.0
"""The seconds within which a body must arrive."""

_ALL_BUT_BRACKETS = re.compile(r'(?s)(?:"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++)++')


def check_caller(headers: Headers, *, allows_any_host: bool) -> None:
    """Raise ApiError for a request that a web page may have made.

    A page that points its own name at loopback (DNS rebinding) sends that name as Host.
    """
    if "origin" in headers:
        raise ApiError("A web page may not use this API.", 403, code="forbidden_origin")
    if not allows_any_host and not is_loopback(host_name(headers.get("host", ""))):
        raise ApiError("This API answers only to localhost and its addresses.", 403, code="forbidden_host")


async def read_body(request: Request) -> bytes:
    """Read a request's body, and raise ApiError as soon as it is known to be too large."""
    too_large = ApiError(
        f"A request may have at most {MAX_BODY_BYTES:,} bytes.", 413, code="request_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        message = f"The request's body did not arrive within {BODY_TIMEOUT:g} s."
        raise ApiError(message, 408, code="request_timeout") from None
    return bytes(body)


def parse_body(body: bytes) -> dict[str, Any]:
    """Parse a body as a JSON object, or raise ApiError."""
    try:
        text = body.decode()
        if is_too_deep(text):
            message = f"A request may nest at most {MAX_DEPTH} levels of arrays and objects."
            raise ApiError(message, code="request_too_deep")
        fields = json.loads(text)
    except ValueError as error:
        raise ApiError(f"The request's body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(fields, dict):
        raise ApiError("The request's body must be a JSON object.", code="invalid_json")
    return fields


def is_too_deep(json_text: str) -> bool:
    """Return whether JSON nests more than `MAX_DEPTH` levels, without parsing it."""
    brackets = _ALL_BUT_BRACKETS.sub("", json_text)
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    return any(depth > MAX_DEPTH for depth in depths)
