"""ASGI middleware that authenticates each request and limits its body's size and upload time."""

import asyncio
import hmac
import re

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from adageo_jax.serve.address import is_loopback
from adageo_jax.serve.protocol import Limits, Problem, RequestError

_PUBLIC_PATHS = ("/healthz", "/openapi.json")
_FRAME_PATH = re.compile(r".*/steps/[^/]+")


class RequestGuard:
    def __init__(self, app: ASGIApp, token: str | None, limits: Limits) -> None:
        self._app, self._token, self._limits = app, token, limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path, limits = Headers(scope=scope), scope["path"], self._limits
        max_bytes = limits.frame_bytes if _FRAME_PATH.fullmatch(path) else limits.json_bytes
        try:
            if self._token is None:
                _require_local_client(headers)
            elif path not in _PUBLIC_PATHS:
                _require_token(headers, self._token)
            _validate_body_size(int(headers.get("content-length", 0)), max_bytes)
        except RequestError as error:
            await create_error_response(error)(scope, receive, send)
        else:
            await self._app(scope, _BodyReceiver(receive, max_bytes, limits.upload_seconds), send)


class _BodyReceiver:
    """Enforces limits during the upload: a chunked body has no length, and any body can stall."""

    def __init__(self, receive: Receive, max_bytes: int, timeout_seconds: float) -> None:
        self._receive, self._max_bytes, self._timeout = receive, max_bytes, timeout_seconds
        self._byte_count, self._deadline = 0, asyncio.get_running_loop().time() + timeout_seconds

    async def __call__(self) -> Message:
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError:
            raise RequestError("too_slow", f"the upload took over {self._timeout:g} s") from None
        if message["type"] == "http.disconnect":
            raise RequestError("bad_request", "the connection closed before the body's end")
        self._byte_count += len(message.get("body", b""))
        _validate_body_size(self._byte_count, self._max_bytes)
        return message


def create_error_response(error: RequestError) -> JSONResponse:
    problem = Problem(error=error.code, message=error.detail)
    return JSONResponse(problem.model_dump(), error.status_code, error.headers)


def _require_token(headers: Headers, expected_token: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise RequestError("unauthorized", "send the header `Authorization: Bearer TOKEN`")
    if not hmac.compare_digest(token.strip().encode(), expected_token.encode()):
        raise RequestError("unauthorized", "the bearer token is invalid")


def _require_local_client(headers: Headers) -> None:
    """Rejects browser requests: any web page can reach loopback, including by DNS rebinding."""
    host = re.sub(r":\d*$", "", headers.get("host", "")).strip("[]").lower()
    if "origin" in headers or not (host == "localhost" or is_loopback(host)):
        raise RequestError(
            "forbidden",
            "a server with no token accepts only requests that have no Origin header, "
            "and whose Host is localhost or a loopback address",
        )


def _validate_body_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise RequestError("too_large", f"the body exceeds the limit of {max_bytes:,} bytes")
