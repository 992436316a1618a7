"""Runs the HTTP server in a separate thread, so that it responds while the policy compiles."""

import asyncio
import contextlib
import dataclasses
import math
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from adageo_jax.core.errors import RunError
from adageo_jax.serve.address import Address, open_listening_socket
from adageo_jax.serve.app import create_app
from adageo_jax.serve.service import Service

_SHUTDOWN_TIMEOUT_SECONDS = 5  # for requests in flight
Endpoints = tuple[tuple[Any, ...], tuple[Any, ...]]  # the client's and the server's host and port


class Server(NamedTuple):
    url: str
    thread: threading.Thread

    def wait_for_signal(self) -> None:
        while self.thread.is_alive():  # polls, since `join` stops blocking once interrupted
            time.sleep(0.5)
        raise RunError("the HTTP server thread exited unexpectedly")


@contextlib.contextmanager
def run_server(
    service: Service, address: Address, listening_socket: socket.socket | None = None
) -> Iterator[Server]:
    app = _ConnectionTimeouts(create_app(service, address.token), service.limits.upload_seconds)
    config = uvicorn.Config(
        app,
        http="h11",  # httptools puts no limit on the size of request headers
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=math.ceil(service.limits.upload_seconds),
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        ssl_certfile=address.certificate,
        ssl_keyfile=address.key,
    )
    with _Listener(listening_socket or open_listening_socket(address), app) as listener:
        config.load()  # raises configuration errors in the calling thread
        server = uvicorn.Server(config)
        host, port = listener.getsockname()[:2]
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            scheme = "https" if address.certificate else "http"
            yield Server(f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}", thread)
        finally:
            server.should_exit = True
            thread.join()


@dataclasses.dataclass
class _Connection:
    socket: socket.socket
    endpoints: Endpoints
    request_count: int = 0  # a pipelined request can start before the previous one returns
    timer: asyncio.TimerHandle | None = None


class _ConnectionTimeouts:
    """ASGI middleware that shuts down a connection after `timeout_seconds` with no request.

    Uvicorn has no timeout for request headers, so each robot that lost power would leak a file
    descriptor. This uses only sockets and ASGI, not Uvicorn's internals.
    """

    def __init__(self, app: ASGIApp, timeout_seconds: float) -> None:
        self._app, self._timeout_seconds = app, timeout_seconds
        self._connections: dict[Endpoints, _Connection] = {}

    def add_connection(self, client_socket: socket.socket, endpoints: Endpoints) -> None:
        self._connections[endpoints] = connection = _Connection(client_socket, endpoints)
        self._reset_timer(connection)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoints = tuple(scope["client"] or ()), tuple(scope["server"] or ())
        if (connection := self._connections.get(endpoints)) is None:  # connection already closed
            return await self._app(scope, receive, send)
        connection.request_count += 1
        try:
            await self._app(scope, receive, send)
        finally:
            connection.request_count -= 1
            self._reset_timer(connection)

    def _reset_timer(self, connection: _Connection) -> None:
        if connection.timer is not None:
            connection.timer.cancel()
        loop = asyncio.get_running_loop()
        connection.timer = loop.call_later(self._timeout_seconds, self._close_if_idle, connection)

    def _close_if_idle(self, connection: _Connection) -> None:
        if connection.request_count:
            return
        if self._connections.get(connection.endpoints) is connection:  # a port can be reused
            del self._connections[connection.endpoints]
        with contextlib.suppress(OSError):  # the socket may already be closed
            connection.socket.shutdown(socket.SHUT_RDWR)


class _Listener(socket.socket):
    """Takes ownership of a listening socket, and adds each accepted connection to `timeouts`."""

    def __init__(self, listening_socket: socket.socket, timeouts: _ConnectionTimeouts) -> None:
        super().__init__(fileno=listening_socket.detach())
        self._timeouts = timeouts

    def accept(self) -> tuple[socket.socket, Any]:
        connection, client = super().accept()
        # Nagle's algorithm would delay a response's body by 40 ms, until its headers are ACKed.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._timeouts.add_connection(connection, (client[:2], connection.getsockname()[:2]))
        return connection, client
